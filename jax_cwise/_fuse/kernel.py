"""The custom call that runs a program on many leaves. kernels/host/fused_handler.cc takes it."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jax_cwise._core import columns, native
from jax_cwise._core.columns import Column
from jax_cwise._fuse import nvrtc, source
from jax_cwise._fuse.program import Program


class Call(NamedTuple):
    program: Program
    leaves: int
    constants: Mapping[int, np.ndarray]  # Scalars that are the same literal for every leaf.
    aliases: Mapping[int, int]  # From the joined input columns to the joined output columns.


def launch(
    call: Call, capability: int | None, arrays: Sequence[Column], scalars: Sequence[Array]
) -> list[Array]:
    """Returns the output columns, joined, and then each total as an array over the leaves.

    `scalars` are those that are not constants. Each has one value, or one for each leaf.
    `capability` is the GPU's, if there is one.
    """
    program, count = call.program, call.leaves
    shapes = [x.shape for x in arrays[0]] if arrays else [()] * count
    outputs = [program.dtype_of(name) for name in program.outputs]
    totals = [program.dtype_of(total.operand) for total in program.totals]

    threads, room = native.kernels().fused_limits
    leaf_bytes = 16 + 8 * (len(arrays) + len(outputs)) + 4  # A FusedLeaf, and its start.
    capacity = min(count, (room - 16) // leaf_bytes)
    tiling = source.tile(program, threads)
    image = nvrtc.compile_source(
        source.write(program, call.constants, tiling, capacity), capability
    )

    results = [jax.ShapeDtypeStruct(shape, dtype) for dtype in outputs for shape in shapes]
    results += [jax.ShapeDtypeStruct((count,), dtype) for dtype in totals]
    chunks = sum(x.size // tiling.chunk_size + 1 for x in arrays[0]) if totals else 0
    scratch = jax.ShapeDtypeStruct((8 * chunks * len(totals),), np.uint8)
    function = jax.ffi.ffi_call(
        native.target_name("fuse"), [*results, scratch], input_output_aliases=dict(call.aliases)
    )
    *found, _ = function(
        *columns.join(arrays),
        *scalars,
        image=image.code,
        digest=hashlib.sha256(image.code).hexdigest(),
        inputs=_sizes(program.arrays),
        scalars=_sizes(x.dtype for x in scalars),
        outputs=_sizes(outputs),
        totals=_sizes(totals),
        leaves=np.int64(count),
        capacity=np.int64(capacity),
        chunk_size=np.int64(tiling.chunk_size),
        awaits=image.capability >= 90,
    )
    return found


def _sizes(types: Iterable[np.dtype]) -> str:
    return "".join(str(dtype.itemsize) for dtype in types)
