"""Which traversal of kernels/device runs a leaf, and how the leaf is cut into blocks."""

import enum
import math
from typing import Any, NamedTuple

from jax_cwise._compiler.ir import primitives
from jax_cwise._compiler.leaves.codegen.patterns import ALL_AXES, Grid, GridAxes, Pattern, size_of
from jax_cwise._compiler.leaves.codegen.program import LeafProgram
from jax_cwise._core import native

MAP_THREADS = 128  # For a kernel that has no other traversal.
_WARP = 32
# In the units of `PrimitiveInfo.code_size`: about a second of NVRTC's time.
_MOST_CODE = 3000
# A thread waits for memory once in each round. It does this many sooner than a second
# launch could combine the totals of more blocks.
MOST_ROUNDS = 4
_ENOUGH_BLOCKS = 256  # For every multiprocessor to have work.
_PARTS_OF_UNKNOWN_SIZE = 512
_TERMS_OF_A_BLOCK = 2048  # Either traversal sums this many for each total in one pass.


class Traversal(enum.Enum):
    MAP = "Map"
    LINES = "SweepLines"
    COLUMNS = "SweepColumns"


class Tiling(NamedTuple):
    traversal: Traversal
    lanes: int  # Elements in a vector.
    vectors: int  # Vectors of each array that a thread has in flight.


class Cut(NamedTuple):
    """How a leaf is cut into blocks. kernels/device/reduce.cuh describes the fields."""

    blocks: int
    parts: int
    part_size: int
    team: int


def tile(
    program: LeafProgram, grid: Grid, accesses: tuple[GridAxes, ...], kept: GridAxes
) -> Tiling:
    traversal = _traversal_for(program, grid, accesses, kept)
    inputs = sum("c" in axes for axes in accesses)
    widest = max(x.itemsize for x in (*program.arrays, *program.output_dtypes))
    lanes = native.VECTOR_BYTES // widest
    if traversal is Traversal.MAP:
        vectors = 2 if inputs <= 2 else 1
    else:
        vectors = 4 if inputs <= 2 else 2 if inputs <= 4 else 1

    # A visitor is inlined for every element in flight. A long one waits for arithmetic and not for
    # memory, so it gains nothing from many.
    code_size = sum(primitives.info_of(step.primitive).code_size for step in program.steps)
    copies = _MOST_CODE // max(1, code_size)
    while vectors > 1 and vectors * lanes > copies:
        vectors //= 2
    while lanes > 2 and lanes > copies:
        lanes //= 2

    # Full arrays are all equally far from the start of a vector. Others must line up with them.
    has_columns = any("c" in axes and axes != ALL_AXES for axes in accesses)
    if (traversal is Traversal.COLUMNS or has_columns) and grid.columns % lanes:
        lanes = 1
    if (program.slabs_read or program.slabs_written) and grid.size_of(ALL_AXES) % lanes:
        lanes = 1
    return Tiling(traversal, lanes, vectors)


def may_take_two_passes(size: Any, kept: Pattern | None) -> bool:
    """Returns whether a leaf's totals may need a second pass to combine the blocks' parts."""
    return kept is None or size // size_of(kept) > _TERMS_OF_A_BLOCK


def for_one_element() -> Tiling:
    return Tiling(Traversal.MAP, 1, 1)


def _traversal_for(
    program: LeafProgram, grid: Grid, accesses: tuple[GridAxes, ...], kept: GridAxes
) -> Traversal:
    if not isinstance(grid.columns, int):
        return Traversal.LINES
    if not program.totals:
        return Traversal.MAP if set(accesses) <= {ALL_AXES, ""} else Traversal.LINES
    # Either can reduce a whole matrix, but one by lines leaves a partial total for each line.
    is_narrow = grid.columns < min(grid.lines, 4 * _WARP)
    return Traversal.COLUMNS if "c" in kept or ("l" not in kept and is_narrow) else Traversal.LINES


def rounds_of_a_line(tiling: Tiling, columns: Any) -> float:
    """Returns the rounds that a whole block would take over one line."""
    round_size = native.REDUCE_THREADS * tiling.lanes * tiling.vectors
    return columns / round_size if isinstance(columns, int) else math.inf


def cut_lines(tiling: Tiling, grid: Grid, rounds: int | None) -> Cut:
    """Cuts each line into parts that take this many rounds, or with None, leaves it whole."""
    threads, lines = native.REDUCE_THREADS, grid.batches * grid.lines
    if not isinstance(grid.columns, int):  # The kernel works out the size.
        return Cut(_PARTS_OF_UNKNOWN_SIZE, _PARTS_OF_UNKNOWN_SIZE, 0, threads)
    if rounds is not None and rounds_of_a_line(tiling, grid.columns) > rounds:
        part_size = rounds * threads * tiling.lanes * tiling.vectors
        parts = math.ceil(grid.columns / part_size)
        return Cut(lines * parts, parts, part_size, threads)
    vectors = max(1, grid.columns // tiling.lanes)
    least = min(vectors, 8)  # A warp's load should take whole cache lines.
    team = min(threads, _power_of_two_up_to(max(least, vectors // tiling.vectors)))
    return Cut(math.ceil(lines * team / threads), 1, grid.columns, team)


def cut_columns(tiling: Tiling, grid: Grid, may_have_parts: bool) -> Cut:
    threads, vectors = native.REDUCE_THREADS, grid.columns // tiling.lanes

    def lines_in_a_round(team: int) -> int:
        return threads // team * tiling.vectors

    def strips(team: int) -> int:
        return grid.batches * math.ceil(vectors / team)

    # Narrower teams make more blocks of a small matrix, with fewer rounds for each.
    team = widest = min(_WARP, _power_of_two_up_to(2 * vectors - 1))
    while team > 2 and grid.lines > lines_in_a_round(team) and strips(team) < _ENOUGH_BLOCKS:
        team //= 2
    if grid.lines <= MOST_ROUNDS * lines_in_a_round(team) or not may_have_parts:
        return Cut(strips(team), 1, grid.lines, team)
    part_size = MOST_ROUNDS * lines_in_a_round(widest)
    parts = math.ceil(grid.lines / part_size)
    return Cut(strips(widest) * parts, parts, part_size, widest)


def _power_of_two_up_to(n: int) -> int:
    return 1 << (n.bit_length() - 1)
