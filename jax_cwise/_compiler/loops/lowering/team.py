"""A builder of programs in which several threads work on one row, and all take the same path.

Each thread holds all of a short array, and works on it as a lone thread would. A longer array is
`Distributed` over the threads, and goes through shared memory when one needs another's elements.
A wide one is `Lazy` until it must be stored. The target inserts the barriers afterwards.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from jax_cwise._compiler.kernel.language import Index, Offset, Scalar, Space, contiguous_strides
from jax_cwise._compiler.kernel.target import Target
from jax_cwise._compiler.loops.lowering import arrays, lanes, wide
from jax_cwise._compiler.loops.lowering.arrays import (
    Distributed,
    Indexable,
    InMemory,
    InRegisters,
    Lazy,
    RowArray,
)
from jax_cwise._compiler.loops.lowering.thread import Thread
from jax_cwise._compiler.loops.nest.labels import View
from jax_cwise._compiler.loops.rows.layout import MOST_REPLICATED_ELEMENTS, Rows


class Team(Thread):
    def __init__(
        self, rows: Rows, most_instructions: int, spare_registers: int, target: Target
    ) -> None:
        super().__init__(rows, most_instructions)
        self.size, self.target = rows.team_size, target
        self.spare_registers = spare_registers  # These are left for loop-invariant weights.
        self._is_first = self.is_below(self.lane, 1)

    def rounds(self, shape: Sequence[int]) -> list[lanes.Round]:
        return lanes.rounds(self, self.lane, math.prod(shape))

    def my_indices(self, shape: Sequence[int]) -> Iterator[Sequence[Index]]:
        return (lanes.unravel(self, item, shape) for item in self.rounds(shape))

    def shuffle(self, x: Scalar, distance: int) -> Scalar:
        return x if x.is_constant else self.apply("shuffle", x, distance=distance)

    def group_and_member(self, group_size: int) -> tuple[Scalar, Scalar]:
        group = self.digit(self.lane, divisor=group_size) if group_size > 1 else self.lane
        return group, self.digit(self.lane, modulus=group_size)

    # ---- Arrays in registers ----

    def in_registers(self, array: RowArray) -> InRegisters:
        readable = self.in_memory(array) if isinstance(array, Distributed) else array
        return super().in_registers(readable)

    def my_elements(self, array: RowArray) -> list[Scalar]:
        if isinstance(array, Distributed):
            return list(array.elements)
        if not self.rows.is_distributed(array.shape):
            return super().my_elements(array)
        if isinstance(array, Lazy):
            return list(map(array.element, self.my_indices(array.shape)))
        source, rounds = self.in_memory(array).coalesced(), self.rounds(array.shape)
        may_hoist = len(rounds) <= MOST_REPLICATED_ELEMENTS
        return [self.read(source, lanes.unravel(self, x, source.shape), may_hoist) for x in rounds]

    def from_my_elements(self, shape: tuple[int, ...], elements: Iterable[Scalar]) -> RowArray:
        if not self.rows.is_distributed(shape):
            return super().from_my_elements(shape, elements)
        return Distributed(shape, tuple(elements))

    def view(self, array: RowArray, view: View, shape: tuple[int, ...]) -> RowArray:
        if not isinstance(array, Distributed):
            return super().view(array, view, shape)
        kept = [axis for axis in view if axis is not None and array.shape[axis] > 1]
        if kept == sorted(kept) and math.prod(shape) == math.prod(array.shape):
            return Distributed(shape, array.elements)
        return self.in_memory(array).view(view, shape)

    def snapshot(self, array: RowArray) -> RowArray:
        return self.copy(array) if self.rows.is_wide(array.shape) else super().snapshot(array)

    def reshape(self, array: RowArray, shape: tuple[int, ...]) -> RowArray:
        strides = contiguous_strides(shape)
        if isinstance(array, InMemory) and array.coalesced().strides == (1,):
            return dataclasses.replace(array, shape=shape, strides=strides)
        if not self.rows.is_wide(shape):
            return super().reshape(array, shape)
        old, new = ([i for i, n in enumerate(x) if n > 1] for x in (array.shape, shape))
        if [array.shape[i] for i in old] == [shape[i] for i in new]:
            kept = dict(zip(new, old, strict=True))
            return self.view(array, list(map(kept.get, range(len(shape)))), shape)
        if not (isinstance(line := array, Lazy) and len(old) == 1):
            return self.reshape(self.copy(array), shape)

        def element(index: Sequence[Index]) -> Scalar:
            position = InMemory(self.lane, shape, strides).offset_of(index)
            return line.element([position if n > 1 else 0 for n in line.shape])

        return self.tabulate(shape, element)

    def tabulate(
        self, shape: tuple[int, ...], element: Callable[[Sequence[Index]], Scalar]
    ) -> RowArray:
        if not self.rows.is_distributed(shape):
            return super().tabulate(shape, element)
        if self.rows.is_wide(shape):
            return self._lazy(shape, self.dtype_made_by(lambda: element([0] * len(shape))), element)
        return Distributed(shape, tuple(map(element, self.my_indices(shape))))

    def elementwise(self, function: Callable[..., Scalar], *operands: RowArray) -> RowArray:
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        if not self.rows.is_distributed(shape):
            return super().elementwise(function, *operands)

        def broadcast(x: RowArray) -> RowArray:
            view = [None if size == 1 else i for i, size in enumerate(x.shape or (1,) * len(shape))]
            return self.view(x, view, shape)

        if not self.rows.is_wide(shape):
            mine = (self.my_elements(broadcast(x)) for x in operands)
            return Distributed(shape, tuple(map(function, *mine)))
        sources = [self.indexable(broadcast(x)) for x in operands]
        dtype = self.dtype_made_by(lambda: function(*(Scalar(arrays.dtype_in(x)) for x in sources)))
        return self._lazy(
            shape, dtype, lambda i: function(*(self.read(x, i, True) for x in sources))
        )

    def _lazy(
        self, shape: tuple[int, ...], dtype: np.dtype, element: Callable[[Sequence[Index]], Scalar]
    ) -> Lazy:
        def once(index: Sequence[Index]) -> Scalar:
            key = element, *(Offset().plus(x) for x in index)
            return self.memoized(key, lambda: element(index))

        return Lazy(shape, dtype, once, contiguous_strides(shape))

    def indexable(self, array: RowArray) -> Indexable:
        return array if isinstance(array, Lazy) else self.in_memory(array)

    # ---- Arrays in memory ----

    def allocate_shared(self, shape: tuple[int, ...], dtype: np.dtype) -> InMemory:
        return InMemory.whole(self.declare(Space.SHARED, dtype, shape))

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> InMemory:
        is_shared = self.rows.is_distributed(shape)
        return self.allocate_shared(shape, dtype) if is_shared else super().allocate(shape, dtype)

    def in_memory(self, array: RowArray) -> InMemory:
        """Makes one copy of any given elements, and leaves a broadcast's repeats out of it."""
        if isinstance(array, InMemory):
            return array
        if isinstance(array, Lazy):
            lazy = array
            view = [i if stride else None for i, stride in enumerate(lazy.strides)]
            once = lazy.view(
                view,
                tuple(n if i is not None else 1 for i, n in zip(view, lazy.shape, strict=True)),
            )
            return self.memoized(lazy, lambda: self.copy(once)).view(view, lazy.shape)
        if isinstance(array, Distributed):
            copy = self.memoized((math.prod(array.shape), array.elements), lambda: self.copy(array))
            return InMemory(copy.memory, array.shape, contiguous_strides(array.shape))
        if len(set(array.flat)) == 1:
            return InMemory.full(array.shape, array.flat[0])
        view = [i if stride else None for i, stride in enumerate(array.strides)]
        distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        copy = self.memoized((distinct.shape, *distinct.flat), lambda: self.copy(distinct))
        return copy.view(view, array.shape)

    def write(self, target: InMemory, array: RowArray, predicates: Sequence[Scalar] = ()) -> None:
        if arrays.space_of(target) is Space.LOCAL:
            super().write(target, array, predicates)
        elif not self.rows.is_distributed(array.shape) or _is_replicated(array):
            super().write(target, array, [*predicates, self._is_first])
        elif target.is_the_same_as(array):
            return
        elif self.rows.is_wide(array.shape):
            source = self.indexable(array)

            def store(index: Sequence[Index], is_mine: Sequence[Scalar], _: object) -> list[Scalar]:
                self.store(target, index, self.read(source, index, True), [*predicates, *is_mine])
                return []

            wide.sweep(self, self.lane, array.shape, store)
        else:
            for item, x in zip(self.rounds(array.shape), self.my_elements(array), strict=True):
                self.write_item(target, item, x, predicates)

    def write_item(
        self, target: InMemory, item: lanes.Round, x: Scalar, predicates: Sequence[Scalar]
    ) -> None:
        flat = target.coalesced()
        self.store(flat, lanes.unravel(self, item, flat.shape), x, [*predicates, *item.has_an_item])


def _is_replicated(array: RowArray) -> bool:
    """Returns whether each thread has computed all elements, as it does without a team rule."""
    if not isinstance(array, np.ndarray) or len(set(array.flat)) == 1:
        return False
    return all(stride or size == 1 for size, stride in zip(array.shape, array.strides, strict=True))
