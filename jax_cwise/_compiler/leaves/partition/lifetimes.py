"""Which leaf each piece of work belongs to, and how much memory a leaf holds while kernels run."""

import collections
import dataclasses
from collections.abc import Sequence

from jax_cwise._compiler.ir.graph import Value
from jax_cwise._compiler.ir.primitives import Trait
from jax_cwise._compiler.leaves.shard import Placement
from jax_cwise._compiler.leaves.stages import Region, Stage
from jax_cwise._compiler.leaves.work import Kind, Work, WorkGraph
from jax_cwise._core import cost
from jax_cwise._core.op import Op


@dataclasses.dataclass(eq=False)
class Lineage:
    """The work that descends from one leaf. Stages are identified by their numbers."""

    kernels: list[int] = dataclasses.field(default_factory=list)
    # The stages that use each of its temporary arrays.
    uses: dict[Value, list[int]] = dataclasses.field(default_factory=dict)
    shards: int = 1

    @property
    def peak(self) -> float:
        """The most bytes that are alive on a device while one of its kernels runs."""

        def alive_in(stage: int) -> int:
            arrays = (x for x, stages in self.uses.items() if stages[0] <= stage <= stages[-1])
            return sum(cost.bytes_of(x.aval) for x in arrays)

        return max(map(alive_in, set(self.kernels)), default=0) / self.shards

    def start_in(self, graph: WorkGraph) -> int:
        """Returns the position at which the leaf's first temporary array is computed."""
        return min(node.position for node in graph.makers_of(self.uses))

    @property
    def end(self) -> int:
        """The last stage that uses one of its temporary arrays."""
        return max(stages[-1] for stages in self.uses.values())


def follow_leaves(
    stages: Sequence[Stage], graph: WorkGraph, placement: Placement
) -> dict[Region | Work, Lineage]:
    """Returns the leaf, if any, that each kernel's region and each of XLA's nodes works on.

    A leaf starts at a matrix product, which is how a gradient is made, or at a kernel's temporary.
    """
    temporaries = _freed_early(stages, graph)
    leaf_of: dict[Region | Work, Lineage] = {}
    owners: dict[Value, Lineage] = {}

    def owner_of(inputs: Sequence[Value]) -> Lineage | None:
        """Returns the first array's owner. Scalars count only if they all have the same one."""
        of_arrays = (owners[x] for x in inputs if x in owners and not x.is_scalar)
        of_all = {owners[x] for x in inputs if x in owners}
        return next(of_arrays, of_all.pop() if len(of_all) == 1 else None)

    def follow_region(region: Region, number: int) -> None:
        held = [x for x in region.arrays + region.outputs if x in temporaries]
        leaf = owner_of(region.arrays) or (Lineage() if held else owner_of(region.scalars))
        if leaf is not None:
            leaf_of[region], leaf.shards = leaf, placement.shards_of(region.leaf)
            leaf.kernels.append(number)
            owners.update(dict.fromkeys([*held, *region.outputs, *region.totals], leaf))
            for x in held:
                leaf.uses.setdefault(x, []).append(number)

    def follow_node(node: Work, number: int) -> None:
        if (leaf := Lineage() if node.has(Trait.PRODUCT) else owner_of(node.inputs)) is not None:
            leaf_of[node] = leaf
            owners.update(dict.fromkeys(node.outputs, leaf))
            leaf.uses.update({x: [] for x in node.outputs if x in temporaries and not x.is_scalar})
            for x in filter(leaf.uses.__contains__, node.inputs + node.outputs):
                leaf.uses[x].append(number)

    for number, stage in enumerate(stages):
        for work in stage.work:
            if isinstance(work, Region):
                follow_region(work, number)
            else:
                follow_node(work, number)
    return leaf_of


def _freed_early(stages: Sequence[Stage], graph: WorkGraph) -> set[Value]:
    """Returns the temporary arrays that XLA need not keep alive along with other leaves'.

    It must keep those that are needed both before and after work on all the leaves, as gradients
    are around their global norm, and those that one loop or call makes.
    """
    joins_before = graph.most_before(_joins_leaves)
    phases: dict[Value, set[int]] = collections.defaultdict(set)
    for work in (work for stage in stages for work in stage.work):
        nodes, written = (work.nodes, work.outputs) if isinstance(work, Region) else ([work], [])
        phase = max(map(joins_before.__getitem__, nodes))
        for x in work.inputs + written:
            phases[x].add(phase)
    made_alone = {node.outputs[0] for node in graph.makers_of(phases) if len(node.outputs) == 1}
    return {x for x in made_alone if len(phases[x]) == 1} - set(graph.outputs)


def _joins_leaves(node: Work) -> bool:
    return node.kind in (Kind.FOLD, Kind.STACK) or Op.of(node.eqn.primitive) is not None
