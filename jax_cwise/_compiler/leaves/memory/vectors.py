"""Scalars that are held as one vector: the leaves' totals, and many alike results in a loop."""

from collections.abc import Iterator, Sequence, Set

from jax_cwise._compiler.ir.graph import Value
from jax_cwise._compiler.ir.setting import Setting
from jax_cwise._compiler.leaves.codegen.program import Program
from jax_cwise._compiler.leaves.stages import Kernel, Region, Scalars, Stage, Xla
from jax_cwise._core import columns, cost


def keep_scalars_together(
    stages: Sequence[Stage], results: Sequence[Value], setting: Setting
) -> list[Stage]:
    """Leaves as `Scalars` the work on such vectors, and adds kernels that take results out."""
    elements: set[Value] = set()
    kept: list[Stage] = []
    returned = set(results)
    for stage in stages:
        if isinstance(stage, Kernel):
            elements.update(
                x for region in stage.work if region.kept is None for x in region.totals
            )
        elif isinstance(stage, Scalars):
            reads_a_vector = any(x in elements for node in stage.work for x in node.inputs)
            if (stage.work[1:] and reads_a_vector) or _starts_a_vector(stage, returned, setting):
                elements.update(node.outputs[0] for node in stage.work)
            else:
                stage = Xla(*stage)
        kept.append(stage)
    return [*kept, *_taking_out([x for x in dict.fromkeys(results) if x in elements])]


def _starts_a_vector(stage: Scalars, returned: Set[Value], setting: Setting) -> bool:
    """XLA gives each scalar result a launch in every pass, and a sampler's state has dozens."""
    results = sum(node.outputs[0] in returned for node in stage.work)
    return setting.in_a_loop and setting.is_unsharded and results >= cost.LEAST_LEAVES


def _taking_out(elements: list[Value]) -> Iterator[Kernel]:
    """XLA would spend a launch on each."""
    for dtype, indices in columns.groups(x.aval.dtype for x in elements).items():
        values, fill = [elements[i] for i in indices], Program.filling(dtype)
        for own in cost.for_each_call(values) if len(values) > cost.FEW_COPIES else ():
            yield Kernel([Region(fill, [], x, [], [x], [x]) for x in own], [1] * len(own))
