"""The steps in which a plan runs."""

from collections.abc import Sequence
from typing import NamedTuple

from jax_cwise._core import columns
from jax_cwise._fuse.codegen import patterns
from jax_cwise._fuse.planner.graph import Node
from jax_cwise._fuse.planner.regions import Region

SCALAR_ARITHMETIC = "is scalar arithmetic"

_TERMS_OF_A_BLOCK = 2048  # Either loop sums this many for each row or column in one launch.


class Kernel(NamedTuple):
    """Independent regions, in a few sets of twins."""

    regions: list[Region]
    replaced: list[int]  # The launches that XLA would spend on each.

    @property
    def twins(self) -> list[list[Region]]:
        likeness = ((region.program, region.kept is None) for region in self.regions)
        return [[self.regions[i] for i in own] for own in columns.groups(likeness).values()]

    @property
    def launches(self) -> int:
        return launches_for(self.regions)


class Scalars(NamedTuple):
    """Nodes that do the same to different scalars, and so can be one op on vectors."""

    nodes: list[Node]
    reason: str = SCALAR_ARITHMETIC


class Xla(NamedTuple):
    nodes: list[Node]
    reason: str


Stage = Kernel | Scalars | Xla


def launches_for(regions: Sequence[Region]) -> int:
    """Totals may take a second one, to combine what each block has found."""

    def needs_two(region: Region) -> bool:
        terms = region.leaf.aval.size
        return region.kept is None or terms // patterns.size_of(region.kept) > _TERMS_OF_A_BLOCK

    return 2 if any(region.totals and needs_two(region) for region in regions) else 1


def work_of(stage: Stage) -> Sequence[Region | Node]:
    return stage.regions if isinstance(stage, Kernel) else stage.nodes
