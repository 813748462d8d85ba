"""Finds the regions among the nodes of one depth."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence, Set

import jax

from jax_cwise._compiler.ir.graph import Value, reachable
from jax_cwise._compiler.ir.setting import Reuse
from jax_cwise._compiler.leaves.codegen.program import MAX_SCALARS, Slab, Total
from jax_cwise._compiler.leaves.partition.programs import ProgramWriter
from jax_cwise._compiler.leaves.stages import Region
from jax_cwise._compiler.leaves.work import Kind, Read, Work, WorkGraph
from jax_cwise._core import columns

# An array with more readers at one depth is shared among leaves, and must not tie them together.
_MOST_READERS = 8
# The longest chain of steps that is computed again to keep it out of memory.
_MOST_REPEATED = 16
# Reading more arrays again would cost much more than writing one out and reading it back.
_MOST_ORIGINS = 4


def connected(nodes: Sequence[Work]) -> list[list[Work]]:
    """Splits the nodes of one depth into components that pass or share arrays."""
    unvisited = set(nodes)
    touching: dict[Value, list[Work]] = collections.defaultdict(list)
    for node in nodes:
        for value in dict.fromkeys(_elements_touched(node)):
            touching[value].append(node)
    made = {node.outputs[0] for node in nodes}
    ties = {x: users for x, users in touching.items() if x in made or len(users) <= _MOST_READERS}

    def neighbours(node: Work) -> list[Work]:
        return [other for value in _elements_touched(node) for other in ties.pop(value, ())]

    components = []
    for start in nodes:
        if start in unvisited:
            components.append(reachable([start], neighbours))
            unvisited.difference_update(components[-1])
    return components


def _elements_touched(node: Work) -> list[Value]:
    return node.streamed + (node.outputs if node.kind is Kind.MAP else [])


def cheap_values(graph: WorkGraph, lasting: Set[Value] = frozenset()) -> set[Value]:
    """Returns the values that a later region rematerialises, which saves writing them out.

    They take few steps, from one array that is no larger, as a gradient's cast to float32 does; or
    from a few of the `lasting` arrays, as Adam's update does from its new moments.
    """
    broadcast = (x.source for node in graph.nodes for x in node.reads if x.pattern is not None)
    in_memory = {*graph.outputs, *broadcast}
    origins: dict[Value, tuple[set[Value], int]] = {}  # With a bound on the steps from there.
    for node in graph.nodes:
        may_go_stale = any(read.slab for read in node.reads)  # A history is updated in place.
        may_repeat = node.kind is Kind.MAP and not may_go_stale
        if may_repeat and (value := node.outputs[0]) not in in_memory:
            found = [origins.get(v, ({v}, 0)) for v in node.streamed]
            arrays = set().union(*(sources for sources, _ in found))
            steps = 1 + sum(n for _, n in found)
            is_narrow = sum(x.aval.dtype.itemsize for x in arrays) <= value.aval.dtype.itemsize
            is_kept = len(arrays) <= _MOST_ORIGINS and arrays <= lasting
            if ((len(arrays) <= 1 and is_narrow) or is_kept) and steps <= _MOST_REPEATED:
                origins[value] = arrays, steps
    return set(origins)


def lasting_arrays(graph: WorkGraph) -> set[Value]:
    """Returns the results, and the arguments that nothing overwrites before the graph's end."""
    reusable = {x for x, argument in graph.arguments.items() if argument.reuse is not Reuse.NO}
    # A result that is read again is written early, perhaps over an argument that it comes from.
    read = {x for node in graph.nodes for x in node.inputs}
    early = read.intersection(graph.outputs)
    for node in reversed(graph.nodes):
        if node.kind is Kind.MAP and node.outputs[0] in early:
            early.update(node.inputs)
    return {*graph.outputs, *graph.inputs} - (early & reusable)


def build(
    graph: WorkGraph, component: Iterable[Work], needed: Set[Value], cheap: Set[Value]
) -> list[Region]:
    """Returns the regions that compute the component's `needed` values.

    A traversal reduces along one set of axes, so each further set takes a region of its own.
    """
    members = set(component)
    wanted = sorted((node for node in members if node.outputs[0] in needed), key=_position)
    groups = columns.groups(node.kept for node in wanted)
    if None in groups and all(wanted[i].kind is not Kind.REDUCE for i in groups[None]):
        stores = groups.pop(None)
        groups.setdefault(next(iter(groups), None), []).extend(stores)

    def sources(node: Work) -> list[Work]:
        return [x for x in graph.makers_of(node.streamed) if x in members or x.outputs[0] in cheap]

    def region(results: list[Work]) -> Region:
        nodes = sorted(reachable(results, sources), key=_position)
        return with_few_scalars(functools.partial(_describe, nodes, results))

    return [region([wanted[i] for i in sorted(indices)]) for indices in groups.values()]


def with_few_scalars(describe: Callable[[bool], Region]) -> Region:
    """Describes a region, and merges its equal literals only if it has too many scalars."""
    region = describe(False)
    return region if len(region.scalars) <= MAX_SCALARS else describe(True)


def _position(node: Work) -> int:
    return node.position


def _describe(nodes: list[Work], results: list[Work], merges_literals: bool) -> Region:
    writer = ProgramWriter(lambda x: x.is_scalar, merges_literals)
    name, reads = writer.name, writer.arrays
    for node in nodes:
        operands = list(map(name, node.reads))
        if node.kind is Kind.MAP:
            writer.define(node.outputs[0], writer.step(node, operands))

    stores = [node for node in results if node.kind is not Kind.REDUCE]
    stored = [node.reads[0] if node.destination else Read(node.outputs[0]) for node in stores]
    puts = {k: node.destination for k, node in enumerate(stores) if node.destination}
    reductions = [node for node in results if node.kind is Kind.REDUCE]
    slabs_read = [Slab(k, name(Read(read.slab))) for k, read in enumerate(reads) if read.slab]
    slabs_written = [Slab(k, name(Read(put.slab)), put.clamps) for k, put in puts.items()]
    totals = [Total(x.name, name(x.reads[0]), x.outputs[0].aval.dtype) for x in reductions]
    program = writer.program(stored)._replace(
        totals=tuple(totals), slabs_read=tuple(slabs_read), slabs_written=tuple(slabs_written)
    )
    return Region(
        program,
        nodes,
        next((read.source for read in reads if read.is_whole), None) or _leaf_of(nodes[0]),
        reads,
        writer.scalars,
        [node.outputs[0] for node in stores],
        [node.outputs[0] for node in reductions],
        reductions[0].kept if reductions else None,
        {stores[k].outputs[0]: put.buffer for k, put in puts.items()},
    )


def _leaf_of(node: Work) -> Value:
    """Returns an array with the extent of a node that reads no whole array."""
    aval = node.outputs[0].aval
    if node.destination is None:
        return node.outputs[0]
    return Value(jax.core.ShapedArray(aval.shape[1:], aval.dtype))
