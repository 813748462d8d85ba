"""Results that take no arithmetic, but that XLA would spend a launch on, one for each leaf.

Each gets a node that copies it, so that a kernel can write it, often along with other results.
"""

import dataclasses
from collections.abc import Mapping

from jax import lax

from jax_cwise._compiler.cuda.scalars import has_a_c_type
from jax_cwise._compiler.ir.graph import Graph, Node, Value, node_like, reachable
from jax_cwise._compiler.leaves.work import Kind, Move, Read, Work, WorkGraph


def add_fills(graph: WorkGraph, imported: Graph[Node]) -> WorkGraph:
    """Adds a copy for each result that holds one value throughout, such as zeros."""
    fills = {
        position: imported.makers[traced]
        for position, (traced, x) in enumerate(zip(imported.outputs, graph.outputs, strict=True))
        if x.is_scalar and not traced.is_scalar and has_a_c_type(x.aval) and traced.aval.size != 0
    }
    return _with_copies(graph, imported, fills)


def add_moves(graph: WorkGraph, imported: Graph[Node]) -> WorkGraph:
    """Adds a copy for each result that replaces an argument but cannot be computed in place.

    One kind is a gradient that is kept for the next step. Another is a total over some axes that
    replaces what it is computed from, since other blocks may still be reading that.
    """
    reader_of = {x: node for node in graph.nodes if node.kind is Kind.MAP for x in node.streamed}
    near, moves = {}, {}
    for result, argument in graph.setting.replaced.items():
        new, old = graph.outputs[result], graph.inputs[argument]
        if new is old or new.is_scalar or graph.kind_of(new) is Kind.MAP:
            continue
        if new in reader_of and old in reader_of:
            near[result], moves[result] = reader_of[new], Move(old, waits=False)
        elif graph.kind_of(new) is Kind.REDUCE and old in _read_in_the_pass_of(new, graph):
            near[result], moves[result] = graph.makers[new], Move(old, waits=True)
    graph = _with_copies(graph, imported, near)
    return dataclasses.replace(graph, moves={graph.outputs[i]: move for i, move in moves.items()})


def _read_in_the_pass_of(total: Value, graph: WorkGraph) -> set[Value]:
    def sources(node: Work) -> list[Work]:
        return [source for source in graph.makers_of(node.streamed) if source.kind is Kind.MAP]

    return {x.source for node in reachable([graph.makers[total]], sources) for x in node.reads}


def _with_copies(graph: WorkGraph, imported: Graph[Node], copied: Mapping[int, Node]) -> WorkGraph:
    """`copied` maps the position of each result to copy to a node that lends its source line."""
    nodes, outputs = list(graph.nodes), list(graph.outputs)
    for result, near in copied.items():
        source, aval = outputs[result], imported.outputs[result].aval
        outputs[result] = Value(aval)
        eqn = node_like(near, lax.copy_p, [outputs[result]], [outputs[result]]).eqn
        copy = eqn, [source], [outputs[result]], near.origin
        position = nodes[-1].position + 1 if nodes else 0
        nodes.append(Work(*copy, kind=Kind.MAP, position=position, reads=[Read(source)]))
    return dataclasses.replace(graph, nodes=nodes, outputs=outputs) if copied else graph
