"""The custom call that runs generated code. kernels/host/fused_handler.cc lists its attributes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jax_cwise._compiler.cuda.compiler import Code
from jax_cwise._compiler.cuda.records import Address, Buffer, Encoded
from jax_cwise._core import columns, custom_call


class Launch(NamedTuple):
    blocks: int
    argument: Encoded


class BufferGroup(NamedTuple):
    operands: list[Buffer]
    results: list[Buffer]


class Kernel(NamedTuple):
    """All that there is to know of a custom call before its source is compiled."""

    source: str
    threads: int
    argument_words: int
    launches: Sequence[Launch]
    shared: BufferGroup  # These overlap nothing.
    groups: Sequence[BufferGroup]  # Within each, a result may take the place of an operand.
    aliases: Mapping[Buffer, Buffer]  # For operands, the results that do.
    scratch: Buffer | None = None  # One of the shared results.


def call(kernel: Kernel, code: Code, arrays: Sequence[Array]) -> list[Array]:
    """Calls the kernel. Operands and results are the shared ones and then each group's.

    The scratch buffer is not returned.
    """
    operands, results = map(columns.join, zip(kernel.shared, *kernel.groups, strict=True))
    positions = {x: i for buffers in (operands, results) for i, x in enumerate(buffers)}
    aliases = {positions[operand]: positions[result] for operand, result in kernel.aliases.items()}
    shapes = [x.shape for x in results]
    for operand, result in aliases.items():  # XLA wants the very same shape.
        shapes[result] = arrays[operand].shape

    # These come from the kernel alone, so that the handler catches an operand of the wrong size.
    counts = {x: math.prod(x.shape or ()) for x in [*operands, *results]}
    counts |= {x: array.size for x, array in zip(operands, arrays, strict=True) if x.shape is None}
    found = custom_call.call(
        "fuse",
        arrays,
        [jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(shapes, results, strict=True)],
        aliases,
        **code[kernel.source].result(),
        **_attributes(kernel, counts),
    )
    return [array for array, x in zip(found, results, strict=True) if x is not kernel.scratch]


def _attributes(kernel: Kernel, counts: dict[Buffer, Any]) -> dict[str, Any]:
    numbers = {buffer: number for number, buffer in enumerate(counts, 1)}
    arguments = [launch.argument for launch in kernel.launches]
    patches = [
        0 if x is None else numbers[x.buffer] if isinstance(x, Address) else -numbers[x.buffer]
        for argument in arguments
        for x in argument.patches
    ]
    groups = [group for group in kernel.groups if group.operands or group.results]
    for group in map(columns.join, groups):  # A symbolic size is that of the group's first buffer.
        counts |= {x: -numbers[group[0]] for x in group if not isinstance(counts[x], int)}
    sizes = [(launch.blocks, len(launch.argument.words)) for launch in kernel.launches]
    return dict(
        words=np.array([word for x in arguments for word in x.words], np.uint64).tobytes(),
        patches=np.array(patches, np.int32).tobytes(),
        launches=np.array(sizes, np.uint32).tobytes(),
        threads=np.int64(kernel.threads),
        argument_words=np.int64(kernel.argument_words),
        counts=np.array(list(counts.values()), np.int64).tobytes(),
        element_bytes=bytes(buffer.dtype.itemsize for buffer in counts),
        leaves=np.array([list(map(len, group)) for group in groups], np.uint32).tobytes(),
    )
