"""A CPU as a target: rows or a team in the SIMD lanes, and blocks of rows on each core."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.interpreters import mlir

from jax_cwise._compiler.ir.refusal import Obstacle, Refusal
from jax_cwise._compiler.kernel import language, liveness, scratch
from jax_cwise._compiler.kernel.language import Block, Memory, Program
from jax_cwise._compiler.kernel.target import Target, Workload
from jax_cwise._compiler.llvm import accesses, compiler, functions, prices, renderer, runtime
from jax_cwise._compiler.llvm.instruction_sets import INSTRUCTION_SETS
from jax_cwise._compiler.llvm.lanes import Lanes
from jax_cwise._compiler.llvm.legalize import legalize_types
from jax_cwise._compiler.llvm.linker import LinkedCode
from jax_cwise._compiler.llvm.stages import align_stages
from jax_cwise._core import custom_call

_MOST_STACK_BYTES = 256 * 1024
_LEAST_WORK_OF_A_THREAD = 20  # In microseconds. Waking a thread takes about half as long.


@dataclasses.dataclass(frozen=True)
class CpuKernel:
    render: Callable[[], str]
    results: Sequence[jax.ShapeDtypeStruct]
    aliases: Mapping[int, int]
    blocks: int
    most_threads: int
    microseconds: float

    @functools.cached_property
    def source(self) -> str:
        """Most kernels that would not pay are never rendered."""
        return self.render()


@dataclasses.dataclass
class Cpu(Target):
    instruction_set: str

    platform = "cpu"
    fuses_leaves = False

    team_sizes = 1, 4, 8, 16
    shuffle_width = 16
    has_quick_scatters = True
    most_rounds = 8
    most_kept_bytes = 96 * 1024
    most_equations = 20_000
    most_instructions = 4000
    instructions_per_equation = 4
    most_temporary_bytes = 64e6

    least_gain = 1.3
    latency = 1
    bytes_per_microsecond = prices.BYTES_PER_MICROSECOND
    bytes_of_a_sector = 64
    xla_launch = xla_launch_in_a_loop = 0.1
    xla_slowdown = 4  # Its values go through memory, and mostly on one core.
    xla_idling = 1.5
    xla_per_term = 2.5e-4
    xla_per_hash = 3e-3  # Its rounds are a loop, with every word going through memory.
    gain_from_caches = 3
    bytes_that_xla_compiles_whole = 400
    caution = 1.8
    most_underestimate = 3.5
    makes_keys_in_steps = True
    host_wait = 1

    def __post_init__(self) -> None:
        self.last_passes = (
            self.check_support,
            legalize_types,
            self.spill,
            align_stages,
            self.expand_functions,
        )
        _, _, self._vector_bytes, self._has_fma, _ = INSTRUCTION_SETS[self.instruction_set]

    def check_support(self, program: Program) -> Program:
        for statement in language.walk(program.body):
            if isinstance(statement, language.Compute) and statement.params.get("bitwise"):
                raise Refusal(Obstacle.NOT_ON_A_CPU, detail="Poisson or binomial draws")
        return program

    def spill(self, program: Program) -> Program:
        def fits(program: Program) -> bool:
            shared = language.declared_in(program.body, language.Space.SHARED)
            return sum(x.bytes for x in shared) <= _MOST_STACK_BYTES * 3 // 4

        return scratch.spill_until(fits, program, self.most_temporary_bytes)

    def expand_functions(self, program: Program) -> Program:
        return functions.expand_functions(program, self._has_fma)

    def time_of_instructions(self, count: float, threads: int) -> float:
        return prices.time_of_instructions(count, threads, self._vector_bytes)

    def registers_for_state(self, team_size: int) -> int:
        return 32

    def time_of_xlas_product(self, terms: int, matrices: int) -> float:
        return prices.time_of_xlas_product(terms, matrices)

    def time_before_lowering(
        self, work: Workload, rows: int, team_size: int, spills: bool
    ) -> float:
        return prices.time_before_lowering(work, rows, team_size, spills, self._vector_bytes)

    def time_after_lowering(self, program: Program, kernel: CpuKernel) -> float:
        return kernel.microseconds

    def transactions_for(self, memory: Memory, offsets: np.ndarray) -> float:
        vectors = math.ceil((np.ptp(offsets) + 1) / len(offsets))
        return vectors if accesses.is_one_window(offsets) else len(offsets)

    def registers_for(self, body: Block) -> int:
        return liveness.most_live_words(body)

    def build(self, program: Program) -> CpuKernel:
        lanes = Lanes(program, self._vector_bytes)
        arrays = (x.memory for x in language.walk(program.body) if isinstance(x, language.Declare))
        spilled = 4 * lanes.width * liveness.most_live_words(program.body)
        if (
            size := spilled + sum(x.bytes * lanes.copies_of(x) for x in arrays)
        ) > _MOST_STACK_BYTES:
            kilobytes = math.ceil(size / 1024), _MOST_STACK_BYTES // 1024
            raise Refusal(Obstacle.TOO_MUCH_MEMORY, detail=kilobytes)
        blocks = math.prod(lanes.blocks)
        time = prices.time_on_one_core(program, lanes)
        operands, results = len(program.operands), len(program.results)
        return CpuKernel(
            functools.partial(renderer.render, program, lanes, self._has_fma),
            [jax.ShapeDtypeStruct(*x.type_in_xla[::-1]) for x in program.results],
            {operands - i: results - i for i in range(program.overwritten, 0, -1)},
            blocks,
            min(blocks, math.ceil(time / _LEAST_WORK_OF_A_THREAD)),
            prices.time_in_all(program, blocks, time),
        )

    def compiling(
        self, ctx: mlir.LoweringRuleContext, sources: Iterable[str]
    ) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()  # llvmlite compiles one module at a time.

    def launch(self, kernel: CpuKernel, code: None, arrays: Sequence[Array]) -> list[Array]:
        linked: LinkedCode = compiler.compile_source(kernel.source, self.instruction_set)
        return custom_call.call(
            runtime.OP,
            arrays,
            kernel.results,
            kernel.aliases,
            image=linked.image,
            symbols=linked.symbols,
            entry=np.int64(linked.entry),
            instruction_set=self.instruction_set,
            blocks=np.int64(kernel.blocks),
            most_threads=np.int64(kernel.most_threads),
        )
