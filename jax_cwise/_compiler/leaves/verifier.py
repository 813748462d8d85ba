"""Checks the passes by walking through their stages, as if running the plan on types alone.

The verifier trusts nothing that the passes computed, and runs for every user's program.
"""

import collections
import math
from collections.abc import Sequence

from jax_cwise._compiler.ir import faults
from jax_cwise._compiler.ir.faults import require
from jax_cwise._compiler.ir.graph import Graph, Node, Value
from jax_cwise._compiler.leaves.codegen import patterns
from jax_cwise._compiler.leaves.codegen.call import Pack, Place
from jax_cwise._compiler.leaves.codegen.patterns import Pattern
from jax_cwise._compiler.leaves.memory import MemoryPlan
from jax_cwise._compiler.leaves.shard import Placement
from jax_cwise._compiler.leaves.stages import (
    KernelStage,
    Region,
    ScalarStage,
    Stage,
    Use,
    Uses,
    kernels_in,
    nodes_of_xla_in,
    partial_totals_in,
    regions_in,
)
from jax_cwise._compiler.leaves.work import Kind, Packs, Work, WorkGraph


def check(
    imported: Graph[Node], graph: WorkGraph, placement: Placement, memory: MemoryPlan
) -> None:
    """Raises a `Fault` that names the first rule which the stages break."""
    regions, in_xla = regions_in(memory.stages), nodes_of_xla_in(memory.stages)
    uses = Uses(memory.stages)
    for region in regions:
        _check_extent(region)
        _check_shards(region, placement)
    _check_places(graph.packs)
    _check_order(imported, graph, memory.stages)
    _check_effects(graph, in_xla)
    _check_overwriting(graph, memory, uses)
    _check_rounding(regions, in_xla)
    _check_partial_totals(graph, memory.stages, uses)


# ---- Each region alone ----


def _check_extent(region: Region) -> None:
    extent, program = region.leaf.aval.size, region.program
    for read in region.reads:
        size = read.source.aval.size
        if read.slab is not None:
            fits = size > extent and size % extent == 0
        else:
            fits = size == extent if read.pattern is None else _fits(read.pattern, size, extent)
        require(fits, "each array that a region reads fits its extent")
    for x in region.outputs:
        if x in region.updated:
            require(x.aval.size % extent == 0, "a slab that a region writes fits its buffer")
        elif program.arrays or program.steps:  # Otherwise it fills a place with a uniform value.
            require(x.aval.size == extent, "a region writes each element of its outputs")
    for x in region.totals:
        require(_fits(region.kept or (), x.aval.size, extent), "a region's totals fit its extent")
    steps = (node.outputs[0] for node in region.nodes if node.kind is Kind.MAP)
    require(all(x.aval.size == extent for x in steps), "a region has one extent")

    values = region.arrays + region.scalars + region.outputs + region.totals
    types = [*program.arrays, *program.scalars, *program.output_dtypes, *program.total_dtypes]
    require([x.aval.dtype for x in values] == types, "a program has the dtypes of its region")
    require(all(x.is_scalar for x in region.scalars), "a region's scalars have one element")


def _fits(pattern: Pattern, size: int, extent: int) -> bool:
    return patterns.size_of(pattern) == size and all(extent % end == 0 for _, end in pattern)


def _check_shards(region: Region, placement: Placement) -> None:
    if (shards := placement.shards_of(region.leaf)) == 1:
        return
    covered = shards * math.prod(placement.shape_of_a_shard(region.leaf))
    require(covered == region.leaf.aval.size, "a region's shards are equal, and make up its extent")
    # Anything else would need its neighbours' shards, or a total that is combined otherwise.
    is_local = region.is_flat and not region.updated and region.whole_arrays == region.arrays
    require(is_local, "a sharded region only pairs elements, and reduces them all")
    axes = placement.axes_of(region.leaf)
    require(
        all(placement.axes_of(x) == axes for x in region.arrays + region.outputs),
        "a region's arrays are sharded alike",
    )


# ---- Memory, stage by stage ----


def _check_places(packs: Packs) -> None:
    ends: dict[Pack, int] = collections.defaultdict(int)  # Where each pack's latest leaf ends.
    members = (*packs.unpacked, *packs.packed)
    for (pack, offset), size in sorted({(x.place, x.aval.size) for x in members}):
        require(ends[pack] <= offset <= pack.size - size, "packed leaves lie apart, and in bounds")
        ends[pack] = offset + size


def _check_order(imported: Graph[Node], graph: WorkGraph, stages: Sequence[Stage]) -> None:
    packs, memory = graph.packs, _Availability(imported.inputs, graph.packs)
    for stage in stages:
        if isinstance(stage, KernelStage):
            memory.run_kernel(stage.work)
        elif isinstance(stage, ScalarStage):
            memory.run_nodes(stage.work)
        else:
            for node in stage.work:
                memory.run_nodes([node])

    for member in packs.packed:
        require(memory.holds(member.place, member.value), "each packed result ends in its place")
        faults.substitution([Value(member.aval)], [member.value])
    require(all(memory.has(x) or x in packs.ends for x in graph.results), "each result is made")
    faults.substitution(imported.outputs, graph.outputs[: len(imported.outputs)])


class _Availability:
    """The values that have a buffer by now, and those that lie in each place of a pack."""

    def __init__(self, arguments: Sequence[Value], packs: Packs) -> None:
        self._made = set(arguments)
        self._sizes = {x.place: x.aval.size for x in (*packs.unpacked, *packs.packed)}
        self._contents: dict[Place, set[Value]] = collections.defaultdict(set)
        self._written: set[Place] = set()
        for member in packs.unpacked:
            self._contents[member.place].add(member.value)

    def has(self, x: Value) -> bool:
        return x in self._made or x.constant is not None

    def holds(self, place: Place, x: Value) -> bool:
        return x in self._contents[place]

    def run_nodes(self, nodes: Sequence[Work]) -> None:
        inputs = (x for node in nodes for x in node.inputs)
        require(all(map(self.has, inputs)), "XLA's operands are made before it reads them")
        self._made.update(x for node in nodes for x in node.outputs)

    def run_kernel(self, regions: Sequence[Region]) -> None:
        """A kernel's regions run concurrently, so each can read only what was there before."""
        writers = {place: region for region in regions for place in region.written_at.values()}
        for region in regions:
            self._check_reads(region, writers)
        for region in regions:
            self._made.update(region.totals)
            for position, x in enumerate(region.outputs):
                if (place := region.written_at.get(position)) is None:
                    self._made.add(x)
                else:
                    self._write(place, x, region)

    def _check_reads(self, region: Region, writers: dict[Place, Region]) -> None:
        for position, read in enumerate(region.reads):
            if (place := region.read_at.get(position)) is None:
                require(self.has(read.source), "a kernel's arrays are made before it runs")
                continue
            require(self.holds(place, read.source), "a packed leaf is read while it is in place")
            require(
                place not in writers or (writers[place] is region and read.is_whole),
                "a packed element is overwritten only by the thread that reads it",
            )
        require(
            all(map(self.has, region.other_inputs)), "a kernel's scalars are made before it runs"
        )

    def _write(self, place: Place, x: Value, region: Region) -> None:
        require(place.pack.is_written, "a pack that is only an argument is not written")
        require(place not in self._written, "a packed result is written once")
        require(
            self._sizes[place] == region.leaf.aval.size,
            "each element of a packed result is written",
        )
        self._written.add(place)
        self._contents[place] = {x}


def _check_overwriting(graph: WorkGraph, memory: MemoryPlan, uses: Uses) -> None:
    """XLA would copy a buffer that we take too early, so the plan must list that copy."""
    returned, in_packs = set(graph.outputs), {x.value for x in graph.packs.unpacked}
    for number, stage in enumerate(memory.stages):
        # A region without steps only copies, or replaces a slab.
        for region in (x for x in regions_in([stage]) if x.program.steps):
            taken = {
                new: old
                for k, new in enumerate(region.outputs)
                if k not in region.written_at and new not in region.updated
                if (old := memory.taken.get(new)) and old not in in_packs
            }
            require(len(set(taken.values())) == len(taken), "a buffer has one taker")
            for new, old in taken.items():
                is_alike = old in region.whole_arrays and old.aval.dtype == new.aval.dtype
                require(is_alike, "an output takes the buffer of a whole array of its dtype")
                is_free = old not in returned and uses.may_overwrite(old, Use(number, region))
                require(is_free or new in memory.copied, "what is overwritten has no later reader")


# ---- The work as a whole ----


def _check_effects(graph: WorkGraph, in_xla: Sequence[Work]) -> None:
    wanted, run = ([x for x in nodes if x.eqn.effects] for nodes in (graph.nodes, in_xla))
    require(run == wanted, "effects run once, in order")


def _check_rounding(regions: Sequence[Region], in_xla: Sequence[Work]) -> None:
    both = {node for region in regions for node in region.nodes}.intersection(in_xla)
    require(not any(x.may_round for x in both), "nothing that rounds runs in a kernel and in XLA")


def _check_partial_totals(graph: WorkGraph, stages: Sequence[Stage], uses: Uses) -> None:
    """Where a fold reads a kernel's whole vector of totals, a leaf may have several in it."""
    if not (partial := partial_totals_in(stages)):
        return
    reductions = {
        tuple(region.totals[k] for region in twins): total.reduction
        for kernel in kernels_in(stages)
        for twins in kernel.twins
        for k, total in enumerate(twins[0].program.totals)
    }
    for region in regions_in(stages):
        for total, fold in zip(region.program.folds, region.folds.values(), strict=True):
            require(
                not fold.may_be_partial or reductions.get(tuple(fold.values)) == total.reduction,
                "partial totals are combined by the reduction that made them",
            )
    is_private = all(len(uses.of(x)) == 1 for x in partial) and partial.isdisjoint(graph.outputs)
    require(is_private, "partial totals are combined once, and nothing else reads them")
