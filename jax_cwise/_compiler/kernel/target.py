"""What a kind of device provides: its limits, its prices, its last passes and its launch.

The planner of loops knows a device only through this class. Times are in microseconds.
"""

import abc
import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array
from jax.interpreters import mlir

from jax_cwise._compiler.kernel import language
from jax_cwise._compiler.kernel.language import Block, Memory, Program

# The iterations that a `while_loop` is assumed to take, both in a kernel and under XLA.
ASSUMED_ITERATIONS = 10

KernelPass = Callable[[Program], Program]


class Workload(NamedTuple):
    """What one thread will do in a whole run, counted before its program is written."""

    instructions: float = 0
    # The same, but an operation on too few elements to hide the target's latency counts as more.
    issue_slots: float = 0
    shuffles: float = 0  # Only those that wait for one another.
    exchanges: float = 0  # The times that a team passes an array through shared memory.
    weight_loads: float = 0  # Loads of the matrices that do not fit in registers.
    bytes: float = 0  # The traffic to and from the device's memory, for all rows.
    wide_arrays: float = 0  # The arrays that are loops over memory.


def total_of(amount: Callable[[language.Statement], float], block: Block) -> float:
    """Sums an amount over the statements that a thread runs, by each switch's costliest case."""

    def total(statement: language.Statement) -> float:
        if isinstance(statement, language.Repeat):
            iterations = statement.counter.bound if statement.counter else ASSUMED_ITERATIONS
            return iterations * total_of(amount, statement.body)
        if isinstance(statement, language.Switch):
            return max(total_of(amount, case.body) for case in statement.cases)
        return amount(statement)

    return sum(map(total, block))


class Built(Protocol):
    """A kernel that is ready to be compiled."""

    @property
    def source(self) -> str: ...


class Target(abc.ABC):
    platform: str  # As `lax.platform_dependent` names it.
    fuses_leaves: bool  # Whether the planner of leaves runs too.

    # ---- Limits ----
    team_sizes: Sequence[int]
    shuffle_width: int  # A shuffle reaches only the threads of an aligned group of this size.
    most_rounds: int  # An array is wide if each of a team's threads has more of its elements.
    most_kept_bytes: int  # A larger wide array is computed again for each use, and not stored.
    most_equations: int
    # A thread's program may have this many instructions, and some more for each equation.
    most_instructions: int
    instructions_per_equation: int
    most_temporary_bytes: float  # For partial sums, and for the streams of a scan that is split.
    has_quick_scatters: bool  # Whether one thread can take a long scatter, an update at a time.
    time_limit: float | None = None  # The device may kill a kernel that runs for longer.

    # ---- Prices ----
    least_gain: float  # A loop gets a kernel only if it should be this many times as fast.
    latency: int  # The independent instructions that a thread needs in order not to stall.
    bytes_per_microsecond: float
    bytes_of_a_sector: int  # The least that a store moves.
    xla_launch: float  # For each of XLA's kernels.
    xla_launch_in_a_loop: float
    xla_slowdown: float = 1  # XLA takes this many times as long as a kernel over arithmetic.
    # Under XLA, all rows of a while_loop take as many steps as the slowest. That costs this factor.
    xla_idling: float = 1
    # For each index of a gather or scatter, and each term of a strided sum.
    xla_per_term: float = 0
    xla_per_hash: float = 0  # For each random word or key.
    gain_from_caches: float = 1  # In speed, for what XLA reads again at every step.
    bytes_that_xla_compiles_whole: int = 0  # A loop whose body makes no more has cheap launches.
    caution: float  # A gain is usually this many times its low estimate.
    # The most by which lowering a loop can raise the estimate of its gain, if that is known.
    most_underestimate: float | None = None
    makes_keys_in_steps: bool = False  # Whether a kernel splits keys faster than XLA does.
    host_wait: float  # For a `cond` that follows a kernel.

    last_passes: Sequence[KernelPass]

    @abc.abstractmethod
    def registers_for_state(self, team_size: int) -> int:
        """Returns the 32-bit words in which a thread can keep its state and its weights."""

    @abc.abstractmethod
    def time_of_instructions(self, count: float, threads: int) -> float:
        """Returns the time in which each of the threads runs `count` dependent instructions."""

    @abc.abstractmethod
    def time_of_xlas_product(self, terms: int, matrices: int) -> float:
        """Returns the time that XLA takes over the arithmetic of a batch of matrix products."""

    @abc.abstractmethod
    def time_before_lowering(
        self, work: Workload, rows: int, team_size: int, spills: bool
    ) -> float:
        """Estimates a kernel's time from its loop. This chooses the rows and the size of a team."""

    @abc.abstractmethod
    def time_after_lowering(self, program: Program, kernel: Any) -> float:
        """Estimates a kernel's time from its program. This decides between it and XLA."""

    @abc.abstractmethod
    def transactions_for(self, memory: Memory, offsets: np.ndarray) -> float:
        """Returns the cost of a load by neighbouring threads at these offsets. The best is 1."""

    @abc.abstractmethod
    def registers_for(self, body: Block) -> int:
        """Estimates the registers that a thread needs, for `explain`."""

    @abc.abstractmethod
    def build(self, program: Program) -> Built:
        """Renders the program, or raises a `Refusal` if it does not fit the device."""

    @abc.abstractmethod
    def compiling(
        self, ctx: mlir.LoweringRuleContext, sources: Iterable[str]
    ) -> contextlib.AbstractContextManager[Any]:
        """Starts to compile the sources, and gives the `code` that `launch` takes."""

    @abc.abstractmethod
    def launch(self, kernel: Any, code: Any, arrays: Sequence[Array]) -> list[Array]:
        """Traces a call of a kernel that `build` returned."""
