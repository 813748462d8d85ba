"""Splits kernels, so that they hold little more memory than XLA would, and compile quickly.

A kernel needs the arrays of all its leaves at once, where XLA can compute one gradient, apply it
and free it. So leaves go in batches, each with a bounded size of temporary arrays. A leaf is in the
same batch for as long as it has any, which lets XLA finish with one batch before the next.
"""

import collections
from collections.abc import Sequence

from jax_cwise._compiler.leaves.cost import gain_in_launches
from jax_cwise._compiler.leaves.partition.lifetimes import Lineage, follow_leaves
from jax_cwise._compiler.leaves.shard import Placement
from jax_cwise._compiler.leaves.stages import KernelStage, Region, Stage, Uses, XlaStage, kernels_in
from jax_cwise._compiler.leaves.work import Work, WorkGraph
from jax_cwise._compiler.reasons import Reason
from jax_cwise._core import columns, cost


def split(stages: list[Stage], graph: WorkGraph, placement: Placement) -> list[Stage]:
    if not kernels_in(stages):
        return stages
    leaf_of = follow_leaves(stages, graph, placement)
    numbers = _number_batches(list(dict.fromkeys(leaf_of.values())), graph)
    batch_of = {
        work: numbers[leaf]
        for number, stage in enumerate(stages)
        for work in stage.work
        if (leaf := leaf_of.get(work)) in numbers and leaf and number <= leaf.end
    }
    if batch_of:
        _add_suppliers(stages, batch_of)

    def batches_in(stage: Stage) -> dict[int | None, list[int]]:
        # XLA's nodes depend on each other, and it orders them anyway.
        if isinstance(stage, XlaStage):
            return {None: list(range(len(stage.work)))}
        return columns.groups(map(batch_of.get, stage.work))

    parts = [(n, _part_of(x, indices)) for x in stages for n, indices in batches_in(x).items()]
    # A batch keeps all of its kernels or none, since they may share values that they each compute.
    gains: dict[int | None, float] = collections.defaultdict(float)
    for batch, part in parts:
        if isinstance(part, KernelStage):
            gains[batch] += gain_in_launches(part)

    result: list[Stage] = []
    in_packs = {x.value for x in (*graph.packs.unpacked, *graph.packs.packed)}
    for batch, part in parts:
        if not isinstance(part, KernelStage):
            result.append(part)
        elif batch is not None and gains[batch] < 0 and not graph.setting.is_forced:
            result += [XlaStage(region.nodes, Reason.TOO_MUCH_MEMORY) for region in part.work]
        elif all(in_packs.issuperset(x.arrays + x.outputs) for x in part.work):
            # XLA sees only the packs, so the number of leaves costs it nothing.
            result.append(part)
        else:
            result += [_part_of(part, x) for x in cost.for_each_call(range(len(part.work)))]
    return result


def _part_of(stage: Stage, indices: Sequence[int]) -> Stage:
    if isinstance(stage, KernelStage):
        return KernelStage([stage.work[i] for i in indices], [stage.replaced[i] for i in indices])
    return stage._replace(work=[stage.work[i] for i in indices])


def _number_batches(leaves: Sequence[Lineage], graph: WorkGraph) -> dict[Lineage, int]:
    """Returns the number of each leaf's batch, or nothing if one batch can hold them all."""
    peaks = {leaf: peak for leaf in leaves if (peak := leaf.peak)}
    if sum(peaks.values()) <= cost.MOST_HELD_BYTES:
        return {}
    batch_of, batch, held = {}, 0, 0.0
    for position, leaf in enumerate(sorted(peaks, key=lambda leaf: leaf.start_in(graph)), 1):
        if peaks[leaf] > cost.MOST_HELD_BYTES:
            batch_of[leaf] = -position  # A batch to itself. The current batch stays open.
            continue
        if held + peaks[leaf] > cost.MOST_HELD_BYTES:
            batch, held = batch + 1, 0.0
        batch_of[leaf], held = batch, held + peaks[leaf]
    return batch_of


def _add_suppliers(stages: Sequence[Stage], batch_of: dict[Region | Work, int]) -> None:
    """Adds to a batch the work that only it needs, such as the norms of its parameters.

    Batches that read one vector of all the norms would be fused by XLA, and so run together.
    """
    uses = Uses(stages)
    for work in reversed([work for stage in stages for work in stage.work]):
        results = work.outputs + (work.totals if isinstance(work, Region) else [])
        batches = {batch_of.get(use.reader) for x in results for use in uses.of(x)}
        if len(batches) == 1 and (only := batches.pop()) is not None:
            batch_of.setdefault(work, only)
