"""Loads and stores: a scalar or a vector where the lanes' offsets allow, or else lane by lane.

Every index is in range even in an inactive lane, so only stores need a mask. A local array that
varies lies as `[index][lane]`.
"""

from collections.abc import Callable, Sequence

import numpy as np

from jax_cwise._compiler.kernel.language import BOOL, POSITION, Load, Memory, Offset, Scalar, Store
from jax_cwise._compiler.llvm.instructions import (
    FunctionWriter,
    Register,
    constant,
    suffix_of,
    type_of,
)
from jax_cwise._compiler.llvm.lanes import Lanes

_MOST_VECTORS_IN_A_WINDOW = 4  # Loading these and permuting them is quicker than a gather.
_BYTES_OF_A_CACHE_LINE = 64


def is_one_window(spread: np.ndarray | None) -> bool:
    """Returns whether a load with this spread of offsets needs no gather."""
    return spread is not None and np.ptp(spread) < _MOST_VECTORS_IN_A_WINDOW * len(spread)


def dtype_in_memory(dtype: np.dtype) -> np.dtype:
    return np.dtype("u1") if dtype == BOOL else dtype


class Accesses:
    def __init__(
        self, function: FunctionWriter, lanes: Lanes, value_of: Callable[[Scalar], Register]
    ):
        self._function, self._lanes, self._value_of = function, lanes, value_of
        self.pointers: dict[Memory, str] = {}

    def load(self, load: Load) -> Register:
        (_, memory, offset), function, width = load, self._function, self._lanes.width
        dtype, spread = dtype_in_memory(memory.dtype), self._spread_of(memory, offset)
        if spread is not None and is_one_window(spread):
            address, count = self._address(memory, offset, spread.min()), int(np.ptp(spread)) + 1
            text = f"load {type_of(dtype, count)}, {address}, align {dtype.itemsize}"
            found = function.define(text, dtype, count)
            found = function.permute(found, spread - spread.min()) if count > 1 else found
        else:
            zeros, addresses = constant(0, dtype, width), self._addresses(memory, offset)
            arguments = f"{addresses}, i32 {dtype.itemsize}, {constant(1, BOOL, width)}, {zeros}"
            types = f"<{width} x ptr>, i32, <{width} x i1>, {zeros.type}"
            name = f"@llvm.masked.gather.{suffix_of(zeros)}.v{width}p0"
            function.declarations[f"declare {zeros.type} {name}({types})"] = None
            found = function.define(f"call {zeros.type} {name}({arguments})", dtype, width)
        return function.convert(found, memory.dtype)

    def store(self, store: Store, active: Register | None) -> None:
        """`active` is the mask of the lanes that run, or None for all. Some lane always does."""
        (value, memory, offset, predicates), function, lanes = store, self._function, self._lanes
        x = function.convert(self._value_of(value), dtype_in_memory(memory.dtype))
        spread, known = self._spread_of(memory, offset), [x for x in predicates if x in lanes.known]
        writers = np.flatnonzero(
            np.all([np.ones(lanes.width), *(lanes.known[x] for x in known)], 0)
        )
        guards = [self._value_of(x) for x in predicates if x not in known]
        is_one_element = spread is not None and not spread.any() and x.lanes == 1
        if active and not (is_one_element and not known and all(x.lanes == 1 for x in guards)):
            guards.append(active)
        mask = self._all_of(guards)

        if not len(writers):
            return
        if spread is not None and is_one_element:
            chosen = mask and function.any(function.permute(mask, writers))
            self._store_a_run(x, self._address(memory, offset), chosen)
        elif spread is not None and (np.diff(spread[writers]) == 1).all():
            x, address = (
                function.permute(x, writers),
                self._address(memory, offset, spread[writers[0]]),
            )
            mask = function.permute(mask, writers) if mask and mask.lanes > 1 else mask
            if mask and lanes.varies(memory):  # A blend lets LLVM keep the array in registers.
                old = function.define(f"load {x.type}, {address}, align 1", *x[1:])
                x, mask = function.select(mask, x, old), None
            self._store_a_run(x, address, mask)
        else:
            chosen = constant(np.isin(range(lanes.width), writers), BOOL)
            mask, x = self._all_of([chosen, *guards]), function.splat(x, lanes.width)
            addresses = self._addresses(memory, offset)
            self._masked(f"scatter.{suffix_of(x)}.v{x.lanes}p0", x, addresses, mask)

    def prefetch(self, access: Load | Store, distance: int) -> None:
        """Fills the cache with what the access will touch at this many elements further on."""
        (_, memory, offset), function = access[:3], self._function
        if (spread := self._lanes.spread_of(offset)) is None or not is_one_window(spread):
            return
        function.declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
        line = _BYTES_OF_A_CACHE_LINE // memory.dtype.itemsize
        for start in range(spread.min(), spread.max() + 1, line):
            address = self._address(memory, offset, start + distance)
            function.lines.append(f"call void @llvm.prefetch.p0({address}, i32 0, i32 3, i32 1)")

    def _store_a_run(self, x: Register, address: str, mask: Register | None) -> None:
        text = f"store {x}, {address}, align {x.dtype.itemsize}"
        if mask is None:
            self._function.lines.append(text)
        elif mask.lanes == 1:
            with self._function.only_if(mask):
                self._function.lines.append(text)
        else:
            self._masked(f"store.{suffix_of(x)}.p0", x, address, mask)

    def _masked(self, name: str, x: Register, address: str, mask: Register | None) -> None:
        types = f"{x.type}, {address.rpartition(' ')[0]}, i32, {type_of(BOOL, x.lanes)}"
        self._function.declarations[f"declare void @llvm.masked.{name}({types})"] = None
        arguments = f"{x}, {address}, i32 {x.dtype.itemsize}, {mask}"
        self._function.lines.append(f"call void @llvm.masked.{name}({arguments})")

    def _all_of(self, masks: Sequence[Register]) -> Register | None:
        found = None
        for mask in masks:
            found = self._function.binary("and", found, mask) if found else mask
        return found

    def _spread_of(self, memory: Memory, offset: Offset) -> np.ndarray | None:
        spread, width = self._lanes.spread_of(offset), self._lanes.width
        if spread is None or not self._lanes.varies(memory):
            return spread
        return spread * width + np.arange(width)

    def _position(self, memory: Memory, offset: Offset, of_the_first_lane: bool) -> Register:
        function = self._function
        total = constant(offset.constant, POSITION)
        for index, stride in offset.terms:
            x = self._value_of(index)
            x = function.convert(function.lane(x, 0) if of_the_first_lane else x, POSITION)
            total = function.binary("add nsw", total, function.binary("mul nsw", x, stride))
        return function.binary("mul nsw", total, self._lanes.copies_of(memory))

    def _address(self, memory: Memory, offset: Offset, shift: int = 0) -> str:
        """Returns the first lane's address, moved on by some elements."""
        position = self._function.binary("add", self._position(memory, offset, True), shift)
        return f"ptr {self._element(memory, position)}"

    def _addresses(self, memory: Memory, offset: Offset) -> str:
        width = self._lanes.width
        lanes = constant(np.arange(width) * self._lanes.varies(memory), POSITION)
        positions = self._function.binary("add", self._position(memory, offset, False), lanes)
        return f"<{width} x ptr> {self._element(memory, positions)}"

    def _element(self, memory: Memory, position: Register) -> str:
        element = type_of(dtype_in_memory(memory.dtype))
        text = f"getelementptr {element}, ptr {self.pointers[memory]}, {position}"
        return self._function.define(text, POSITION).text
