"""An NVIDIA GPU as a target: a thread or a team for each row. The figures are an H100's."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from jax.interpreters import mlir

from jax_cwise._compiler.cuda import compiler, launch, prices, records, renderer, shared_memory
from jax_cwise._compiler.cuda.clusters import spread_over_clusters
from jax_cwise._compiler.cuda.prefetch import prefetch_streams
from jax_cwise._compiler.cuda.scalars import ALL_C_TYPES
from jax_cwise._compiler.cuda.unroll_while import unroll_while_loops
from jax_cwise._compiler.ir.refusal import Obstacle, Refusal
from jax_cwise._compiler.kernel import language, verifier
from jax_cwise._compiler.kernel.language import Program, Space
from jax_cwise._compiler.kernel.target import Target
from jax_cwise._core import cost, routes

# A display's watchdog allows two seconds or more, on a GPU that may be tens of times as slow.
TIME_LIMIT_BESIDE_A_DISPLAY = 50_000
# The driver sets this much aside for every thread that the GPU can hold, outside XLA's pool.
_MOST_LOCAL_BYTES = 1024
_LARGE_BLOCK = 128


@dataclasses.dataclass
class Cuda(Target):
    time_limit: float | None = None
    has_clusters: bool = False

    platform = "cuda"
    fuses_leaves = True

    team_sizes = 1, 4, 8, 16, 32, 64, 128, 256, 512, 1024
    shuffle_width = prices.WARP
    has_quick_scatters = False
    most_rounds = 32
    most_kept_bytes = 16 * 1024
    most_equations = 20_000
    most_instructions = 3000  # NVRTC takes about two seconds over so many.
    instructions_per_equation = 4  # XLA takes as long over an equation as NVRTC does over these.
    most_temporary_bytes = cost.MOST_HELD_BYTES

    least_gain = 1.25  # A margin for the errors of the estimates.
    latency = prices.LATENCY
    bytes_per_microsecond = cost.BYTES_PER_MICROSECOND
    bytes_of_a_sector = prices.BYTES_OF_A_SECTOR
    xla_launch = cost.XLA_LAUNCH
    xla_launch_in_a_loop = cost.XLA_LAUNCH_IN_A_LOOP
    caution = 2
    host_wait = 50  # The host must see the predicate, and so cannot run ahead of the GPU.

    time_of_instructions = staticmethod(prices.time_of_instructions)
    time_before_lowering = staticmethod(prices.time_before_lowering)
    transactions_for = staticmethod(prices.transactions_for)
    registers_for = staticmethod(prices.registers_for)
    launch = staticmethod(launch.call)

    def __post_init__(self) -> None:
        self.last_passes = (
            *[spread_over_clusters] * self.has_clusters,
            shared_memory.allocate_shared_memory,
            shared_memory.insert_barriers,
            unroll_while_loops,
            prefetch_streams,
        )

    def registers_for_state(self, team_size: int) -> int:
        return prices.registers_of_a_thread(team_size) * 3 // 4  # The rest are needed to compute.

    def time_after_lowering(self, program: Program, kernel: object) -> float:
        return prices.time_after_lowering(program)

    def time_of_xlas_product(self, terms: int, matrices: int) -> float:
        return 0  # Its launch or its memory traffic takes longer.

    def compiling(
        self, ctx: mlir.LoweringRuleContext, sources: Iterable[str]
    ) -> contextlib.AbstractContextManager[Any]:
        return compiler.compiling(sources, routes.targets(ctx))

    def build(self, program: Program) -> Any:
        _check_memory(program)
        if program.team_size > 1:
            verifier.check_barriers(program)
        return _kernel_of(program)


def _check_memory(program: Program) -> None:
    local = language.declared_in(program.body, Space.LOCAL)
    local_bytes = sum(x.bytes for x in local if not prices.stays_in_registers(x))
    shared_bytes = shared_memory.bytes_of_a_block(program)
    for size, most in (local_bytes, _MOST_LOCAL_BYTES), (shared_bytes, shared_memory.MOST_BYTES):
        if size > most:
            raise Refusal(Obstacle.TOO_MUCH_MEMORY, detail=(math.ceil(size / 1024), most // 1024))


def _kernel_of(program: Program) -> launch.Kernel:
    buffers = {x: records.Buffer(*x.type_in_xla) for x in (*program.operands, *program.results)}
    fields = {}
    for number, (memory, buffer) in enumerate(buffers.items()):
        const, name = ("const ", "in") if memory.space is Space.OPERAND else ("", "out")
        pointer = f"{const}{ALL_C_TYPES[memory.dtype]}*"
        fields[memory] = records.Field(pointer, f"{name}{number}", records.Address(buffer))
    argument, block_size = records.encode(list(fields.values())), _block_size(program)

    operands, results = ([buffers[x] for x in side] for side in (program.operands, program.results))
    aliases = dict(reversed([(operands.pop(), results.pop()) for _ in range(program.overwritten)]))
    return launch.Kernel(
        renderer.render(program, fields, block_size),
        block_size,
        len(argument.words),
        [launch.Launch(math.ceil(program.threads / block_size), argument)],
        launch.BufferGroup(operands, results),
        [launch.BufferGroup([old], [new]) for old, new in aliases.items()],
        aliases,
    )


def _block_size(program: Program) -> int:
    """Blocks of one warp spread a few rows over the whole GPU."""
    team_size = program.team_size
    has_room = program.shared_bytes * _LARGE_BLOCK / team_size <= shared_memory.MOST_BYTES / 2
    is_large = program.threads > 2 * prices.LANES and has_room and team_size <= prices.WARP
    return _LARGE_BLOCK if is_large else max(prices.WARP, team_size)
