"""The fourth pass: each level's twin regions become kernels, and the rest is left to XLA.

`depths` orders the work, `regions` finds the work on each leaf, and `grouping` puts twins together.
Then `batches` splits kernels by the `lifetimes` of their arrays, and `scalars` gathers the
arithmetic between kernels. Both kinds of kernel get their `programs` from one writer.
"""

from collections.abc import Set
from typing import NamedTuple

from jax_cwise._compiler.ir.graph import Value
from jax_cwise._compiler.ir.primitives import Trait
from jax_cwise._compiler.leaves import cost
from jax_cwise._compiler.leaves.partition import batches, depths, grouping, regions, scalars
from jax_cwise._compiler.leaves.shard import Placement
from jax_cwise._compiler.leaves.stages import (
    KernelStage,
    Stage,
    Uses,
    XlaStage,
    kernels_in,
    nodes_of_xla_in,
    regions_in,
)
from jax_cwise._compiler.leaves.work import Kind, Work, WorkGraph
from jax_cwise._compiler.reasons import Reason
from jax_cwise._core import columns
from jax_cwise._core import cost as prices


class _Constraints(NamedTuple):
    """What earlier attempts at a schedule have shown to be necessary."""

    cheap: Set[Value]  # A region rematerialises these values, rather than read them.
    barred: Set[Work] = frozenset()  # XLA must do these.
    left_to_xla: Set[Work] = frozenset()  # Elementwise work of XLA's whose results kernels read.


def partition(graph: WorkGraph, placement: Placement) -> list[Stage]:
    if graph.setting.implementation == "xla":
        return [XlaStage(graph.nodes, Reason.XLA_WAS_ASKED_FOR)]
    constraints, casts = _Constraints(regions.cheap_values(graph)), cost.casts_of_weights(graph)
    depth_of = depths.depths_of(graph, constraints.cheap, casts)

    def attempt(constraints: _Constraints) -> list[Stage]:
        model = cost.CostModel(graph, depth_of, constraints.left_to_xla, casts)
        grouper = grouping.Grouper(model, placement, graph.setting.is_forced, constraints.barred)
        return grouper.stages_of(depths.from_the_end(graph, depth_of, constraints.cheap))

    stages = attempt(constraints)
    # Computing a value again from several arrays takes longer, so it has to save much memory.
    if _bytes_written_out(stages, graph, placement) > prices.MOST_HELD_BYTES:
        constraints = _Constraints(regions.cheap_values(graph, regions.lasting_arrays(graph)))
        stages = attempt(constraints)
    stages = batches.split(stages, graph, placement)
    while (tighter := _tightened(constraints, stages, graph)) is not None:
        constraints, stages = tighter, batches.split(attempt(tighter), graph, placement)

    if not graph.setting.is_forced and cost.save_too_little(kernels_in(stages), graph):
        stages = columns.join(map(_without_a_kernel, stages))
    stages = _without_unread_views(stages, graph)
    return scalars.gather(stages, graph) if graph.setting.is_unsharded else stages


def _tightened(old: _Constraints, stages: list[Stage], graph: WorkGraph) -> _Constraints | None:
    """Returns the constraints for another attempt, or None if the stages will do.

    The attempts come to an end, because `cheap` only shrinks and the other sets only grow.
    """
    in_xla = set(nodes_of_xla_in(stages))
    in_both = in_xla.intersection(node for region in regions_in(stages) for node in region.nodes)
    # If a kernel and XLA each rounded `y` in their own way, `y == y.max()` could be all false.
    disputed = {node for node in in_both if node.may_round}
    sources = graph.makers_of(x for region in regions_in(stages) for x in region.arrays)
    newly_left = {x for x in in_xla.intersection(sources) - old.left_to_xla if x.kind is Kind.MAP}
    if not disputed and not newly_left:
        return None
    new = old._replace(left_to_xla=old.left_to_xla | newly_left)
    if repeated := old.cheap & {node.outputs[0] for node in disputed}:
        return new._replace(cheap=old.cheap - repeated)
    # Regions that reduce along different axes have the disputed nodes in common.
    return new._replace(barred=old.barred | disputed)


def _without_a_kernel(stage: Stage) -> list[Stage]:
    if isinstance(stage, KernelStage):
        return [XlaStage(region.nodes, Reason.TOO_FEW_LEAVES) for region in stage.work]
    return [stage]


def _without_unread_views(stages: list[Stage], graph: WorkGraph) -> list[Stage]:
    """Drops the broadcasts and slabs that only kernels wanted, since those read their sources."""
    uses, returned = Uses(stages), set(graph.outputs)

    def is_unread(stage: Stage) -> bool:
        is_a_view = isinstance(stage, XlaStage) and stage.work[0].has(Trait.READ_THROUGH)
        return is_a_view and not any(x in returned or uses.of(x) for x in stage.work[0].outputs)

    return [stage for stage in stages if not is_unread(stage)]


def _bytes_written_out(stages: list[Stage], graph: WorkGraph, placement: Placement) -> float:
    """Returns the size of the kernels' outputs that are not results of the graph."""
    returned = set(graph.outputs)
    return sum(
        prices.bytes_of(x.aval) / placement.shards_of(region.leaf)
        for region in regions_in(stages)
        for x in region.outputs
        if x not in returned
    )
