"""Elementwise work on a scan's `ys` that joins its kernel, so that they need not be written out."""

import dataclasses
from typing import NamedTuple

from jax_cwise._compiler.ir import primitives
from jax_cwise._compiler.ir.graph import Node, Value
from jax_cwise._compiler.loops import rules
from jax_cwise._compiler.loops.nest import Loop, Stream
from jax_cwise._compiler.loops.surroundings import Port, Surroundings
from jax_cwise._compiler.loops.thread import dtype_of
from jax_cwise._core import compat, cost


class Taken(NamedTuple):
    """The loop, and the ports of the streams that it has gained."""

    loop: Loop
    operands: dict[Value, Port]
    results: dict[Value, Port]


def take_in(stream: Stream, port: Port, loop: Loop, outside: Surroundings) -> Taken | None:
    """Follows the stream's one reader, and that one's, up to an array that has to be written."""
    size = stream.item.aval.size
    if not isinstance(size, int) or size < cost.LEAST_ELEMENTS_TO_TAKE_IN:
        return None
    if not outside.readers[port.array]:  # It is a stream between the halves of a scan.
        return None

    def like_the_stream(array: Value) -> Stream:
        return Stream(*(Value(x.aval.update(dtype=array.aval.dtype)) for x in stream))

    others = [x for x in loop.writes if x is not stream]
    found, operands, instructions = None, dict[Value, Port](), 0
    array, item = port.array, stream.item
    while (reader := _light_reader_of(array, loop, outside)) is not None:
        instructions += reader.rule.code_size
        if instructions > cost.MOST_INSTRUCTIONS_TO_TAKE_IN:
            break
        read = {x: like_the_stream(x) for x in reader.inputs if x is not array and x.shape}
        for x, own in read.items():
            operands[own.whole] = Port(
                x, [None if i is None or x.shape[i] == 1 else i for i in port.view]
            )
        items = {array: item} | {x: own.item for x, own in read.items()}
        (array,) = reader.outputs
        written = like_the_stream(array)
        item = written.item
        step = dataclasses.replace(
            reader, inputs=[items.get(x, x) for x in reader.inputs], outputs=[item]
        )
        loop = dataclasses.replace(
            loop,
            body=[*loop.body, step],
            reads=[*loop.reads, *read.values()],
            writes=[*others, written],
        )
        if outside.is_written_anyway(array):
            found = Taken(loop, dict(operands), {written.whole: Port(array, port.view)})
    return found


def _light_reader_of(array: Value, loop: Loop, outside: Surroundings) -> Node | None:
    reader, *more = dict.fromkeys(outside.readers[array])
    if more or reader is None or not reader.rule.is_elementwise or compat.is_annotated(reader.eqn):
        return None
    if rules.objection_to(reader) or reader.outputs[0].shape != array.shape:
        return None
    *given, made = map(dtype_of, reader.inputs + reader.outputs)
    if primitives.expression(reader.rule, reader.eqn.params, given, made) is None:
        return None

    def is_at_hand(x: Value) -> bool:
        source = outside.source_of(Port.plain(x)).array
        is_free = not source.shape or outside.is_written_anyway(source)
        return is_free and outside.is_ready_for(loop.node, source)

    return reader if all(is_at_hand(x) for x in reader.inputs if x is not array) else None
