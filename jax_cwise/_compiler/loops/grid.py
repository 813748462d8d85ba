"""Which axes of a loop's values are rows, and how threads are laid over them.

A value that lacks a row axis is computed by each thread along it, and the first stores it.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_cwise._compiler.ir.graph import Node, Value
from jax_cwise._core import cost


class Axis(NamedTuple):
    """All those axes of values that the loop's equations make one and the same."""

    number: int
    size: int


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Rows:
    """A row has one position on each row axis, and all of a value's other axes.

    A value that is *summed* over a row axis has a part in each of its rows. They are added
    after the loop.
    """

    axes: Mapping[Value, Sequence[Axis | None]]  # None for an axis that is no row axis.
    summed: Mapping[Value, frozenset[Axis]]
    # Row axes that no value has together lie along one dimension of the grid of threads.
    dimensions: Sequence[Sequence[Axis]]
    shards: Mapping[Axis, int] = dataclasses.field(default_factory=dict)
    mesh_axes: Mapping[Axis, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    team: int = 1  # The threads that work on one row.
    dtypes_of_parts: Mapping[Value, np.dtype] = dataclasses.field(default_factory=dict)
    rechecked: frozenset[Value] = (
        frozenset()
    )  # XLA computes these sums again if they are not finite.

    def shape_in_a_row(self, value: Value) -> tuple[int, ...]:
        pairs = zip(self.axes[value], value.shape, strict=True)
        return tuple(1 if axis else int(size) for axis, size in pairs)

    def sums_of(self, value: Value) -> frozenset[Axis]:
        return self.summed.get(value, frozenset())

    def spanned_by(self, value: Value) -> list[Axis]:
        """The row axes along which threads hold different numbers."""
        return [*filter(None, self.axes[value]), *sorted(self.sums_of(value))]

    def size_in_a_shard(self, axis: Axis) -> int:
        return axis.size // self.shards.get(axis, 1)

    @functools.cached_property
    def grid(self) -> tuple[int, ...]:
        return tuple(max(map(self.size_in_a_shard, axes)) for axes in self.dimensions)

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    @property
    def threads(self) -> int:
        return self.count * self.team

    def is_wide(self, shape: Sequence[int]) -> bool:
        """Whether a team deals out an array of a row, rather than each thread holding it whole."""
        return self.team > 1 and math.prod(shape) > min(self.team // 2, cost.MOST_NARROW_ELEMENTS)

    def has_a_wide_array(self, node: Node) -> bool:
        return any(self.is_wide(self.shape_in_a_row(x)) for x in node.inputs + node.outputs)

    def elements_in_a_thread(self, value: Value) -> int:
        shape = self.shape_in_a_row(value)
        return math.ceil(math.prod(shape) / (self.team if self.is_wide(shape) else 1))

    def has_an_owner_in_every_row(self, value: Value) -> bool:
        return math.prod(map(self.size_in_a_shard, self.spanned_by(value))) == self.count


def side_by_side(groups: Iterable[Iterable[Axis]]) -> list[list[Axis]]:
    """Few dimensions for the axes, with those of any one group all in different ones."""
    met: dict[Axis, set[Axis]] = {}
    for group in map(frozenset, groups):
        for axis in group:
            met.setdefault(axis, set()).update(group)
    dimensions: list[list[Axis]] = []
    for axis in sorted(met, key=lambda axis: (-axis.size, axis.number)):
        if free := next((own for own in dimensions if met[axis].isdisjoint(own)), None):
            free.append(axis)
        else:
            dimensions.append([axis])
    return dimensions
