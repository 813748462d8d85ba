"""Puts the regions of each level that are worth it into kernels, twins together."""

import collections
from collections.abc import Hashable, Iterable, Set
from typing import Any, NamedTuple

from jax_cwise._compiler.leaves import cost
from jax_cwise._compiler.leaves.partition.depths import Level
from jax_cwise._compiler.leaves.reasons import Reason
from jax_cwise._compiler.leaves.shard import Placement
from jax_cwise._compiler.leaves.stages import Kernel, Region, Scalars, Stage, Xla
from jax_cwise._compiler.leaves.work import Kind, Work
from jax_cwise._core import columns

_MOST_PROGRAMS = 8  # In one kernel, which takes as many registers as the neediest.


class _LaunchGroup(NamedTuple):
    """Regions of one group can share a launch."""

    reduces: bool
    # A replicated leaf may be the result of an all-reduce. If sharded leaves' totals waited for it,
    # XLA could not merge their all-reduce with that one.
    reduces_shards: bool


class Grouper(NamedTuple):
    model: cost.Model
    placement: Placement
    is_forced: bool
    barred: Set[Work]  # XLA must do these.

    def stages_of(self, levels: Iterable[Level]) -> list[Stage]:
        """The levels come from the program's end."""
        stages: list[Stage] = []
        for level in levels:
            for stage in reversed([*_group_others(level.others), *self._group(level.regions)]):
                if isinstance(stage, Kernel):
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
            stages += [Xla(region.nodes, reason) for region, reason in pairs if reason]
            if own := [region for region, reason in pairs if not reason]:
                chosen[group].append(own)

        for sets in chosen.values():
            for first in range(0, len(sets), _MOST_PROGRAMS):
                own = columns.join(sets[first : first + _MOST_PROGRAMS])
                if self.is_forced or self.model.pays(own):
                    stages.append(Kernel(own, list(map(self.model.launches_of_xla, own))))
                else:
                    stages += [Xla(region.nodes, Reason.TOO_FEW_LEAVES) for region in own]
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


def _group_others(nodes: list[Work]) -> list[Scalars | Xla]:
    def likeness(node: Work) -> Hashable:
        if node.kind is not Kind.SCALAR:
            return node
        avals: list[Any] = [atom.aval for atom in node.eqn.invars]
        types = tuple((aval.dtype, aval.manual_axis_type) for aval in avals)
        return node.eqn.primitive, tuple(node.eqn.params.items()), types

    def stage_of(own: list[Work]) -> Scalars | Xla:
        reason = own[0].reason or Reason.SCALAR_ARITHMETIC
        return Scalars(own) if own[0].kind is Kind.SCALAR else Xla(own, reason)

    return [
        stage_of([nodes[i] for i in own]) for own in columns.groups(map(likeness, nodes)).values()
    ]
