"""Moves a team's largest arrays to *scratch*: further results, with a part for each row."""

from collections.abc import Callable

from jax_cwise._compiler.ir.refusal import Obstacle, Refusal
from jax_cwise._compiler.kernel import language
from jax_cwise._compiler.kernel.language import Block, Memory, Program, Space, Statement

_LEAST_BYTES = 4096  # A program that has too many smaller arrays would not pay.


def spill_until(fits: Callable[[Program], bool], program: Program, most_bytes: float) -> Program:
    shared = language.declared_in(program.body, Space.SHARED)
    for memory in sorted(shared, key=lambda x: -x.bytes):
        if memory.bytes < _LEAST_BYTES or fits(program):
            break
        program = _with_scratch_for(memory, program)
    if (size := sum(x.bytes for x in program.results if x.space is Space.SCRATCH)) > most_bytes:
        raise Refusal(Obstacle.TOO_MUCH_SCRATCH, detail=(size / 1e6, most_bytes / 1e6))
    return program


def _with_scratch_for(memory: Memory, program: Program) -> Program:
    grid = program.grid
    stands_for = memory.stands_for and (memory.stands_for[0], (*grid, *memory.stands_for[1]))
    scratch = Memory(Space.SCRATCH, memory.dtype, (*grid, *memory.shape), stands_for=stands_for)
    row = scratch.offset_at(*program.coordinates)

    def moved(x: Statement) -> Statement:
        if isinstance(x, language.Load | language.Store) and x.memory is memory:
            return x._replace(memory=scratch, offset=row.plus(x.offset))
        return language.map_blocks(x, in_a_block)

    def in_a_block(block: Block) -> Block:
        return [moved(x) for x in block if x != language.Declare(memory)]

    return program._replace(
        body=in_a_block(program.body),
        results=[scratch, *program.results],
        spilled_arrays=program.spilled_arrays + 1,
    )
