"""The operands and results of a loop's kernel, and where a row finds its share of each."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from jax_cwise._compiler.ir.graph import Value, literal
from jax_cwise._compiler.ir.setting import MOST_ELEMENTS_IN_A_TABLE, Axes
from jax_cwise._compiler.kernel.language import Memory, Offset, Program, Space, contiguous_strides
from jax_cwise._compiler.loops.boundary import in_place
from jax_cwise._compiler.loops.boundary.ports import Boundary
from jax_cwise._compiler.loops.boundary.surroundings import Port, Surroundings
from jax_cwise._compiler.loops.lowering import arrays
from jax_cwise._compiler.loops.lowering.arrays import InMemory
from jax_cwise._compiler.loops.lowering.thread import Thread
from jax_cwise._compiler.loops.nest import structure
from jax_cwise._compiler.loops.plan import FAILURE
from jax_cwise._compiler.loops.rows.layout import Axis, Rows
from jax_cwise._core import dtypes

# A team writes a buffer's first values itself, if that is at most this much work for each thread.
_MOST_FILLED_ELEMENTS, _MOST_FILLED_BY_ONE_ROW = 64, 512


def in_memory_order(rows: Rows, boundary: Boundary) -> Rows:
    """Orders the grid so that neighbouring rows are neighbours in the largest array."""
    strides: dict[Axis, tuple[int, int]] = {}
    for x, (array, view) in {**boundary.operands, **boundary.results}.items():
        through_the_port = arrays.strides_through(view, contiguous_strides(array.shape))
        for axis, stride in zip(rows.axes[x], through_the_port, strict=True):
            if axis and stride:
                strides[axis] = max(strides.get(axis, (0, 0)), (array.aval.size, -stride))
    order = sorted(rows.dimensions, key=lambda axes: max(strides.get(x, (0, 0)) for x in axes)[1])
    return dataclasses.replace(rows, dimensions=order)


class Parameter(NamedTuple):
    """An operand or a result of the kernel."""

    array: Value
    split: Axes
    memory: Memory


class Signature:
    """The kernel's parameters.

    Attributes:
      reads, writes: The row's share of each of the loop's inputs and outputs.
      failures: In a loop that can fail, where the row says how it has.
    """

    def __init__(self, thread: Thread, boundary: Boundary, outside: Surroundings) -> None:
        self._thread, self.rows = thread, thread.rows
        self._read: dict[tuple[Value, Axes], Parameter] = {}
        self._written: list[Parameter] = []
        self._overwritten: list[tuple[Parameter, Parameter]] = []
        self.reads: dict[Value, InMemory] = {}
        self.writes: dict[Value, InMemory] = {}
        for carry in boundary.loop.carries:
            self._place_a_carry(carry, boundary)
        for x, port in boundary.operands.items():
            self.reads[x] = self.reads.get(x) or self._to_read(x, port, outside)
        for x, port in boundary.results.items():
            self.writes[x] = self.writes.get(x) or self._to_write(x, port, Space.RESULT)

        self.failures: InMemory | None = None
        can_fail = structure.can_fail(boundary.loop)
        self._flags = [Memory(Space.RESULT, FAILURE, (self.rows.count,))] if can_fail else []
        for flags in self._flags:
            by_row = InMemory(flags, self.rows.grid, contiguous_strides(self.rows.grid))
            row = by_row.offset_of(thread.coordinates)
            self.failures = InMemory(flags, (), (), row)

    @property
    def operands(self) -> list[Parameter]:
        return [*self._read.values(), *(operand for operand, _ in self._overwritten)]

    @property
    def results(self) -> list[Parameter]:
        return [*self._written, *(result for _, result in self._overwritten)]

    @property
    def row_sizes(self) -> dict[Memory, int]:
        """The elements that a row writes, for each result that is written once."""
        once = (x for x in self.writes.values() if arrays.space_of(x) is Space.RESULT)
        return {x.memory: math.prod(x.shape) for x in once if isinstance(x.memory, Memory)}

    def program(self) -> Program:
        thread = self._thread
        operands = [*thread.shard_numbers.values(), *(x.memory for x in self.operands)]
        results = [*self._flags, *(x.memory for x in self.results)]
        code = thread.coordinates, thread.lane, thread.statements
        return Program(*code, operands, results, len(self._overwritten))

    def _place_a_carry(self, carry: structure.Carry, boundary: Boundary) -> None:
        """Lets the carry's last value take the buffer of its first, where it must or may."""
        (first, _, _, last), rows = carry, self.rows
        is_in_place = in_place.stays_in_memory(carry, boundary.loop, rows)
        filler = self._constant(first, boundary.operands[first])
        is_short = rows.team_size > 1 and rows.size_in_a_thread(first) <= _MOST_FILLED_ELEMENTS
        is_short |= rows.count == 1 and rows.size_in_a_thread(first) <= _MOST_FILLED_BY_ONE_ROW
        if last in rows.summed:  # XLA has no array of the parts to start from.
            is_in_place = is_short = is_in_place and literal(boundary.operands[first].array) == 0
            filler = InMemory.full(
                rows.shape_in_a_row(first), self._thread.literal(0, rows.dtype_of(last))
            )
        is_distinct = rows.is_distinct_in_each_row(last) and last not in rows.summed
        if is_in_place and is_short and filler:
            buffer = self._to_write(last, Port.plain(last), Space.IN_PLACE)
            self.reads[first] = self.writes[last] = buffer
            self._thread.write(self.writes[last], filler)
        elif is_in_place or (is_distinct and carry in boundary.may_overwrite):
            old, new = Port.plain(boundary.starts[first]), Port.plain(last)
            result = self._parameter(last, new, Space.IN_PLACE if is_in_place else Space.RESULT)
            operand = self._parameter(first, old, Space.OPERAND)
            self._overwritten.append((operand, result))
            self.writes[last] = buffer = self._share(last, new, result)
            self.reads[first] = buffer if is_in_place else self._share(first, old, operand)

    def _constant(self, value: Value, port: Port) -> InMemory | None:
        if (known := literal(port.array)) is None:
            return None
        element = self._thread.literal(known, known.dtype)
        return InMemory.full(self.rows.shape_in_a_row(value), element)

    def _to_read(self, value: Value, port: Port, outside: Surroundings) -> InMemory:
        if constant := self._constant(value, port):
            return constant
        operand = self._parameter(value, port, Space.OPERAND)
        contents = outside.contents_of(port.array)
        is_small = operand.memory.size <= MOST_ELEMENTS_IN_A_TABLE and not any(operand.split)
        if contents is not None and contents.dtype.kind != "c" and is_small:
            table = dataclasses.replace(operand.memory, contents=contents.ravel())
            return self._share(value, port, operand._replace(memory=table))
        return self._share(value, port, self._read.setdefault((port.array, operand.split), operand))

    def _to_write(self, value: Value, port: Port, space: Space) -> InMemory:
        self._written.append(self._parameter(value, port, space))
        return self._share(value, port, self._written[-1])

    def _parameter(self, value: Value, port: Port, space: Space) -> Parameter:
        """The parts of a sum lie along further axes, after those of the port's array."""
        rows, summed = self.rows, self.rows.summed_axes(value)
        seen_as = dict(zip(port.view, rows.axes[value], strict=True))
        axes = [*(seen_as.get(i) for i in range(len(port.array.shape))), *summed]
        shape = [rows.size_in_a_shard(x) if x else port.array.shape[i] for i, x in enumerate(axes)]
        shape[len(port.array.shape) :] = map(rows.count_along, summed)
        as_words = (np.dtype("u4"), (*shape, 2)) if dtypes.is_key(value.aval.dtype) else None
        memory = Memory(space, rows.dtype_of(value), tuple(shape), stands_for=as_words)
        split = tuple(rows.mesh_axes.get(x, ()) if x else () for x in axes)
        return Parameter(port.array, split, memory)

    def _share(self, value: Value, port: Port, parameter: Parameter) -> InMemory:
        rows, memory = self.rows, parameter.memory
        of_the_buffer = contiguous_strides(memory.shape)
        strides = arrays.strides_through(port.view, of_the_buffer)
        axes, offset = [*rows.axes[value], *rows.summed_axes(value)], Offset()
        of_the_parts = of_the_buffer[len(port.array.shape) :]
        spans = [rows.spans.get(axis, 1) if axis else 1 for axis in rows.axes[value]]
        between_rows = [span * stride for span, stride in zip(spans, strides, strict=True)]
        for axis, stride in zip(axes, [*between_rows, *of_the_parts], strict=True):
            offset = offset.plus(self._thread.position_on(axis), stride) if axis else offset
        is_an_operand = memory.space is Space.OPERAND
        is_the_writer = () if is_an_operand else self._thread.is_the_writer_of(value)
        return InMemory(memory, rows.shape_in_a_row(value), strides, offset, is_the_writer)
