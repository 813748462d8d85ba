"""What rules write a program with when several threads work on one row.

They are part of a warp, or a whole block, and all take the same path. Each holds a narrow array
whole, and works on it as one thread would. A wide array is `Spread` over them, and goes through
shared memory when a thread needs another's elements. `shared.py` puts in the barriers afterwards.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from jax_cwise._compiler.loops import arrays, lanes
from jax_cwise._compiler.loops.arrays import Array, Held, Spread, Stored, View
from jax_cwise._compiler.loops.grid import Rows
from jax_cwise._compiler.loops.lanes import Turn
from jax_cwise._compiler.loops.program import (
    LANE,
    Barrier,
    Declare,
    Index,
    Memory,
    Scalar,
    Space,
    Store,
)
from jax_cwise._compiler.loops.thread import BOOL, Thread
from jax_cwise._core import cost


class Team(Thread):
    def __init__(self, rows: Rows, most_instructions: int, spare_registers: int) -> None:
        super().__init__(rows, most_instructions)
        self.size, self._spare_registers = rows.team, spare_registers
        self.lane = self.code.compute(
            f"Index({{0}}) % {self.size}", [self.number], LANE, below=self.size
        )
        self._is_first = self.code.compute("{0} == 0", [self.lane], BOOL)

    def is_wide(self, shape: Sequence[int]) -> bool:
        return self.rows.is_wide(shape)

    def turns(self, shape: Sequence[int]) -> list[Turn]:
        return lanes.turns(self.code, self.lane, math.prod(shape))

    def indices_of_own(self, shape: Sequence[int]) -> Iterator[Sequence[Index]]:
        return (lanes.index_in(self.code, turn, shape) for turn in self.turns(shape))

    def has_room_for(self, registers: int) -> bool:
        """Whether so many numbers that never change may stay in each thread's registers."""
        return registers <= self._spare_registers

    def set_aside(self, registers: int) -> None:
        self._spare_registers -= registers

    def swapped(self, x: Scalar, distance: int) -> Scalar:
        text = f"team.Swap({{0}}, {distance})"
        return x if x.is_constant else self.code.compute(text, [x], x.dtype, 2, "swap")

    # ---- Registers ----

    def held(self, array: Array) -> Held:
        return super().held(self.stored(array) if isinstance(array, Spread) else array)

    def own(self, array: Array) -> list[Scalar]:
        if isinstance(array, Spread):
            return list(array.own)
        if not self.is_wide(array.shape):
            return super().own(array)
        source, turns = lanes.merged(self.stored(array)), self.turns(array.shape)
        may_lift = len(turns) <= cost.MOST_NARROW_ELEMENTS
        return [
            self.read(source, lanes.index_in(self.code, x, source.shape), may_lift) for x in turns
        ]

    def from_own(self, shape: tuple[int, ...], own: Iterable[Scalar]) -> Array:
        return Spread(shape, tuple(own)) if self.is_wide(shape) else super().from_own(shape, own)

    def viewed(self, array: Array, view: View, shape: tuple[int, ...]) -> Array:
        if not isinstance(array, Spread):
            return super().viewed(array, view, shape)
        kept = [axis for axis in view if axis is not None and array.shape[axis] > 1]
        if kept == sorted(kept) and math.prod(shape) == math.prod(array.shape):
            return Spread(shape, array.own)
        return self.stored(array).viewed(view, shape)

    def filled(self, shape: tuple[int, ...], element: Callable[[Sequence[Index]], Scalar]) -> Array:
        if not self.is_wide(shape):
            return super().filled(shape, element)
        return Spread(shape, tuple(map(element, self.indices_of_own(shape))))

    def mapped(self, function: Callable[..., Scalar], *operands: Array) -> Array:
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        if not self.is_wide(shape):
            return super().mapped(function, *operands)

        def broadcast(x: Array) -> Array:
            sizes = x.shape or (1,) * len(shape)
            return self.viewed(x, [None if n == 1 else i for i, n in enumerate(sizes)], shape)

        return Spread(shape, tuple(map(function, *(self.own(broadcast(x)) for x in operands))))

    # ---- Memory ----

    def shared(self, shape: tuple[int, ...], dtype: np.dtype) -> Stored:
        memory = Memory(Space.SHARED, dtype, math.prod(shape))
        self.code.add(Declare(memory))
        return Stored(memory, shape, arrays.contiguous_strides(shape))

    def local(self, shape: tuple[int, ...], dtype: np.dtype) -> Stored:
        return self.shared(shape, dtype) if self.is_wide(shape) else super().local(shape, dtype)

    def stored(self, array: Array) -> Stored:
        if isinstance(array, Stored):
            return array
        if isinstance(array, Spread):
            recipe = math.prod(array.shape), array.own
            copy = self.code.remembered(recipe, lambda: self.copied(array))
            return Stored(copy.memory, array.shape, arrays.contiguous_strides(array.shape))
        if len(set(array.flat)) == 1:
            return Stored(array.flat[0], array.shape, (0,) * array.ndim)
        varies = [stride != 0 for stride in array.strides]  # NumPy's way of repeating.
        distinct = array[tuple(slice(None if own else 1) for own in varies)]
        copy = self.code.remembered((distinct.shape, *distinct.flat), lambda: self.copied(distinct))
        return copy.viewed([i if own else None for i, own in enumerate(varies)], array.shape)

    def write(self, target: Stored, array: Array, conditions: Sequence[Scalar] = ()) -> None:
        assert isinstance(target.memory, Memory)
        if target.memory.space is Space.LOCAL:
            super().write(target, array, conditions)
        elif not self.is_wide(array.shape) or _is_held_whole(array):
            super().write(target, array, [*conditions, self._is_first])
        elif not (isinstance(array, Stored) and array.places == target.places):
            for turn, x in zip(self.turns(array.shape), self.own(array), strict=True):
                self.write_one(target, turn, x, conditions)

    def write_one(
        self, target: Stored, turn: Turn, x: Scalar, conditions: Sequence[Scalar]
    ) -> None:
        assert isinstance(target.memory, Memory)
        flat = lanes.merged(target)
        offset = flat.offset_of(lanes.index_in(self.code, turn, flat.shape))
        self.code.add(
            Store(x, target.memory, offset, (*target.ownership, *conditions, *turn.has_its_own))
        )

    def wait_for_the_team(self) -> None:
        self.code.add(Barrier())


def _is_held_whole(array: Array) -> bool:
    """As the result is of a rule that only a lone thread has."""
    if not isinstance(array, np.ndarray) or len(set(array.flat)) == 1:
        return False
    return all(stride or size == 1 for size, stride in zip(array.shape, array.strides, strict=True))
