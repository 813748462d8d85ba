"""Regions: the elementwise work on one leaf that a kernel can do in one pass."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence, Set
from typing import NamedTuple

import jax

from jax_cwise._core import columns
from jax_cwise._fuse.codegen import patterns
from jax_cwise._fuse.codegen.call import Place
from jax_cwise._fuse.codegen.patterns import Pattern
from jax_cwise._fuse.codegen.program import MAX_PARTIAL_TOTALS, MAX_SCALARS, Program, Row, Total
from jax_cwise._fuse.planner.graph import Graph, Kind, Node, Read, Value, reachable
from jax_cwise._fuse.planner.naming import ProgramWriter
from jax_cwise._fuse.planner.setting import Reuse, Setting

# An array with more readers at one depth is shared among leaves, and must not tie them together.
_MOST_READERS = 8
# The longest chain of steps that is computed again to keep it out of memory.
_MOST_REPEATED = 16
# Reading more arrays again would cost much more than writing one out and reading it back.
_MOST_ORIGINS = 4


class Folded(NamedTuple):
    """Scalars that a kernel reads as one vector, and reduces."""

    values: Sequence[Value]
    may_be_partial: bool  # They are all of one kernel's totals, and nothing else reads them.


@dataclasses.dataclass(eq=False)
class Region:
    program: Program
    nodes: list[Node]
    leaf: Value  # It has the size and sharding that the work has.
    reads: list[Read]  # The program's arrays.
    scalars: list[Value]
    outputs: list[Value]
    totals: list[Value] = dataclasses.field(default_factory=list)
    kept: Pattern | None = None  # The axes of the totals, unless they are scalars.
    updated: list[Value] = dataclasses.field(default_factory=list)  # The buffers of rows written.
    folds: dict[Value, Folded] = dataclasses.field(default_factory=dict)  # Some of the scalars.
    # By position, the arrays and the outputs that lie in packs.
    read_at: dict[int, Place] = dataclasses.field(default_factory=dict)
    written_at: dict[int, Place] = dataclasses.field(default_factory=dict)

    @property
    def arrays(self) -> list[Value]:
        return [read.source for read in self.reads]

    @property
    def whole_arrays(self) -> list[Value]:
        return [read.source for read in self.reads if read.is_whole]

    @property
    def inputs(self) -> list[Value]:
        folded = (x for fold in self.folds.values() for x in fold.values)
        return [*self.arrays, *self.updated, *self.scalars, *folded]

    @property
    def is_flat(self) -> bool:
        """Whether it has no need of rows and columns."""
        return self.kept is None and all(read.pattern is None for read in self.reads)

    def fits_a_kernel(self) -> bool:
        own = (read.pattern for read in self.reads)
        return (
            self.program.fits_a_kernel()
            and (self.is_flat or len(self.totals) <= MAX_PARTIAL_TOTALS)
            and patterns.grid_for(self.leaf.aval.size, own, self.kept or ()) is not None
        )


def connected(nodes: Sequence[Node]) -> list[list[Node]]:
    """Splits nodes of one depth into the sets that pass arrays to each other or read the same."""
    own = set(nodes)
    touching: dict[Value, list[Node]] = collections.defaultdict(list)
    for node in nodes:
        for value in dict.fromkeys(_elements_touched(node)):
            touching[value].append(node)
    ties = {v: n for v, n in touching.items() if v.node in own or len(n) <= _MOST_READERS}

    def neighbours(node: Node) -> list[Node]:
        return [other for value in _elements_touched(node) for other in ties.pop(value, ())]

    components = []
    for start in nodes:
        if start in own:
            components.append(reachable([start], neighbours))
            own.difference_update(components[-1])
    return components


def _elements_touched(node: Node) -> list[Value]:
    return node.streamed + (node.outputs if node.kind is Kind.MAP else [])


def cheap_values(graph: Graph, lasting: Set[Value] = frozenset()) -> set[Value]:
    """The values that a later region computes again, which saves writing them out.

    They take few steps, from one array that is no larger, as a gradient's cast to float32 does; or
    from a few of the `lasting` arrays, as Adam's update does from its new moments.
    """
    broadcast = (x.source for node in graph.nodes for x in node.reads if x.pattern is not None)
    in_memory = {*graph.outputs, *broadcast}
    origins: dict[Value, tuple[set[Value], int]] = {}  # With a bound on the steps from there.
    for node in graph.nodes:
        may_go_stale = any(read.row for read in node.reads)  # A history is updated in place.
        if (
            node.kind is Kind.MAP
            and (value := node.outputs[0]) not in in_memory
            and not may_go_stale
        ):
            found = [origins.get(v, ({v}, 0)) for v in node.streamed]
            arrays, steps = set().union(*(own for own, _ in found)), 1 + sum(n for _, n in found)
            is_narrow = sum(x.aval.dtype.itemsize for x in arrays) <= value.aval.dtype.itemsize
            is_kept = len(arrays) <= _MOST_ORIGINS and arrays <= lasting
            if ((len(arrays) <= 1 and is_narrow) or is_kept) and steps <= _MOST_REPEATED:
                origins[value] = arrays, steps
    return set(origins)


def lasting_arrays(graph: Graph, setting: Setting) -> set[Value]:
    """The results, and the arguments that nothing overwrites before the graph's end."""
    pairs = zip(graph.inputs, setting.arguments, strict=True)
    reusable = {x for x, argument in pairs if argument.reuse is not Reuse.NO}
    # A result that is read again is written early, perhaps over an argument that it comes from.
    read = {x for node in graph.nodes for x in node.inputs}
    early = read.intersection(graph.outputs)
    for node in reversed(graph.nodes):
        if node.kind is Kind.MAP and node.outputs[0] in early:
            early.update(node.inputs)
    return {*graph.outputs, *graph.inputs} - (early & reusable)


def build(component: Iterable[Node], needed: set[Value], cheap: set[Value]) -> list[Region]:
    """The regions that compute the component's `needed` values.

    A loop reduces along one set of axes, so each further set takes a region of its own.
    """
    own = set(component)
    wanted = sorted((node for node in own if node.outputs[0] in needed), key=_position)
    groups = columns.groups(node.kept for node in wanted)
    if None in groups and all(wanted[i].kind is not Kind.REDUCE for i in groups[None]):
        stores = groups.pop(None)
        groups.setdefault(next(iter(groups), None), []).extend(stores)

    def sources(node: Node) -> list[Node]:
        return [x.node for x in node.streamed if x.node and (x.node in own or x in cheap)]

    def region(results: list[Node]) -> Region:
        nodes = sorted(reachable(results, sources), key=_position)
        return with_few_scalars(functools.partial(_describe, nodes, results))

    return [region([wanted[i] for i in sorted(indices)]) for indices in groups.values()]


def with_few_scalars(describe: Callable[[bool], Region]) -> Region:
    """`describe` takes `ProgramWriter`'s `merges_literals`."""
    region = describe(False)
    return region if len(region.scalars) <= MAX_SCALARS else describe(True)


def _position(node: Node) -> int:
    return node.position


def _describe(nodes: list[Node], results: list[Node], merges_literals: bool) -> Region:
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
    rows_read = [Row(k, name(Read(read.row))) for k, read in enumerate(reads) if read.row]
    rows_written = [Row(k, name(Read(put.row)), put.clamps) for k, put in puts.items()]
    totals = [Total(x.name, name(x.reads[0]), x.outputs[0].aval.dtype) for x in reductions]
    program = writer.program(stored)._replace(
        totals=tuple(totals), rows_read=tuple(rows_read), rows_written=tuple(rows_written)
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
        [put.buffer for put in puts.values()],
    )


def _leaf_of(node: Node) -> Value:
    """For work that reads no whole array."""
    aval = node.outputs[0].aval
    if node.destination is None:
        return node.outputs[0]
    return Value(jax.core.ShapedArray(aval.shape[1:], aval.dtype))
