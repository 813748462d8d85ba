"""The second pass: classifies each equation by what a kernel can do with it, after rewrites."""

import dataclasses

from jax_cwise._compiler.ir.graph import Graph, Node
from jax_cwise._compiler.ir.setting import Setting
from jax_cwise._compiler.leaves import cost
from jax_cwise._compiler.leaves.simplify import build, copies, draws, folds, packs
from jax_cwise._compiler.leaves.work import Kind, Work, WorkGraph
from jax_cwise._compiler.reasons import Reason


def simplify(imported: Graph[Node], setting: Setting) -> WorkGraph:
    drawn = draws.with_shared_parents(imported) if setting.is_unsharded else imported
    graph = build.work_graph(drawn, setting)
    is_a_step = bool(setting.replaced) and not setting.in_a_loop  # It donates, so it runs often.
    if setting.is_unsharded and (setting.is_a_branch or is_a_step):
        graph = copies.add_fills(graph, imported)
    graph = copies.add_moves(graph, imported)
    graph = packs.expose_leaves(graph)
    if setting.implementation is None:
        graph = _leave_accumulations_to_xla(graph)
    return folds.merge_chains(graph)


def _leave_accumulations_to_xla(graph: WorkGraph) -> WorkGraph:
    makers, nodes = dict(graph.makers), list[Work]()
    for node in graph.nodes:
        if cost.is_summed_by_xla(node, makers):
            node = dataclasses.replace(node, kind=Kind.OTHER, reason=Reason.ACCUMULATES)
            makers[node.outputs[0]] = node
        nodes.append(node)
    return dataclasses.replace(graph, nodes=nodes)
