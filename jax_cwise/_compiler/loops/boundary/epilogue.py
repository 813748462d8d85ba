"""Fuses elementwise work on a scan's `ys` into its kernel, so that they need not be written out."""

import dataclasses
from typing import NamedTuple

from jax_cwise._compiler.ir import primitives
from jax_cwise._compiler.ir.graph import Node, Value
from jax_cwise._compiler.loops.boundary.surroundings import Port, Surroundings
from jax_cwise._compiler.loops.nest import labels
from jax_cwise._compiler.loops.nest.structure import Loop, Stream
from jax_cwise._core import compat

# This pays only if a step has many elements, and the work is light.
_LEAST_ELEMENTS, _MOST_INSTRUCTIONS = 4096, 24


class Extended(NamedTuple):
    """The loop with an epilogue, and the ports of the streams that it has gained."""

    loop: Loop
    operands: dict[Value, Port]
    results: dict[Value, Port]


def fuse_readers(stream: Stream, port: Port, loop: Loop, outside: Surroundings) -> Extended | None:
    """Follows a chain of sole readers from the stream, up to an array that is written anyway."""
    size = stream.item.aval.size
    if not isinstance(size, int) or size < _LEAST_ELEMENTS:
        return None

    def stream_for(array: Value) -> Stream:
        return Stream(*(Value(x.aval.update(dtype=array.aval.dtype)) for x in stream))

    others = [x for x in loop.writes if x is not stream]
    found, operands, instructions = None, dict[Value, Port](), 0
    array, item = port.array, stream.item
    while (reader := _sole_elementwise_reader(array, outside)) is not None:
        instructions += reader.info.code_size
        if instructions > _MOST_INSTRUCTIONS:
            break
        reads = {x: stream_for(x) for x in reader.inputs if x is not array and x.shape}
        for x, read in reads.items():
            view = [None if i is None or x.shape[i] == 1 else i for i in port.view]
            operands[read.whole] = Port(x, view)
        items = {array: item} | {x: read.item for x, read in reads.items()}
        (array,) = reader.outputs
        whole, item = written = stream_for(array)
        node = reader.renamed(items | {array: item})
        body, streams = [*loop.body, node], [*loop.reads, *reads.values()]
        loop = dataclasses.replace(loop, body=body, reads=streams, writes=[*others, written])
        if outside.is_materialised(array):
            found = Extended(loop, dict(operands), {whole: Port(array, port.view)})
    return found


def _sole_elementwise_reader(array: Value, outside: Surroundings) -> Node | None:
    reader, *more = dict.fromkeys(outside.readers[array] or [None])
    if more or reader is None or compat.is_annotated(reader.eqn) or labels.objection_to(reader):
        return None
    *operands, result = map(labels.dtype_of, reader.inputs + reader.outputs)
    if not primitives.is_supported(reader.name, operands, result):
        return None

    def is_at_hand(x: Value) -> bool:
        source = outside.source_of(Port.plain(x)).array
        return (not source.shape or outside.is_materialised(source)) and outside.is_ready(source)

    others = (x for x in reader.inputs if x is not array)
    keeps_the_shape = reader.outputs[0].shape == array.shape
    return reader if keeps_the_shape and all(map(is_at_hand, others)) else None
