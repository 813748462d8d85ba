"""Puts the regions of each level that are worth it into kernels, twins together."""

import collections
from collections.abc import Hashable, Iterable, Set
from typing import Any, NamedTuple

from jax_cwise._compiler.leaves import cost
from jax_cwise._compiler.leaves.partition.depths import Level
from jax_cwise._compiler.leaves.shard import Placement
from jax_cwise._compiler.leaves.stages import KernelStage, Region, ScalarStage, Stage, XlaStage
from jax_cwise._compiler.leaves.work import Kind, Work
from jax_cwise._compiler.reasons import Reason
from jax_cwise._core import columns

_MOST_PROGRAMS = 8  # In one kernel, which takes as many registers as the neediest.


class _LaunchGroup(NamedTuple):
    """Regions of one group can share a launch."""

    reduces: bool
    # A replicated leaf may be the result of an all-reduce. If sharded leaves' totals waited for it,
    # XLA could not merge their all-reduce with that one.
    reduces_shards: bool


class Grouper(NamedTuple):
    model: cost.CostModel
    placement: Placement
    is_forced: bool
    barred: Set[Work]  # XLA must do these.

    def stages_of(self, levels: Iterable[Level]) -> list[Stage]:
        """Returns the stages in running order, given the levels from last to first."""
        stages: list[Stage] = []
        for level in levels:
            for stage in reversed([*_group_others(level.others), *self._group(level.regions)]):
                if isinstance(stage, KernelStage):
                    self.model.note_kernel(stage.work)
                else:
                    self.model.note_xla(stage.work)
                stages.append(stage)
        return stages[::-1]

    def _group(self, found: list[Region]) -> list[Stage]:
        stages: list[Stage] = []
        chosen: dict[_LaunchGroup, list[list[Region]]] = collections.defaultdict(list)
        likeness = ((region.program, self._group_of(region)) for region in found)
        for (_, group), indices in columns.groups(likeness).items():
            twins = [found[i] for i in indices]
            reasons = [self._why_left_alone(x) if twins[1:] else Reason.NO_TWIN for x in twins]
            if reasons.count(None) == 1 and not self.is_forced:
                reasons = [reason or Reason.TOO_FEW_LEAVES for reason in reasons]
            pairs = list(zip(twins, reasons, strict=True))
            stages += [XlaStage(region.nodes, reason) for region, reason in pairs if reason]
            if accepted := [region for region, reason in pairs if not reason]:
                chosen[group].append(accepted)

        for sets in chosen.values():
            for first in range(0, len(sets), _MOST_PROGRAMS):
                regions = columns.join(sets[first : first + _MOST_PROGRAMS])
                if self.is_forced or self.model.pays(regions):
                    replaced = list(map(self.model.launches_of_xla, regions))
                    stages.append(KernelStage(regions, replaced))
                else:
                    stages += [XlaStage(region.nodes, Reason.TOO_FEW_LEAVES) for region in regions]
        return stages

    def _group_of(self, region: Region) -> _LaunchGroup:
        reduces = bool(region.totals)
        return _LaunchGroup(reduces, reduces and self.placement.is_split(region.leaf))

    def _why_left_alone(self, region: Region) -> Reason | None:
        if not self.barred.isdisjoint(region.nodes):
            return Reason.FUSED_WITH_READERS
        if reason := self.placement.why_no_kernel(region):
            return reason
        if not region.fits_a_kernel():
            return Reason.TOO_MANY_OPERANDS
        return None if self.is_forced else self.model.why_left_to_xla(region)


def _group_others(nodes: list[Work]) -> list[ScalarStage | XlaStage]:
    def likeness(node: Work) -> Hashable:
        if node.kind is not Kind.SCALAR:
            return node
        avals: list[Any] = [atom.aval for atom in node.eqn.invars]
        types = tuple((aval.dtype, aval.manual_axis_type) for aval in avals)
        return node.eqn.primitive, tuple(node.eqn.params.items()), types

    def stage_of(alike: list[Work]) -> ScalarStage | XlaStage:
        reason = alike[0].reason or Reason.SCALAR_ARITHMETIC
        return ScalarStage(alike) if alike[0].kind is Kind.SCALAR else XlaStage(alike, reason)

    groups = columns.groups(map(likeness, nodes)).values()
    return [stage_of([nodes[i] for i in indices]) for indices in groups]
