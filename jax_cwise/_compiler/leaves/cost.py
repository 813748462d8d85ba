"""Whether a kernel beats what XLA would do with the same regions, at the prices in `_core/cost.py`.

A kernel saves the launches that XLA would spend on each leaf. But XLA cannot fuse across a custom
call, so whatever the kernel reads or writes must be in memory, and that may cost launches and bytes
that XLA would not have spent.
"""

import collections
import itertools
import math
from collections.abc import Mapping, Sequence, Set

from jax_cwise._compiler.ir.graph import Value
from jax_cwise._compiler.ir.primitives import Trait
from jax_cwise._compiler.ir.setting import Reuse
from jax_cwise._compiler.leaves.codegen import tiling
from jax_cwise._compiler.leaves.stages import KernelStage, Region, regions_in
from jax_cwise._compiler.leaves.work import Kind, Makers, Work, WorkGraph
from jax_cwise._compiler.reasons import Reason
from jax_cwise._core import cost
from jax_cwise._core.cost import bytes_of, round_trip
from jax_cwise._core.sharding import Aval


def is_summed_by_xla(node: Work, makers: Makers) -> bool:
    """Returns whether the node is an addition that XLA fuses into a product or a reduction."""
    if node.kind is not Kind.MAP or node.name != "add_any":
        return False
    computed = (x for x in node.inputs if x in makers and makers[x].kind is Kind.OTHER)
    return not all(_is_computed_on_the_fly(x, makers) for x in computed)


def casts_of_weights(graph: WorkGraph) -> list[Work]:
    """Returns the casts that cost XLA a launch each, since two matrix products read them.

    A kernel holds all of its casts in memory at once, so the smallest are taken first.
    """
    products: collections.Counter[Value] = collections.Counter()
    for node in reversed(graph.nodes):
        if node.has(Trait.PRODUCT):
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
    return [node for node, total in zip(casts, held, strict=True) if total <= cost.MOST_HELD_BYTES]


def save_too_little(kernels: Sequence[KernelStage], graph: WorkGraph) -> bool:
    """Returns whether the graph is faster without any kernel, though each one seems to pay."""
    regions = regions_in(kernels)
    most_twins = max(collections.Counter(x.program for x in regions).values(), default=0)
    is_among_xlas_work = 2 * len({node for x in regions for node in x.nodes}) < len(graph.nodes)
    if not _is_short(graph) and is_among_xlas_work and most_twins < cost.LEAST_TWINS:
        return True
    has_loops = any(node.has(Trait.LOOP) for node in graph.nodes)  # Loops would dwarf the gain.
    return has_loops and sum(sum(kernel.replaced) for kernel in kernels) < cost.LEAST_LEAVES


def _is_short(graph: WorkGraph) -> bool:
    return not graph.setting.in_a_loop and len(graph.nodes) <= cost.SHORT_PROGRAM


def gain_in_launches(kernel: KernelStage) -> float:
    return cost.XLA_LAUNCH * sum(kernel.replaced) - cost.OUR_LAUNCH * _launches_for(kernel.work)


def _launches_for(regions: Sequence[Region]) -> int:
    reducing = (region for region in regions if region.totals)
    return 1 + any(tiling.may_take_two_passes(x.leaf.aval.size, x.kept) for x in reducing)


class CostModel:
    """Judges regions from a program's end to its start, and so knows who reads their outputs."""

    def __init__(
        self,
        graph: WorkGraph,
        depths: Mapping[Work, int],
        left_to_xla: Set[Work],
        casts: Sequence[Work],
    ) -> None:
        """`left_to_xla` is elementwise work that an earlier attempt at a schedule gave to XLA."""
        self._graph, self._left_to_xla = graph, left_to_xla
        self._heights = graph.most_before(lambda node: node.kind is not Kind.MAP)
        # A short program waits for the host, to which our launches cost about what XLA's do.
        is_short = _is_short(graph)
        self._launch = cost.XLA_LAUNCH if is_short else cost.OUR_LAUNCH
        # XLA often does two alike regions in one launch, and needs none for their scalars.
        self._margin = 0 if is_short else cost.XLA_LAUNCH
        puts = [node for node in graph.nodes if node.kind is Kind.PUT]
        self._in_memory = {*graph.outputs, *(node.outputs[0] for node in (*casts, *puts))}
        self._copied = _results_to_be_copied(graph)
        self._read_elementwise: set[Value] = set()
        self._has_scalar_work: set[Value] = set()
        self._reading_depths: dict[Value, set[int]] = collections.defaultdict(set)
        for node in graph.nodes:
            for read in node.reads:
                self._reading_depths[read.source].add(depths[node])

    def note_kernel(self, regions: Sequence[Region]) -> None:
        for region in regions:
            self._in_memory.update(region.arrays, region.updated.values())

    def note_xla(self, nodes: Sequence[Work]) -> None:
        for node in reversed(nodes):
            if node.kind is Kind.SCALAR:
                self._has_scalar_work.update(node.inputs)
            elif node.is_elementwise or node.reason is Reason.ACCUMULATES:
                size = node.outputs[0].aval.size
                self._read_elementwise.update(x for x in node.inputs if x.aval.size == size)
            elif node.has(Trait.VIEW):
                if node.outputs[0] in self._in_memory:
                    self._in_memory.update(node.inputs)
            elif not node.has(Trait.ON_THE_FLY | Trait.ABSORBS):
                self._in_memory.update(node.inputs)

    def launches_of_xla(self, region: Region) -> int:
        """Returns the launches that a kernel would save XLA, with one for a total's arithmetic."""
        if region.totals:
            return 1 + any(total in self._has_scalar_work for total in region.totals)
        if self._could_join_a_source(region):
            return 0
        outputs = set(region.outputs)
        return int(outputs.isdisjoint(self._read_elementwise) and bool(outputs & self._in_memory))

    def why_left_to_xla(self, region: Region) -> Reason | None:
        if not self.launches_of_xla(region) and not self._could_join_a_source(region):
            return Reason.FUSED_WITH_READERS
        return None if self._gain(region) > 0 else Reason.FUSED_WITH_SOURCES

    def pays(self, regions: Sequence[Region]) -> bool:
        return sum(map(self._gain, regions)) >= _launches_for(regions) * self._launch + self._margin

    def _could_join_a_source(self, region: Region) -> bool:
        """Returns whether XLA could fuse the region into the launch that computes an operand."""
        height = max(self._heights[node] for node in region.nodes)
        sources = self._graph.makers_of(region.whole_arrays)
        return any(x in self._left_to_xla and self._heights[x] == height for x in sources)

    def _gain(self, region: Region) -> float:
        copies = len(self._copied.intersection(region.outputs))
        gain = cost.XLA_LAUNCH * (self.launches_of_xla(region) - copies)
        if not region.is_flat:
            gain -= cost.UNTUNED_SHARE * round_trip(region.leaf.aval) / 2
        for source in self._graph.makers_of(region.whole_arrays if region.kept is not None else ()):
            if source.is_elementwise:
                gain -= cost.REDUCED_AS_WRITTEN * round_trip(source.outputs[0].aval) / 2
        for x in region.arrays:
            if x not in self._in_memory and _is_computed_on_the_fly(x, self._graph.makers):
                gain -= (cost.XLA_LAUNCH + round_trip(x.aval)) / len(self._reading_depths[x])
        return gain - sum(round_trip(x.aval) for x in region.outputs if x not in self._in_memory)


def _results_to_be_copied(graph: WorkGraph) -> set[Value]:
    """Returns the results of a branch in a loop that replace an operand which must be kept."""
    setting = graph.setting
    pairs = setting.replaced.items() if setting.is_a_branch and setting.in_a_loop else ()
    return {graph.outputs[r] for r, a in pairs if setting.arguments[a].reuse is Reuse.NO}


def _is_computed_on_the_fly(x: Value, makers: Makers) -> bool:
    if (node := makers.get(x)) is None or node.kind is not Kind.OTHER:
        return False
    source = makers.get(node.inputs[0]) if node.inputs else None
    if node.name == "transpose" and source and source.has(Trait.PRODUCT):
        return False  # The product writes its result transposed.
    if node.has(Trait.VIEW):
        is_mapped = source is not None and source.kind is Kind.MAP
        return is_mapped or _is_computed_on_the_fly(node.inputs[0], makers)
    return node.is_elementwise or node.has(Trait.ON_THE_FLY)


# ---- Roughly how long a step keeps the GPU busy, in microseconds, for `explain` ----


def time_of_kernel(kernel: KernelStage) -> float:
    arrays = (x for region in kernel.work for x in region.whole_arrays + region.outputs)
    return cost.OUR_LAUNCH + sum(round_trip(x.aval) / 2 for x in arrays)


def time_of(node: Work, results: Set[Value]) -> float:
    """Returns the node's estimated time under XLA, without that of its bodies."""
    if node.has(Trait.PRODUCT) or node.kind is Kind.REDUCE:
        traffic = sum(round_trip(x.aval) / 2 for x in node.inputs + node.outputs)
        arithmetic = _flops(node) / cost.FLOPS_PER_MICROSECOND
        return cost.LAUNCHES_OF_A_PRODUCT * cost.XLA_LAUNCH + traffic + arithmetic
    if node.bodies or results.isdisjoint(node.outputs):  # XLA fuses it into what reads it.
        return 0
    # Other work, such as a scatter, may touch just a part of its result.
    return cost.XLA_LAUNCH + (round_trip(node.outputs[0].aval) if node.is_elementwise else 0)


def _flops(node: Work) -> int:
    if not node.has(Trait.PRODUCT):
        return 0
    right: Aval = node.eqn.invars[1].aval
    numbers = node.eqn.params["dimension_numbers"]
    summed = numbers[0][1] if node.name == "dot_general" else numbers.rhs_spec[1:]
    terms = node.outputs[0].aval.size * math.prod(right.shape[i] for i in summed)
    return 2 * terms if isinstance(terms, int) else 0
