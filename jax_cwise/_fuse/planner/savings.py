"""Whether a kernel beats what XLA would do with the same regions, by `_core/cost.py`.

A kernel saves the launches that XLA would spend on each leaf. But XLA cannot fuse across a custom
call, so whatever the kernel reads or writes must be in memory, and that may cost launches and bytes
that XLA would not have spent.
"""

import collections
import itertools
from collections.abc import Mapping, Sequence

from jax_cwise._core.cost import (
    LEAST_LEAVES,
    MOST_HELD_BYTES,
    OUR_LAUNCH,
    XLA_LAUNCH,
    bytes_of,
    round_trip,
)
from jax_cwise._fuse.codegen import expressions
from jax_cwise._fuse.planner.graph import Graph, Kind, Node, Value
from jax_cwise._fuse.planner.regions import Region
from jax_cwise._fuse.planner.stages import Kernel, launches_for

_SHORT_PROGRAM = 300  # Equations.
# XLA tunes its loops over rows and columns to the shape, so ours may take this much longer.
_UNTUNED_SHARE = 0.1
# How often XLA reduces an array along some axes as it writes it, and so never reads it back.
_REDUCED_AS_WRITTEN = 0.25

FUSED_WITH_READERS = "is fused by XLA into what reads it"
FUSED_WITH_SOURCES = "is fused by XLA with what it reads"
ACCUMULATES = "adds up gradients, which XLA does as it computes them"
TOO_FEW = "is done to too few leaves to pay for a launch"

PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})
_VIEWS = frozenset({"reshape", "squeeze", "sharding_constraint"})
# Beside elementwise ops, XLA computes these on the fly, inside the kernel that reads them.
_ON_THE_FLY = frozenset(
    {"broadcast_in_dim", "iota", "slice", "dynamic_slice", "split", "unstack", "gather", "rev"}
    | {"pad", "concatenate", "stack", "tile", "transpose", "random_bits"}
)
# And these compute their own operands on the fly.
_ABSORBING = frozenset(
    {*expressions.REDUCTIONS, "argmax", "argmin", "dynamic_update_slice", *PRODUCTS}
)


def leave_accumulations_to_xla(graph: Graph) -> None:
    """Keeps out of regions the sums that XLA makes part of a matrix product or a reduction."""
    for node in graph.nodes:
        computed = (x for x in node.inputs if x.node is not None and x.node.kind is Kind.OTHER)
        is_sum = node.kind is Kind.MAP and node.name == "add_any"
        if is_sum and not all(map(_is_computed_on_the_fly, computed)):
            node.kind, node.reason = Kind.OTHER, ACCUMULATES


def casts_of_weights(graph: Graph) -> list[Node]:
    """Those that take XLA a launch each, since a forward and a backward product both read them.

    Done together, they are all in memory at once, so the smallest come first.
    """
    products: collections.Counter[Value] = collections.Counter()
    for node in reversed(graph.nodes):
        if node.name in PRODUCTS:
            products.update(set(node.inputs))
        elif node.name == "transpose":
            products[node.inputs[0]] += products[node.outputs[0]]
    arguments = set(graph.inputs)
    casts = [
        node
        for node in graph.nodes
        if node.kind is Kind.MAP and node.name == "convert_element_type"
        if node.inputs[0] in arguments and products[node.outputs[0]] > 1
    ]
    casts.sort(key=lambda node: bytes_of(node.outputs[0].aval))
    held = itertools.accumulate(bytes_of(node.outputs[0].aval) for node in casts)
    return [node for node, total in zip(casts, held, strict=True) if total <= MOST_HELD_BYTES]


def is_lost_beside_loops(kernels: Sequence[Kernel], graph: Graph) -> bool:
    """Whether kernels would save too little of a program with loops to repay compiling them."""
    has_loops = any(node.name in ("scan", "while") for node in graph.nodes)
    return has_loops and sum(sum(kernel.replaced) for kernel in kernels) < LEAST_LEAVES


class Model:
    """Judges regions from a program's end to its start, and so knows who reads their outputs."""

    def __init__(
        self,
        graph: Graph,
        depths: Mapping[Node, int],
        in_a_loop: bool,
        left_to_xla: set[Node],
        casts: Sequence[Node],
    ) -> None:
        """`left_to_xla` is elementwise work that an earlier attempt at a schedule gave to XLA."""
        self._left_to_xla = left_to_xla
        self._heights = graph.most_before(lambda node: node.kind is not Kind.MAP)
        # A short program waits for the host, to which our launches cost about what XLA's do.
        is_short = not in_a_loop and len(graph.nodes) <= _SHORT_PROGRAM
        self._launch = XLA_LAUNCH if is_short else OUR_LAUNCH
        # XLA often does two alike regions in one launch, and needs none for their scalars.
        self._margin = 0 if is_short else XLA_LAUNCH
        puts = [node for node in graph.nodes if node.kind is Kind.PUT]
        self._in_memory = {*graph.outputs, *(node.outputs[0] for node in (*casts, *puts))}
        self._read_elementwise: set[Value] = set()
        self._has_scalar_work: set[Value] = set()
        self._reading_depths: dict[Value, set[int]] = collections.defaultdict(set)
        for node in graph.nodes:
            for read in node.reads:
                self._reading_depths[read.source].add(depths[node])

    def note_kernel(self, regions: Sequence[Region]) -> None:
        self._in_memory.update(x for region in regions for x in region.arrays + region.updated)

    def note_xla(self, nodes: Sequence[Node]) -> None:
        for node in reversed(nodes):
            if node.kind is Kind.SCALAR:
                self._has_scalar_work.update(node.inputs)
            elif node.is_elementwise or node.reason == ACCUMULATES:
                size = node.outputs[0].aval.size
                self._read_elementwise.update(x for x in node.inputs if x.aval.size == size)
            elif node.name in _VIEWS:
                if node.outputs[0] in self._in_memory:
                    self._in_memory.update(node.inputs)
            elif node.name not in _ON_THE_FLY | _ABSORBING:
                self._in_memory.update(node.inputs)

    def launches_of_xla(self, region: Region) -> int:
        """Those that a kernel would take off XLA. A total's own scalar arithmetic is one more."""
        if region.totals:
            return 1 + any(total in self._has_scalar_work for total in region.totals)
        if self._could_join_a_source(region):
            return 0
        outputs = set(region.outputs)
        return int(outputs.isdisjoint(self._read_elementwise) and bool(outputs & self._in_memory))

    def why_left_to_xla(self, region: Region) -> str | None:
        if not self.launches_of_xla(region):
            return FUSED_WITH_SOURCES if self._could_join_a_source(region) else FUSED_WITH_READERS
        return None if self._gain(region) > 0 else FUSED_WITH_SOURCES

    def pays(self, regions: Sequence[Region]) -> bool:
        cost = launches_for(regions) * self._launch + self._margin
        return sum(map(self._gain, regions)) >= cost

    def _could_join_a_source(self, region: Region) -> bool:
        """Whether XLA could do the region in the launch that computes one of its arrays."""
        height = max(self._heights[node] for node in region.nodes)
        sources = (x.node for x in region.whole_arrays if x.node in self._left_to_xla)
        return any(self._heights[source] == height for source in sources if source)

    def _gain(self, region: Region) -> float:
        gain = XLA_LAUNCH * self.launches_of_xla(region)
        if not region.is_flat:
            gain -= _UNTUNED_SHARE * round_trip(region.leaf.aval) / 2
        for x in region.whole_arrays if region.kept is not None else ():
            if x.node is not None and x.node.is_elementwise:
                gain -= _REDUCED_AS_WRITTEN * round_trip(x.aval) / 2
        for x in region.arrays:
            if x not in self._in_memory and _is_computed_on_the_fly(x):
                gain -= (XLA_LAUNCH + round_trip(x.aval)) / len(self._reading_depths[x])
        return gain - sum(round_trip(x.aval) for x in region.outputs if x not in self._in_memory)


def _is_computed_on_the_fly(x: Value) -> bool:
    node = x.node
    if node is None or node.kind is not Kind.OTHER:
        return False
    source = node.inputs[0].node if node.inputs else None
    if node.name == "transpose" and source and source.name in PRODUCTS:
        return False  # The product writes its result transposed.
    if node.name in _VIEWS:
        return bool(source and source.kind is Kind.MAP) or _is_computed_on_the_fly(node.inputs[0])
    return node.is_elementwise or node.name in _ON_THE_FLY
