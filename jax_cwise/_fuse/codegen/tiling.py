"""Which loop of kernels/device runs a leaf, and how the leaf is cut into blocks."""

import enum
import math
from typing import Any, NamedTuple

from jax_cwise._core import native
from jax_cwise._fuse.codegen import expressions
from jax_cwise._fuse.codegen.patterns import ALL_AXES, Grid, GridAxes
from jax_cwise._fuse.codegen.program import Program

MAP_THREADS = 128  # For a kernel that has no other loop.
_WARP = 32
# In the units of `expressions.code_size`: about a second of NVRTC's time.
_MOST_CODE = 3000
# A thread waits for memory once in each round of its loop. It does this many sooner than a second
# launch could combine the totals of more blocks.
MOST_ROUNDS = 4
_ENOUGH_BLOCKS = 256  # For every multiprocessor to have work.
_PARTS_OF_UNKNOWN_SIZE = 512


class Loop(enum.Enum):
    MAP = "Map"
    ROWS = "SweepRows"
    COLUMNS = "SweepColumns"


class Tiling(NamedTuple):
    loop: Loop
    lanes: int  # Elements in a vector.
    vectors: int  # Vectors of each array that a thread has in flight.


class Cut(NamedTuple):
    """For the loops of kernels/device/reduce.cuh, which says what the fields mean."""

    blocks: int
    parts: int
    part_size: int
    team: int


def tile(program: Program, grid: Grid, accesses: tuple[GridAxes, ...], kept: GridAxes) -> Tiling:
    loop = _loop_for(program, grid, accesses, kept)
    inputs = sum("c" in axes for axes in accesses)
    widest = max(x.itemsize for x in (*program.arrays, *program.output_dtypes))
    lanes = native.VECTOR_BYTES // widest
    if loop is Loop.MAP:
        vectors = 2 if inputs <= 2 else 1
    else:
        vectors = 4 if inputs <= 2 else 2 if inputs <= 4 else 1

    # A body is inlined for every element in flight. A long one waits for arithmetic and not for
    # memory, so it gains nothing from many.
    code_size = sum(expressions.code_size(step.primitive.name) for step in program.steps)
    copies = _MOST_CODE // max(1, code_size)
    while vectors > 1 and vectors * lanes > copies:
        vectors //= 2
    while lanes > 2 and lanes > copies:
        lanes //= 2

    # Full arrays are all equally far from the start of a vector. Others must line up with them.
    has_columns = any("c" in axes and axes != ALL_AXES for axes in accesses)
    if (loop is Loop.COLUMNS or has_columns) and grid.columns % lanes:
        lanes = 1
    if (program.rows_read or program.rows_written) and grid.size_of(ALL_AXES) % lanes:
        lanes = 1
    return Tiling(loop, lanes, vectors)


def for_one_element() -> Tiling:
    return Tiling(Loop.MAP, 1, 1)


def _loop_for(program: Program, grid: Grid, accesses: tuple[GridAxes, ...], kept: GridAxes) -> Loop:
    if not isinstance(grid.columns, int):
        return Loop.ROWS
    if not program.totals:
        return Loop.MAP if set(accesses) <= {ALL_AXES, ""} else Loop.ROWS
    # Either can reduce a whole matrix, but the rows loop leaves a partial total for each row.
    is_narrow = grid.columns < min(grid.rows, 4 * _WARP)
    return Loop.COLUMNS if "c" in kept or ("r" not in kept and is_narrow) else Loop.ROWS


def rounds_of_a_row(tiling: Tiling, columns: Any) -> float:
    """How many a whole block would take."""
    round_size = native.kernels().reduce_threads * tiling.lanes * tiling.vectors
    return columns / round_size if isinstance(columns, int) else math.inf


def cut_rows(tiling: Tiling, grid: Grid, rounds: int | None) -> Cut:
    """Into parts that take so many rounds, or not at all."""
    threads, rows = native.kernels().reduce_threads, grid.batches * grid.rows
    if not isinstance(grid.columns, int):  # The kernel works out the size.
        return Cut(_PARTS_OF_UNKNOWN_SIZE, _PARTS_OF_UNKNOWN_SIZE, 0, threads)
    if rounds is not None and rounds_of_a_row(tiling, grid.columns) > rounds:
        part_size = rounds * threads * tiling.lanes * tiling.vectors
        parts = math.ceil(grid.columns / part_size)
        return Cut(rows * parts, parts, part_size, threads)
    vectors = max(1, grid.columns // tiling.lanes)
    least = min(vectors, 8)  # A warp's load should take whole cache lines.
    team = min(threads, _power_of_two_up_to(max(least, vectors // tiling.vectors)))
    return Cut(math.ceil(rows * team / threads), 1, grid.columns, team)


def cut_columns(tiling: Tiling, grid: Grid, may_have_parts: bool) -> Cut:
    threads, vectors = native.kernels().reduce_threads, grid.columns // tiling.lanes

    def rows_in_a_round(team: int) -> int:
        return threads // team * tiling.vectors

    def strips(team: int) -> int:
        return grid.batches * math.ceil(vectors / team)

    # Narrower teams make more blocks of a small matrix, with fewer rounds for each.
    team = widest = min(_WARP, _power_of_two_up_to(2 * vectors - 1))
    while team > 2 and grid.rows > rows_in_a_round(team) and strips(team) < _ENOUGH_BLOCKS:
        team //= 2
    if grid.rows <= MOST_ROUNDS * rows_in_a_round(team) or not may_have_parts:
        return Cut(strips(team), 1, grid.rows, team)
    part_size = MOST_ROUNDS * rows_in_a_round(widest)
    parts = math.ceil(grid.rows / part_size)
    return Cut(strips(widest) * parts, parts, part_size, widest)


def _power_of_two_up_to(n: int) -> int:
    return 1 << (n.bit_length() - 1)
