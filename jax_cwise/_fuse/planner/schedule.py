"""The stages of a plan: each level's twin regions as kernels, and the rest left to XLA."""

import collections
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from jax_cwise._core import columns, cost
from jax_cwise._fuse.planner import accesses, batches, folds, levels, regions, savings, scalars
from jax_cwise._fuse.planner.graph import Graph, Kind, Node
from jax_cwise._fuse.planner.placement import Placement
from jax_cwise._fuse.planner.regions import Region
from jax_cwise._fuse.planner.setting import Setting
from jax_cwise._fuse.planner.stages import SCALAR_ARITHMETIC, Kernel, Scalars, Stage, Xla, work_of

NO_TWIN = "is done to one leaf only"
TOO_LARGE = "is in a region too large for a kernel"

_MOST_PROGRAMS = 8  # In one kernel, which takes as many registers as the neediest.


def make(graph: Graph, setting: Setting, placement: Placement) -> list[Stage]:
    if setting.implementation == "xla":
        return [Xla(graph.nodes, "has implementation='xla'")]
    if setting.implementation is None:
        savings.leave_accumulations_to_xla(graph)
    graph = folds.merge_chains(graph)
    cheap, casts = regions.cheap_values(graph), savings.casts_of_weights(graph)
    depths, is_forced = levels.depths_of(graph, cheap, casts), setting.implementation == "cuda"
    left_to_xla: set[Node] = set()
    barred: set[Node] = set()

    def schedule() -> list[Stage]:
        model = savings.Model(graph, depths, setting.in_a_loop, left_to_xla, casts)
        grouper = _Grouper(model, placement, is_forced, barred)
        return grouper.stages_of(levels.from_the_end(graph, depths, cheap))

    stages = schedule()
    # Computing a value again from several arrays takes longer, so it has to save much memory.
    if _bytes_written_out(stages, graph, placement) > cost.MOST_HELD_BYTES:
        cheap = regions.cheap_values(graph, regions.lasting_arrays(graph, setting))
        stages = schedule()

    while True:  # Each round only shrinks `cheap` and grows the other sets, so this ends.
        stages = batches.split(stages, graph, placement, is_forced)
        in_kernels = {node for region in _in_kernels(stages) for node in region.nodes}
        in_xla = {node for s in stages if not isinstance(s, Kernel) for node in s.nodes}
        # If a kernel and XLA each rounded `y` in their own way, `y == y.max()` could be all false.
        disputed = {node for node in in_kernels & in_xla if node.may_round}
        sources = {x.node for region in _in_kernels(stages) for x in region.arrays}
        news = {node for node in in_xla & sources if node.kind is Kind.MAP} - left_to_xla
        if not disputed and not news:
            break
        if repeated := cheap.intersection(node.outputs[0] for node in disputed):
            cheap -= repeated
        else:  # Regions that reduce along different axes have them in common.
            barred |= disputed
        left_to_xla |= news
        stages = schedule()

    kernels = [stage for stage in stages if isinstance(stage, Kernel)]
    if not is_forced and savings.is_lost_beside_loops(kernels, graph):
        stages = columns.join(map(_without_a_kernel, stages))
    stages = _without_unread_views(stages, graph)
    return scalars.gather(stages, graph) if setting.is_unsharded else stages


def _without_a_kernel(stage: Stage) -> list[Stage]:
    if isinstance(stage, Kernel):
        return [Xla(region.nodes, savings.TOO_FEW) for region in stage.regions]
    return [stage]


def _without_unread_views(stages: list[Stage], graph: Graph) -> list[Stage]:
    """Drops the broadcasts and rows that only kernels wanted, since those read their sources."""
    read = {
        *graph.outputs,
        *(x for stage in stages for work in work_of(stage) for x in work.inputs),
    }

    def is_unread(stage: Stage) -> bool:
        is_a_view = isinstance(stage, Xla) and stage.nodes[0].name in accesses.VIEWS
        return is_a_view and read.isdisjoint(work_of(stage)[0].outputs)

    return [stage for stage in stages if not is_unread(stage)]


def _in_kernels(stages: list[Stage]) -> list[Region]:
    return [region for stage in stages if isinstance(stage, Kernel) for region in stage.regions]


def _bytes_written_out(stages: list[Stage], graph: Graph, placement: Placement) -> float:
    """The size of the kernels' outputs that are not results."""
    returned = set(graph.outputs)
    return sum(
        cost.bytes_of(x.aval) / placement.shards_of(region)
        for region in _in_kernels(stages)
        for x in region.outputs
        if x not in returned
    )


class _Grouper(NamedTuple):
    model: savings.Model
    placement: Placement
    is_forced: bool
    barred: set[Node]  # Work that XLA must do.

    def stages_of(self, found: Iterable[levels.Level]) -> list[Stage]:
        stages: list[Stage] = []
        for level in found:
            for stage in reversed([*_group_others(level.others), *self._group(level.regions)]):
                if isinstance(stage, Kernel):
                    self.model.note_kernel(stage.regions)
                else:
                    self.model.note_xla(stage.nodes)
                stages.append(stage)
        return stages[::-1]

    def _group(self, found: list[Region]) -> list[Stage]:
        stages: list[Stage] = []
        chosen: dict[Hashable, list[list[Region]]] = collections.defaultdict(list)
        for (_, kind), indices in columns.groups((x.program, self._kind(x)) for x in found).items():
            twins = [found[i] for i in indices]
            reasons = [self._why_left_alone(region) if twins[1:] else NO_TWIN for region in twins]
            if reasons.count(None) == 1 and not self.is_forced:
                reasons = [reason or savings.TOO_FEW for reason in reasons]
            pairs = list(zip(twins, reasons, strict=True))
            stages += [Xla(region.nodes, reason) for region, reason in pairs if reason]
            if own := [region for region, reason in pairs if not reason]:
                chosen[kind].append(own)

        for sets in chosen.values():
            for first in range(0, len(sets), _MOST_PROGRAMS):
                own = columns.join(sets[first : first + _MOST_PROGRAMS])
                if self.is_forced or self.model.pays(own):
                    stages.append(Kernel(own, list(map(self.model.launches_of_xla, own))))
                else:
                    stages += [Xla(region.nodes, savings.TOO_FEW) for region in own]
        return stages

    def _kind(self, region: Region) -> Hashable:
        """Regions of one kind can share a launch."""
        # A replicated leaf may be the result of an all-reduce. If sharded leaves' totals waited
        # for it, XLA could not merge their all-reduce with that one.
        is_split = any(self.placement.axes_of_region(region) or ())
        return (True, is_split) if region.totals else (False, False)

    def _why_left_alone(self, region: Region) -> str | None:
        if not self.barred.isdisjoint(region.nodes):
            return savings.FUSED_WITH_READERS
        if reason := self.placement.why_no_kernel(region):
            return reason
        if not region.fits_a_kernel():
            return TOO_LARGE
        return None if self.is_forced else self.model.why_left_to_xla(region)


def _group_others(nodes: list[Node]) -> list[Scalars | Xla]:
    def likeness(node: Node) -> Hashable:
        if node.kind is not Kind.SCALAR:
            return node
        avals: list[Any] = [atom.aval for atom in node.eqn.invars]
        types = tuple((aval.dtype, aval.manual_axis_type) for aval in avals)
        return node.eqn.primitive, tuple(node.eqn.params.items()), types

    twins = [
        [nodes[i] for i in indices] for indices in columns.groups(map(likeness, nodes)).values()
    ]
    return [
        Scalars(own) if own[0].kind is Kind.SCALAR else Xla(own, own[0].reason or SCALAR_ARITHMETIC)
        for own in twins
    ]
