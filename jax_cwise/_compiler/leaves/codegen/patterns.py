"""Which axes of a leaf a broadcast operand has, or a reduction keeps.

Reshapes come and go between the equations on one leaf, so a pattern names no axes. It has spans of
strides: of an array of shape (2, 3, 5), the first and last axes are `((1, 5), (15, 30))`.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

Pattern = tuple[tuple[int, int], ...]

# A pattern as the traversals see it: the initials of the grid's axes that it has, such as "bc".
GridAxes = str
ALL_AXES = "blc"
# What a reduction can keep.
_KEPT = ("", "b", "bl", "c", "bc")


def of(shape: Sequence[int], axes: Iterable[int]) -> Pattern:
    spans: list[tuple[int, int]] = []
    for axis in sorted((axis for axis in axes if shape[axis] > 1), reverse=True):
        start, end = math.prod(shape[axis + 1 :]), math.prod(shape[axis:])
        if spans and spans[-1][1] == start:
            start, _ = spans.pop()
        spans.append((start, end))
    return tuple(spans)


def size_of(pattern: Pattern) -> int:
    return math.prod(end // start for start, end in pattern)


class Grid(NamedTuple):
    """A leaf as batches of matrices. Only a grid of one line may have a symbolic size."""

    batches: int
    lines: int
    columns: Any

    def axes_of(self, pattern: Pattern) -> GridAxes:
        """Returns the pattern's axes. One of size 1 goes with the next, which saves a division."""

        def has(stride: int) -> bool:
            return any(start <= stride < end for start, end in pattern)

        if not pattern:
            return ""
        column = self.columns > 1 and has(1)
        line = has(self.columns) if self.lines > 1 else column
        batch = has(self.columns * self.lines) if self.batches > 1 else line
        return "".join(itertools.compress(ALL_AXES, (batch, line, column)))

    def size_of(self, axes: GridAxes) -> Any:
        return math.prod(size for axis, size in zip(ALL_AXES, self, strict=True) if axis in axes)


def grid_for(size: Any, operands: Iterable[Pattern | None], kept: Pattern) -> Grid | None:
    """Returns a grid in which each pattern has whole axes, if any. None is a full array."""
    strides = {stride for x in (*operands, kept) for span in x or () for stride in span}
    if not strides:
        return Grid(1, 1, size)
    cuts = sorted({1, size, *strides}, reverse=True)
    if any(outer % inner for outer, inner in itertools.pairwise(cuts)):
        return None
    sizes = [outer // inner for outer, inner in itertools.pairwise(cuts)]
    if size_of(kept) == size:
        sizes.append(1)  # The axis that is reduced.
    if len(sizes) > len(ALL_AXES):
        return None
    grid = Grid(*[1, 1, *sizes][-3:])
    return grid if grid.axes_of(kept) in _KEPT else None
