"""A row's share of a value: an array with size 1 along each row axis, so ranks never change.

It is held, as a NumPy array of scalars, or `Stored`, which costs nothing until it is read, or
`Spread` over the threads of a team.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_cwise._compiler.loops.program import Index, Memory, Offset, Scalar, Space

Held = np.ndarray
# For each axis of a view, the axis of the array that it is. None is a new or a repeated one.
View = Sequence[int | None]


@dataclasses.dataclass(frozen=True)
class Stored:
    memory: Memory | Scalar  # A scalar stands for an array that is full of it.
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: Offset = dataclasses.field(default_factory=Offset)
    ownership: tuple[Scalar, ...] = ()  # Unless all these hold, another thread writes it.

    def offset_of(self, index: Sequence[Index]) -> Offset:
        offset = self.offset
        for position, stride in zip(index, self.strides, strict=True):
            offset = offset.plus(position, stride)
        return offset

    def window(self, starts: Sequence[Index], shape: Sequence[int]) -> "Stored":
        return dataclasses.replace(self, shape=tuple(shape), offset=self.offset_of(starts))

    def viewed(self, view: View, shape: tuple[int, ...]) -> "Stored":
        return dataclasses.replace(self, shape=shape, strides=strides_through(view, self.strides))

    @property
    def places(self) -> tuple[Any, ...]:
        """Equal for views of the same elements."""
        strides = [x for size, x in zip(self.shape, self.strides, strict=True) if size != 1]
        return self.memory, self.offset, self.shape, strides

    def item(self, time: Scalar) -> "Stored":
        offset = self.offset.plus(time, self.strides[0])
        return Stored(self.memory, self.shape[1:], self.strides[1:], offset, self.ownership)


@dataclasses.dataclass(frozen=True)
class Spread:
    """The elements, in row-major order, are dealt out to a team's threads in turn."""

    shape: tuple[int, ...]
    own: tuple[Scalar, ...]  # In the last turn, a thread that is left out repeats the last element.


Array = Held | Stored | Spread


def dtype_in(array: Array) -> np.dtype:
    if isinstance(array, Stored):
        return array.memory.dtype
    return (array.own[0] if isinstance(array, Spread) else array.flat[0]).dtype


def is_updated_in_place(array: Array) -> bool:
    memory = array.memory if isinstance(array, Stored) else None
    return isinstance(memory, Memory) and memory.space is Space.IN_PLACE


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def strides_through(view: View, strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(0 if axis is None else strides[axis] for axis in view)


def viewed(array: Held | Stored, view: View, shape: tuple[int, ...]) -> Held | Stored:
    if isinstance(array, Stored):
        return array.viewed(view, shape)
    kept = [axis for axis in view if axis is not None]
    dropped = [axis for axis in range(array.ndim) if axis not in kept]
    sizes = [1 if axis is None else array.shape[axis] for axis in view]
    return np.broadcast_to(array.transpose([*kept, *dropped]).reshape(sizes), shape)


def filled(shape: Sequence[int], element: Callable[[tuple[int, ...]], Scalar]) -> Held:
    array = np.empty(shape, object)
    for index in np.ndindex(*shape):
        array[index] = element(index)
    return array


def mapped(function: Callable[..., Scalar], *arrays: Any) -> Held:
    alike = np.broadcast_arrays(*arrays)
    return filled(alike[0].shape, lambda index: function(*(x[index] for x in alike)))
