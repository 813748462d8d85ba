"""The four ways to hold a row's share of a value.

A share has size 1 along each row axis, so its rank is that of the value.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_cwise._compiler.kernel.language import (
    Index,
    Memory,
    Offset,
    Scalar,
    Space,
    contiguous_strides,
)
from jax_cwise._compiler.loops.nest.labels import View

InRegisters = np.ndarray  # Of `Scalar`s. Each thread of a team has all of them.


@dataclasses.dataclass(frozen=True)
class InMemory:
    """A strided view, which costs nothing until an element is read."""

    memory: Memory | Scalar  # A scalar stands for an array that is full of it.
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: Offset = dataclasses.field(default_factory=Offset)
    is_the_writer: tuple[Scalar, ...] = ()  # Unless all hold, another row writes the array.

    @classmethod
    def whole(cls, memory: Memory) -> "InMemory":
        return cls(memory, memory.shape, contiguous_strides(memory.shape))

    @classmethod
    def full(cls, shape: tuple[int, ...], element: Scalar) -> "InMemory":
        return cls(element, shape, (0,) * len(shape))

    def offset_of(self, index: Sequence[Index]) -> Offset:
        offset = self.offset
        for position, stride in zip(index, self.strides, strict=True):
            offset = offset.plus(position, stride)
        return offset

    def window(self, starts: Sequence[Index], shape: Sequence[int]) -> "InMemory":
        return dataclasses.replace(self, shape=tuple(shape), offset=self.offset_of(starts))

    def view(self, view: View, shape: tuple[int, ...]) -> "InMemory":
        return dataclasses.replace(self, shape=shape, strides=strides_through(view, self.strides))

    def reversed(self, axes: Sequence[int]) -> "InMemory":
        corner = self.window([(n - 1) * (i in axes) for i, n in enumerate(self.shape)], self.shape)
        strides = tuple(-stride if i in axes else stride for i, stride in enumerate(self.strides))
        return dataclasses.replace(corner, strides=strides)

    def item(self, time: Index) -> "InMemory":
        offset = self.offset.plus(time, self.strides[0])
        return InMemory(self.memory, self.shape[1:], self.strides[1:], offset, self.is_the_writer)

    def coalesced(self) -> "InMemory":
        """Returns the same elements in the same order, with as few axes as the strides allow."""
        axes: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if axes and size > 1 and axes[-1][1] == size * stride:
                axes[-1] = axes[-1][0] * size, stride
            elif size > 1:
                axes.append((size, stride))
        shape, strides = (tuple(axis[i] for axis in axes) for i in range(2))
        return dataclasses.replace(self, shape=shape, strides=strides)

    def is_the_same_as(self, other: "RowArray") -> bool:
        def elements(x: InMemory) -> tuple[Any, ...]:
            strides = [stride for size, stride in zip(x.shape, x.strides, strict=True) if size != 1]
            return x.memory, x.offset, x.shape, strides

        return isinstance(other, InMemory) and elements(self) == elements(other)


@dataclasses.dataclass(frozen=True)
class Distributed:
    """An array whose elements, in row-major order, are dealt out to a team's threads in rounds."""

    shape: tuple[int, ...]
    # This thread's element in each round. A thread that the last round misses repeats another's.
    elements: tuple[Scalar, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Lazy:
    """A wide array that is not stored. Each element is computed in the loop that needs it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    element: Callable[[Sequence[Index]], Scalar]
    strides: tuple[int, ...]  # Those that it would have in memory. Its sources likely lie so too.

    def view(self, view: View, shape: tuple[int, ...]) -> "Lazy":
        def element(index: Sequence[Index]) -> Scalar:
            along = dict(zip(view, index, strict=True))
            return self.element([along.get(i, 0) if n > 1 else 0 for i, n in enumerate(self.shape)])

        return Lazy(shape, self.dtype, element, strides_through(view, self.strides))


RowArray = InRegisters | InMemory | Distributed | Lazy
Indexable = InMemory | Lazy


def dtype_in(array: RowArray) -> np.dtype:
    if isinstance(array, InMemory):
        return array.memory.dtype
    if isinstance(array, Lazy):
        return array.dtype
    return (array.elements[0] if isinstance(array, Distributed) else array.flat[0]).dtype


def space_of(array: RowArray) -> Space | None:
    memory = array.memory if isinstance(array, InMemory) else None
    return memory.space if isinstance(memory, Memory) else None


def strides_through(view: View, strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(0 if axis is None else strides[axis] for axis in view)


def tabulate(shape: Sequence[int], element: Callable[[tuple[int, ...]], Scalar]) -> InRegisters:
    array = np.empty(shape, object)
    for index in np.ndindex(*shape):
        array[index] = element(index)
    return array


def elementwise(function: Callable[..., Scalar], *arrays: Any) -> InRegisters:
    broadcast = np.broadcast_arrays(*arrays)
    return tabulate(broadcast[0].shape, lambda index: function(*(x[index] for x in broadcast)))
