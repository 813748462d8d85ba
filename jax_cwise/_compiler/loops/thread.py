"""What rules write a thread's program with."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jax_cwise._compiler.cuda.scalars import ALL_C_TYPES
from jax_cwise._compiler.ir import primitives
from jax_cwise._compiler.ir.graph import Value, is_a_default_key
from jax_cwise._compiler.loops import arrays
from jax_cwise._compiler.loops.arrays import Array, Held, Spread, Stored, View
from jax_cwise._compiler.loops.builder import Builder
from jax_cwise._compiler.loops.grid import Axis, Rows
from jax_cwise._compiler.loops.plan import Obstacle, Refusal
from jax_cwise._compiler.loops.program import (
    POSITION,
    Declare,
    Index,
    Memory,
    Offset,
    Scalar,
    Space,
    Store,
)
from jax_cwise._core import cost, dtypes

BOOL, KEY = np.dtype(bool), np.dtype(np.uint64)
# See kernels/device/loops.cuh.
_IN_SINGLE_PRECISION = {
    "div": "XlaQuotient({0}, {1})",
    "logistic": "XlaQuotient(1, 1 + exp(-{0}))",
    "sqrt": "XlaRoot({0})",
}


def dtype_of(value: Value) -> Any:
    """A key is one number. A token has no dtype."""
    dtype = getattr(value.aval, "dtype", "token")
    return KEY if is_a_default_key(value.aval) else dtype


class Thread:
    """It has a row to itself. A `Team` shares one."""

    def __init__(self, rows: Rows, most_instructions: int) -> None:
        self.rows, self.code = rows, Builder(most_instructions)
        self.number = Scalar(POSITION, below=rows.threads)
        self.failure: Stored | None = None  # In a loop with checks: whether the row has failed one.
        self.time_spent: Stored | None = None  # As a share of the limit, if there is one.
        self.shard_numbers = {
            axis: Memory(Space.OPERAND, np.dtype("i4"), 1) for axis in rows.shards
        }
        self._coordinates = [
            self.code.compute(
                f"Index({{0}}) / {step * rows.team} % {size}", [self.number], POSITION, below=size
            )
            for size, step in zip(rows.grid, arrays.contiguous_strides(rows.grid), strict=True)
        ]
        self._coordinate_of = {
            axis: coordinate
            for axes, coordinate in zip(rows.dimensions, self._coordinates, strict=True)
            for axis in axes
        }

    def dtype_of(self, value: Value) -> Any:
        """The parts of a sum may be held in a higher precision than the sum."""
        return self.rows.dtypes_of_parts.get(value) or dtype_of(value)

    # ---- Where the thread is ----

    def position_on(self, axis: Axis) -> Scalar:
        """Within the shard. Past the end of a short axis, it repeats the last row's work."""
        return self.clamped(self._coordinate_of[axis], self.rows.size_in_a_shard(axis) - 1)

    def position_in_the_whole(self, axis: Axis) -> Scalar:
        own = self.position_on(axis)
        if axis not in self.shard_numbers:
            return own
        shard = self.code.load(self.shard_numbers[axis], Offset(), may_lift=True)
        size = self.rows.size_in_a_shard(axis)
        return self.code.compute(f"{{0}} * {size}ll + {{1}}", [shard, own], POSITION)

    def index_in(self, value: Value, index: Sequence[Index]) -> list[Scalar]:
        """Where an element of the thread's share is in the whole value."""
        return [
            self.position_in_the_whole(axis) if axis else self.number_of(position)
            for axis, position in zip(self.rows.axes[value], index, strict=True)
        ]

    def number_of(self, index: Index) -> Scalar:
        constant, terms = Offset().plus(index, 1)
        if not terms:
            return self.code.literal(constant, POSITION)
        text = " + ".join([*(f"{{{i}}} * {x[1]}" for i, x in enumerate(terms)), str(constant)])
        return self.code.compute(text, [x for x, _ in terms], terms[0][0].dtype)

    def ownership_of(self, value: Value) -> tuple[Scalar, ...]:
        """What holds in just one of the rows that have the same share."""
        spanned = self.rows.spanned_by(value)
        sizes = {self._coordinate_of[axis]: self.rows.size_in_a_shard(axis) for axis in spanned}
        return tuple(
            self.code.compute(f"{{0}} < {sizes.get(coordinate, 1)}", [coordinate], BOOL)
            for coordinate in self._coordinates
            if sizes.get(coordinate, 1) != coordinate.below
        )

    # ---- Arithmetic ----

    def apply(
        self,
        name: str,
        *operands: Scalar,
        dtype: Any = None,
        params: primitives.Params | None = None,
        may_fuse: bool = True,
    ) -> Scalar:
        """An elementwise primitive. By default the result has the dtype of the last operand."""
        rule, dtype = primitives.RULES[name], operands[-1].dtype if dtype is None else dtype
        text = primitives.expression(rule, params or {}, [x.dtype for x in operands], dtype)
        if text is None:
            raise Refusal(Obstacle.DTYPE, detail=operands[0].dtype)
        if dtypes.wide(dtype) == np.float32:
            text = _IN_SINGLE_PRECISION.get(name, text)
            if name == "integer_pow" and params and params["y"] < 0:
                text = f"XlaQuotient(1, lax::Power<{-params['y']}>({{0}}))"
        slots = (
            f"{{{i}}}" if dtypes.wide(x.dtype) == x.dtype else f"Widen({{{i}}})"
            for i, x in enumerate(operands)
        )
        text = f"static_cast<{ALL_C_TYPES[dtype]}>({text.format(*slots, raw='{0}')})"
        size = rule.code_size * (6 if operands[0].dtype.kind == "c" else 1)
        return self.code.compute(text, operands, dtype, size, name if may_fuse else "")

    def convert(self, x: Scalar, dtype: np.dtype) -> Scalar:
        return x if x.dtype == dtype else self.apply("convert_element_type", x, dtype=dtype)

    def where(self, conditions: Sequence[Scalar], x: Scalar, otherwise: Scalar) -> Scalar:
        for condition in conditions:
            x = self.code.compute("{0} ? {1} : {2}", [condition, x, otherwise], x.dtype)
        return x

    def clamped(self, index: Scalar, last: int) -> Scalar:
        if index.below is not None and index.below <= last + 1:
            return index
        return self.code.compute(f"Clamped({{0}}, {last})", [index], POSITION, 2, below=last + 1)

    def is_within(self, index: Scalar, last: int) -> Scalar:
        return self.code.compute(f"Index({{0}}) <= {last}", [index], BOOL)

    # ---- Registers ----

    def held(self, array: Array) -> Held:
        assert not isinstance(array, Spread)
        self.code.make_room(math.prod(array.shape))
        if not isinstance(array, Stored):
            return array
        may_lift = math.prod(array.shape) <= cost.MOST_LIFTED_ELEMENTS
        return arrays.filled(array.shape, lambda i: self.read(array, i, may_lift))

    def own(self, array: Array) -> list[Scalar]:
        """The elements that this thread works on."""
        return list(self.held(array).flat)

    def from_own(self, shape: tuple[int, ...], own: Iterable[Scalar]) -> Array:
        return np.array(list(own), object).reshape(shape)

    def in_registers(self, array: Array) -> Array:
        return self.from_own(array.shape, self.own(array))

    def viewed(self, array: Array, view: View, shape: tuple[int, ...]) -> Array:
        assert not isinstance(array, Spread)
        return arrays.viewed(array, view, shape)

    def filled(self, shape: tuple[int, ...], element: Callable[[Sequence[Index]], Scalar]) -> Array:
        self.code.make_room(math.prod(shape))
        return arrays.filled(shape, element)

    def mapped(self, function: Callable[..., Scalar], *operands: Array) -> Array:
        """The operands have one rank, or are scalars."""
        self.code.make_room(math.prod(np.broadcast_shapes(*(x.shape for x in operands))))
        return arrays.mapped(function, *map(self.held, operands))

    # ---- Memory ----

    def read(self, array: Stored, index: Sequence[Index], may_lift: bool = False) -> Scalar:
        if isinstance(array.memory, Scalar):
            return array.memory
        return self.code.load(array.memory, array.offset_of(index), may_lift)

    def local(self, shape: tuple[int, ...], dtype: np.dtype) -> Stored:
        memory = Memory(Space.LOCAL, dtype, math.prod(shape))
        self.code.add(Declare(memory))
        return Stored(memory, shape, arrays.contiguous_strides(shape))

    def copied(self, array: Array) -> Stored:
        copy = self.local(array.shape, arrays.dtype_in(array))
        self.write(copy, array)
        return copy

    def stored(self, array: Array) -> Stored:
        """The array, where an index can reach it."""
        return array if isinstance(array, Stored) else self.copied(array)

    def write(self, target: Stored, array: Array, conditions: Sequence[Scalar] = ()) -> None:
        if isinstance(array, Stored) and array.places == target.places:
            return
        assert isinstance(target.memory, Memory)
        conditions = (*target.ownership, *conditions)
        for index, x in np.ndenumerate(self.held(array)):
            self.code.add(Store(x, target.memory, target.offset_of(index), conditions))

    def wait_for_the_team(self) -> None:
        pass
