"""What rules write a thread's program with."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_cwise._compiler.cuda.scalars import ALL_C_TYPES
from jax_cwise._compiler.ir import primitives
from jax_cwise._compiler.ir.graph import Value, is_a_default_key
from jax_cwise._compiler.loops import arrays
from jax_cwise._compiler.loops.arrays import Array, Held, Stored
from jax_cwise._compiler.loops.builder import Builder
from jax_cwise._compiler.loops.grid import Axis, Rows
from jax_cwise._compiler.loops.plan import Obstacle, Refusal
from jax_cwise._compiler.loops.program import (
    POSITION,
    Declare,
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
    def __init__(self, rows: Rows) -> None:
        self.rows, self.code = rows, Builder()
        self.number = Scalar(POSITION, below=rows.threads)
        self.shard_numbers = {
            axis: Memory(Space.OPERAND, np.dtype("i4"), 1) for axis in rows.shards
        }
        self._coordinates = [
            self.code.compute(
                f"Index({{0}}) / {step} % {size}", [self.number], POSITION, below=size
            )
            for size, step in zip(rows.grid, arrays.contiguous_strides(rows.grid), strict=True)
        ]
        self._coordinate_of = {
            axis: coordinate
            for axes, coordinate in zip(rows.dimensions, self._coordinates, strict=True)
            for axis in axes
        }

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

    def index_in(self, value: Value, index: Sequence[int]) -> list[Scalar]:
        """Where an element of the thread's share is in the whole value."""
        return [
            self.position_in_the_whole(axis) if axis else self.code.literal(position, POSITION)
            for axis, position in zip(self.rows.axes[value], index, strict=True)
        ]

    def ownership_of(self, value: Value) -> tuple[Scalar, ...]:
        """What holds in just one of the threads that have the same share."""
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
        return self.code.compute(text, operands, dtype, size, name)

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

    # ---- Memory ----

    def held(self, array: Array) -> Held:
        self.code.make_room(math.prod(array.shape))
        if not isinstance(array, Stored):
            return array
        if isinstance(memory := array.memory, Scalar):
            return np.full(array.shape, memory)
        may_lift = math.prod(array.shape) <= cost.MOST_LIFTED_ELEMENTS
        return arrays.filled(
            array.shape, lambda i: self.code.load(memory, array.offset_of(i), may_lift)
        )

    def local(self, shape: tuple[int, ...], dtype: np.dtype) -> Stored:
        memory = Memory(Space.LOCAL, dtype, math.prod(shape))
        self.code.add(Declare(memory))
        return Stored(memory, shape, arrays.contiguous_strides(shape))

    def copied(self, array: Array) -> Stored:
        elements = self.held(array)
        copy = self.local(array.shape, elements.flat[0].dtype)
        self.write(copy, elements)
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
