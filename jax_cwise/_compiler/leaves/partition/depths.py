"""The order in which a graph runs: in levels, each with regions that are independent.

An edge of the graph is a *cut* if it cannot lie inside a region, and a node's *depth* is the most
cuts on any path from it to a result. Here is `x / norm(x)`, with `|` for a cut:

    x ── square ── sum ──|── sqrt ──|── divide ── result
    └───────────────────────────────────┘
         depth 2            depth 1     depth 0

The deepest work runs first. So everything runs as late as it can, and leaves that are treated alike
end at one depth, however they were produced.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from jax_cwise._compiler.ir.graph import Value
from jax_cwise._compiler.leaves.partition import regions
from jax_cwise._compiler.leaves.stages import Region
from jax_cwise._compiler.leaves.work import Kind, Work, WorkGraph
from jax_cwise._core import columns

Depths = Mapping[Work, int]


class Level(NamedTuple):
    regions: list[Region]
    others: list[Work]


def from_the_end(graph: WorkGraph, depths: Depths, cheap: Set[Value]) -> Iterator[Level]:
    needed = set(graph.outputs)
    for _, indices in sorted(columns.groups(map(depths.__getitem__, graph.nodes)).items()):
        nodes = [graph.nodes[i] for i in indices]
        components = regions.connected([node for node in nodes if node.in_a_region])
        found = [region for x in components for region in regions.build(graph, x, needed, cheap)]
        others = [node for node in nodes if not node.in_a_region]
        needed.update(v for region in found for v in region.inputs)
        needed.update(v for node in others for v in node.inputs)
        yield Level(found, others)


def depths_of(graph: WorkGraph, cheap: Set[Value], casts: list[Work]) -> Depths:
    """Returns each node's depth, with the updates of a network's layers at the same depth.

    If the graph goes on to use the updated network, each layer's update would wait until that layer
    is needed. Doing them all with the first costs no memory, since their outputs are results.
    The `casts` of its weights go together too.
    """
    # A move that waits runs after all the other work, which ends at depth 0.
    least = {graph.makers[x]: -1 if move.waits else 0 for x, move in graph.moves.items()}
    depths = _deepest_paths(graph, least)
    for together in [*_scattered_twins(graph, depths, cheap), casts]:
        if len(distinct := {depths[node] for node in together}) > 1:
            least.update(dict.fromkeys(together, max(distinct)))
            depths = _deepest_paths(graph, least)
    if graph.moves:
        depths = _deepest_paths(graph, least | _depths_of_moves(graph, depths))
    return depths


def _depths_of_moves(graph: WorkGraph, depths: Depths) -> dict[Work, int]:
    """Puts each move with the last work on the argument that it replaces, or just after it.

    Any later, and a kernel that overwrites its source would need a copy of that too.
    """
    last_read: dict[Value, int] = {}
    for node in graph.nodes:
        for x in (*node.inputs, *(read.source for read in node.reads)):
            last_read[x] = min(last_read.get(x, depths[node]), depths[node])
    return {graph.makers[x]: last_read[move.old] - move.waits for x, move in graph.moves.items()}


def _deepest_paths(graph: WorkGraph, least: Depths) -> Depths:
    depths = {node: least.get(node, 0) for node in graph.nodes}
    next_effect = None
    for node in reversed(graph.nodes):
        if node.eqn.effects:
            if next_effect is not None:
                depths[node] = max(depths[node], depths[next_effect] + 1)
            next_effect = node
        streamed = node.streamed if node.in_a_region else ()
        for value in node.inputs:
            if (source := graph.makers.get(value)) is not None:
                passes_in_registers = source.kind is Kind.MAP and value in streamed
                depth = depths[node] if passes_in_registers else depths[node] + 1
                depths[source] = max(depths[source], depth)
    return depths


def _scattered_twins(graph: WorkGraph, depths: Depths, cheap: Set[Value]) -> list[list[Work]]:
    """Returns the last nodes of twins that write only results and can run together.

    The set that would run last comes first.
    """
    returned = set(graph.outputs)
    if len({depths[node] for node in graph.makers_of(returned) if node.kind is Kind.MAP}) < 2:
        return []
    found = [
        region
        for level in from_the_end(graph, depths, cheap)
        for region in level.regions
        if region.outputs and returned.issuperset(region.outputs) and not region.totals
    ]
    sets = []
    for indices in columns.groups(region.program for region in found).values():
        twins = [found[i] for i in indices]
        while len({depths[region.nodes[-1]] for region in twins}) > 1:
            later = _derived_from(graph, [x for region in twins for x in region.outputs])
            waits = [not later.isdisjoint(region.inputs) for region in twins]
            first = (region for region, late in zip(twins, waits, strict=True) if not late)
            sets.append(graph.makers_of(x for region in first for x in region.outputs))
            twins = list(itertools.compress(twins, waits))
    return sorted(sets, key=lambda nodes: max(map(depths.__getitem__, nodes)))


def _derived_from(graph: WorkGraph, values: Sequence[Value]) -> set[Value]:
    """Returns the values, and all that must be computed after one of them."""
    derived, has_effects = set(values), False
    for node in graph.nodes:
        if not derived.isdisjoint(node.inputs) or (has_effects and node.eqn.effects):
            derived.update(node.outputs)
            has_effects |= bool(node.eqn.effects)
    return derived
