"""Turns a chain that combines the leaves' totals two at a time into one node.

Each link would otherwise stand at its own depth, and keep the leaves from being twins.
"""

import dataclasses

from jax_cwise._compiler.ir.graph import Value
from jax_cwise._compiler.ir.primitives import REDUCTION_OF
from jax_cwise._compiler.leaves.work import Kind, Work, WorkGraph


def merge_chains(graph: WorkGraph) -> WorkGraph:
    uses = graph.count_uses()
    from_totals: set[Value] = set()
    terms: dict[Work, list[Value]] = {}  # For the last link of each chain so far.
    absorbed: set[Work] = set()

    def terms_in(x: Value, node: Work) -> list[Value]:
        link = graph.makers.get(x)
        if link is None or link not in terms or link.name != node.name or uses[x] > 1:
            return [x]
        absorbed.add(link)
        return terms.pop(link)

    for node in graph.nodes:
        is_derived = node.kind is Kind.SCALAR and not from_totals.isdisjoint(node.inputs)
        if is_derived or node.kind is Kind.REDUCE:
            from_totals.update(node.outputs)
        if is_derived and node.name in REDUCTION_OF:
            # Growing the longer list keeps the whole pass linear.
            longer, shorter = sorted(
                (terms_in(x, node) for x in node.inputs), key=lambda x: -len(x)
            )
            longer += shorter
            terms[node] = longer

    def merged(node: Work) -> Work:
        is_a_chain = len(terms.get(node, ())) > 2  # Otherwise it may have twins itself.
        return dataclasses.replace(node, kind=Kind.FOLD, inputs=terms[node]) if is_a_chain else node

    return dataclasses.replace(graph, nodes=[merged(x) for x in graph.nodes if x not in absorbed])
