"""The arrays of a loop's call, and where a thread finds its share of each."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jax_cwise._compiler.cuda import launch, records
from jax_cwise._compiler.cuda.records import Address, Buffer, Field
from jax_cwise._compiler.cuda.scalars import ALL_C_TYPES, C_TYPES
from jax_cwise._compiler.ir.graph import Value, literal
from jax_cwise._compiler.ir.setting import Axes
from jax_cwise._compiler.loops import arrays, source
from jax_cwise._compiler.loops.arrays import Stored
from jax_cwise._compiler.loops.grid import Axis, Rows
from jax_cwise._compiler.loops.program import Memory, Offset, Program, Space
from jax_cwise._compiler.loops.surroundings import Port
from jax_cwise._compiler.loops.thread import BOOL, Thread
from jax_cwise._core import cost, dtypes

_LARGE_BLOCK = 128


def in_the_order_of_memory(rows: Rows, ports: Mapping[Value, Port]) -> Rows:
    """Neighbouring threads get the rows that are neighbours in the largest array."""
    strides: dict[Axis, tuple[int, int]] = {}
    for x, (array, view) in ports.items():
        own = arrays.strides_through(view, arrays.contiguous_strides(array.shape))
        for axis, stride in zip(rows.axes[x], own, strict=True):
            if axis and stride:
                strides[axis] = max(strides.get(axis, (0, 0)), (array.aval.size, -stride))
    order = sorted(rows.dimensions, key=lambda axes: max(strides.get(x, (0, 0)) for x in axes)[1])
    return dataclasses.replace(rows, dimensions=order)


class Slot(NamedTuple):
    """An operand or a result of the call."""

    array: Value
    split: Axes
    buffer: Buffer
    memory: Memory


class Call:
    def __init__(self, thread: Thread) -> None:
        self._thread, self._rows = thread, thread.rows
        self._shard_numbers = {x: Buffer(x.dtype, (1,)) for x in thread.shard_numbers.values()}
        self._failures: dict[Memory, Buffer] = {}
        self._read: dict[tuple[Value, Axes], Slot] = {}
        self._written: list[Slot] = []
        self._overwritten: list[tuple[Slot, Slot]] = []

    @property
    def operands(self) -> list[Slot]:
        return [*self._read.values(), *(operand for operand, _ in self._overwritten)]

    @property
    def results(self) -> list[Slot]:
        return [*self._written, *(result for _, result in self._overwritten)]

    def read(self, value: Value, port: Port, contents: np.ndarray | None) -> Stored:
        if (known := literal(port.array)) is not None:
            shape = self._rows.shape_in_a_row(value)
            return Stored(self._thread.code.literal(known, known.dtype), shape, (0,) * len(shape))
        slot = self._slot(value, port, Space.OPERAND)
        if contents is not None and contents.dtype in C_TYPES and not any(slot.split):
            table = dataclasses.replace(slot.memory, contents=contents.ravel())
            return self._share(value, port, slot._replace(memory=table))
        return self._share(value, port, self._read.setdefault((port.array, slot.split), slot))

    def write(self, value: Value, port: Port, space: Space = Space.RESULT) -> Stored:
        self._written.append(self._slot(value, port, space))
        return self._share(value, port, self._written[-1])

    def overwrite(self, first: Value, old: Value, last: Value, in_place: bool) -> list[Stored]:
        """A carry whose last value takes the buffer of its first, which is the array `old`."""
        result = self._slot(last, Port.plain(last), Space.IN_PLACE if in_place else Space.RESULT)
        operand = self._slot(first, Port.plain(old), Space.OPERAND)
        self._overwritten.append((operand, result))
        share = self._share(last, Port.plain(last), result)
        return [share if in_place else self._share(first, Port.plain(old), operand), share]

    def write_failures(self) -> Stored:
        """A flag for each thread."""
        memory = Memory(Space.RESULT, BOOL, self._rows.threads)
        self._failures[memory] = Buffer(BOOL, (memory.size,))
        return Stored(memory, (), (), Offset().plus(self._thread.number, 1))

    def _slot(self, value: Value, port: Port, space: Space) -> Slot:
        """The parts of a sum lie along further axes."""
        rows, sums = self._rows, sorted(self._rows.sums_of(value))
        seen_as = dict(zip(port.view, rows.axes[value], strict=True))
        axes = [*(seen_as.get(i) for i in range(len(port.array.shape))), *sums]
        sizes = [*port.array.shape, *(axis.size for axis in sums)]
        shape = [
            rows.size_in_a_shard(x) if x else size for x, size in zip(axes, sizes, strict=True)
        ]
        is_key, dtype = dtypes.is_key(value.aval.dtype), self._thread.dtype_of(value)
        return Slot(
            port.array,
            tuple(rows.mesh_axes.get(axis, ()) if axis else () for axis in axes),
            Buffer(np.dtype(np.uint32), (*shape, 2)) if is_key else Buffer(dtype, tuple(shape)),
            Memory(space, dtype, math.prod(shape)),
        )

    def _share(self, value: Value, port: Port, slot: Slot) -> Stored:
        rows, rank = self._rows, len(port.array.shape)
        of_the_buffer = arrays.contiguous_strides(slot.buffer.shape[: len(slot.split)])
        strides = arrays.strides_through(port.view, of_the_buffer)
        axes = [*rows.axes[value], *sorted(rows.sums_of(value))]
        offset = Offset()
        for axis, stride in zip(axes, (*strides, *of_the_buffer[rank:]), strict=True):
            offset = offset.plus(self._thread.position_on(axis), stride) if axis else offset
        ownership = () if slot.memory.space is Space.OPERAND else self._thread.ownership_of(value)
        return Stored(slot.memory, rows.shape_in_a_row(value), strides, offset, ownership)

    def kernel(self, code: Program) -> launch.Kernel:
        buffers = self._shard_numbers | self._failures
        buffers |= {x.memory: x.buffer for x in self.operands + self.results}
        fields = {memory: _pointer(i, memory, buffers[memory]) for i, memory in enumerate(buffers)}
        argument = records.encode(list(fields.values()))
        block_size = _block_size(code, self._rows.threads)
        shared = [*self._shard_numbers.values(), *_buffers(list(self._read.values()))]
        return launch.Kernel(
            source.write(code, fields, block_size),
            block_size,
            len(argument.words),
            [launch.Launch(math.ceil(self._rows.threads / block_size), argument)],
            launch.Buffers(shared, [*self._failures.values(), *_buffers(self._written)]),
            [launch.Buffers([old.buffer], [new.buffer]) for old, new in self._overwritten],
            {old.buffer: new.buffer for old, new in self._overwritten},
        )


def _block_size(code: Program, threads: int) -> int:
    """Blocks of one warp spread few rows over the whole GPU."""
    has_room = code.shared_bytes * _LARGE_BLOCK / code.team <= cost.MOST_SHARED_BYTES / 2
    is_large = threads > 2 * cost.LANES and has_room and code.team <= cost.WARP
    return _LARGE_BLOCK if is_large else max(cost.WARP, code.team)


def _buffers(slots: Sequence[Slot]) -> list[Buffer]:
    return [slot.buffer for slot in slots]


def _pointer(number: int, memory: Memory, buffer: Buffer) -> Field:
    const, name = (
        ("const ", f"in{number}") if memory.space is Space.OPERAND else ("", f"out{number}")
    )
    return Field(f"{const}{ALL_C_TYPES[memory.dtype]}*", name, Address(buffer))
