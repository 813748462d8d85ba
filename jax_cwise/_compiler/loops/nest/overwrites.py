"""Replaces a scatter that overwrites all of its array with its updates, wherever its index points.

A Diffrax solve that saves one time ends with one. Under `vmap`, XLA would fill an array and scatter
into it.
"""

import dataclasses

from jax import lax

from jax_cwise._compiler.ir.graph import Graph, Node, node_like
from jax_cwise._compiler.loops.nest.windows import Windows
from jax_cwise._core import compat


def without_whole_overwrites(graph: Graph[Node]) -> Graph[Node]:
    nodes = [
        node_like(x, lax.copy_p, x.inputs[2:], x.outputs) if _overwrites_all(x) else x
        for x in graph.nodes
    ]
    return dataclasses.replace(graph, nodes=nodes)


def _overwrites_all(node: Node) -> bool:
    if node.name != "scatter" or node.eqn.params["mode"] != lax.GatherScatterMode.CLIP:
        return False
    table, _, new = node.inputs
    is_in_order = Windows.of(node).stack_axes == list(range(len(table.shape)))
    return is_in_order and new.aval == node.outputs[0].aval and not compat.is_annotated(node.eqn)
