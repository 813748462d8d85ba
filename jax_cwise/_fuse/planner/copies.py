"""Results that take no arithmetic, but that XLA would spend a launch on, one for each leaf.

Each gets a node that copies it, so that a kernel can write it, often along with other results.
"""

import dataclasses
from collections.abc import Mapping

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cwise._core.sharding import Aval
from jax_cwise._fuse.codegen import expressions
from jax_cwise._fuse.planner.graph import Graph, Jaxpr, Kind, Move, Node, Read, Value, reachable


def add_fills(graph: Graph, jaxpr: Jaxpr) -> Graph:
    """For the results that are arrays of one value, such as zeros."""
    made_by = {id(var): eqn for eqn in jaxpr.jaxpr.eqns for var in eqn.outvars}
    results = enumerate(zip(jaxpr.jaxpr.outvars, graph.outputs, strict=True))
    fills = {i: made_by[id(var)] for i, (var, x) in results if _is_array(var.aval) and x.is_scalar}
    return _with_copies(graph, jaxpr, fills)


def add_moves(graph: Graph, jaxpr: Jaxpr, replaced: Mapping[int, int]) -> Graph:
    """For the arrays that go into another's buffer, and cannot be computed there.

    One kind is a gradient that is kept for the next step. Another is a total over some axes that
    replaces what it is computed from, since other blocks may still be reading that.
    """
    reader_of = {x: node for node in graph.nodes if node.kind is Kind.MAP for x in node.streamed}
    near, moves = {}, {}
    for result, argument in replaced.items():
        new, old = graph.outputs[result], graph.inputs[argument]
        if new is old or new.is_scalar or (new.node and new.node.kind is Kind.MAP):
            continue
        if new in reader_of and old in reader_of:
            near[result], moves[result] = reader_of[new].eqn, Move(old, waits=False)
        elif new.node and new.node.kind is Kind.REDUCE and _is_read_in_the_pass_of(old, new.node):
            near[result], moves[result] = new.node.eqn, Move(old, waits=True)
    graph = _with_copies(graph, jaxpr, near)
    nodes = {node: move for i, move in moves.items() if (node := graph.outputs[i].node)}
    return dataclasses.replace(graph, moves=nodes)


def _is_read_in_the_pass_of(x: Value, last: Node) -> bool:
    def sources(node: Node) -> list[Node]:
        return [y.node for y in node.streamed if y.node and y.node.kind is Kind.MAP]

    return any(read.source is x for node in reachable([last], sources) for read in node.reads)


def _is_array(aval: Aval) -> bool:
    return expressions.has_a_c_type(aval) and aval.ndim > 0 and aval.size != 0


def _with_copies(graph: Graph, jaxpr: Jaxpr, copied: Mapping[int, JaxprEqn]) -> Graph:
    """`copied` has the positions of results, each with an equation whose source line suits it."""
    nodes, outputs = list(graph.nodes), list(graph.outputs)
    for result, near in copied.items():
        aval = jaxpr.out_avals[result]
        eqn = near.replace(
            primitive=lax.copy_p, params={}, invars=[Var(aval)], outvars=[Var(aval)], effects=set()
        )
        position = nodes[-1].position + 1 if nodes else 0
        nodes.append(Node(Kind.MAP, eqn, [outputs[result]], position, eqn.source_info))
        nodes[-1].reads = [Read(outputs[result])]
        outputs[result] = Value(aval, nodes[-1])
        nodes[-1].outputs = [outputs[result]]
    return dataclasses.replace(graph, nodes=nodes, outputs=outputs)
