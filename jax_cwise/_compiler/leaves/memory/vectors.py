"""Scalars that are held as one vector: the leaves' totals, and many alike results in a loop."""

from collections.abc import Iterator, Sequence, Set

from jax_cwise._compiler.ir.graph import Value
from jax_cwise._compiler.ir.setting import Setting
from jax_cwise._compiler.leaves.codegen.program import LeafProgram
from jax_cwise._compiler.leaves.stages import KernelStage, Region, ScalarStage, Stage, XlaStage
from jax_cwise._core import columns, cost


def keep_scalars_together(
    stages: Sequence[Stage], results: Sequence[Value], setting: Setting
) -> list[Stage]:
    """Keeps the work on such vectors vectorised, and adds kernels that extract the results."""
    elements: set[Value] = set()
    kept: list[Stage] = []
    returned = set(results)
    for stage in stages:
        if isinstance(stage, KernelStage):
            elements.update(y for x in stage.work if x.kept is None for y in x.totals)
        elif isinstance(stage, ScalarStage):
            reads_a_vector = any(x in elements for node in stage.work for x in node.inputs)
            if (stage.work[1:] and reads_a_vector) or _starts_a_vector(stage, returned, setting):
                elements.update(node.outputs[0] for node in stage.work)
            else:
                stage = XlaStage(*stage)
        kept.append(stage)
    return [*kept, *_taking_out([x for x in dict.fromkeys(results) if x in elements])]


def _starts_a_vector(stage: ScalarStage, returned: Set[Value], setting: Setting) -> bool:
    """Returns whether a loop has many such results, each of which costs XLA a launch."""
    results = sum(node.outputs[0] in returned for node in stage.work)
    return setting.in_a_loop and setting.is_unsharded and results >= cost.LEAST_LEAVES


def _taking_out(elements: list[Value]) -> Iterator[KernelStage]:
    """Yields kernels that extract the elements, since XLA would spend a launch on each."""
    for dtype, indices in columns.groups(x.aval.dtype for x in elements).items():
        values, fill = [elements[i] for i in indices], LeafProgram.filling(dtype)
        for batch in cost.for_each_call(values) if len(values) > cost.FEW_COPIES else ():
            yield KernelStage([Region(fill, [], x, [], [x], [x]) for x in batch], [1] * len(batch))
