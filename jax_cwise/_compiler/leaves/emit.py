"""The last pass: stages become the steps of a plan, and each kernel gets its source."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np

from jax_cwise._compiler import plan
from jax_cwise._compiler.ir.graph import Body, Graph, Jaxpr, Node, Value, literal
from jax_cwise._compiler.ir.primitives import loop_p
from jax_cwise._compiler.ir.refusal import Refusals
from jax_cwise._compiler.ir.setting import Axes
from jax_cwise._compiler.kernel.target import Target
from jax_cwise._compiler.leaves import codegen, cost
from jax_cwise._compiler.leaves.codegen import call
from jax_cwise._compiler.leaves.memory import MemoryPlan
from jax_cwise._compiler.leaves.shard import Placement
from jax_cwise._compiler.leaves.stages import (
    Folded,
    KernelStage,
    Region,
    ScalarStage,
    partial_totals_in,
)
from jax_cwise._compiler.leaves.work import Kind, Read, Work, WorkGraph
from jax_cwise._compiler.plan import (
    Form,
    KernelStep,
    LoopStep,
    Operand,
    Plan,
    Step,
    Totals,
    XlaStep,
)
from jax_cwise._compiler.reasons import Reason
from jax_cwise._core import columns

_FORMS = {Kind.SCALAR: Form.ON_SCALARS, Kind.STACK: Form.STACK, Kind.FOLD: Form.FOLD}


def emit(
    jaxpr: Jaxpr,
    target: Target,
    imported: Graph[Node],
    graph: WorkGraph,
    placement: Placement,
    memory: MemoryPlan,
    plan_body: Callable[[Work, Body], Plan],
    refusals: Refusals,
) -> Plan:
    vectors = {pack: x or _vector(pack.dtype, pack.size) for pack, x in graph.packs.starts.items()}
    zeros = [x for pack, x in vectors.items() if graph.packs.starts[pack] is None]
    kernels, returned = _Kernels(placement, memory, vectors), set(graph.outputs)

    def steps() -> Iterator[Step]:
        for stage in memory.stages:
            if isinstance(stage, KernelStage):
                yield kernels.step_of(stage)
            elif isinstance(stage, ScalarStage):
                yield XlaStep(Form.ON_VECTORS, stage.work, stage.reason)
            else:
                yield from (step_of(node, stage.reason) for node in stage.work)

    def step_of(node: Work, reason: Reason) -> Step:
        if node.eqn.primitive is loop_p:
            return LoopStep(node.eqn.params["plan"], [node])
        bodies = [plan_body(node, body) for body in node.bodies]
        form, time = _FORMS.get(node.kind, Form.AS_TRACED), cost.time_of(node, returned)
        refusal = refusals.get(node.bodies[0].graph) if node.bodies else None
        return XlaStep(form, [node], reason, bodies, time, refusal)

    return Plan(
        jaxpr,
        graph.setting,
        target,
        imported,
        zeros,
        list(steps()),
        [vectors[graph.packs.ends[x]] if x in graph.packs.ends else x for x in graph.results],
        changes_nodes=graph.changes_nodes or bool(vectors),
        names={x: argument.name for x, argument in graph.arguments.items()},
        overwritten=list(memory.taken.values()),
        copied=list(memory.copied.values()),
    )


class _Kernels:
    """Describes kernels to the code generator, which knows nothing of graphs, in their order."""

    def __init__(
        self, placement: Placement, memory: MemoryPlan, vectors: dict[call.Pack, Value]
    ) -> None:
        """`vectors` maps each pack to its latest value, and is updated after each kernel."""
        self._placement, self._taken, self._vectors = placement, memory.taken, vectors
        self._partial_totals = partial_totals_in(memory.stages)
        self._vector_of: dict[Value, Value] = {}  # For a leaf's total.

    def step_of(self, kernel: KernelStage) -> KernelStep:
        sets = kernel.twins
        described = list(map(self._twins, sets))
        operands = [
            self._scalar([region.scalars[k] for region in regions], regions[0].folds)
            for twins, regions in zip(described, sets, strict=True)
            for k in twins.passed
        ]
        outputs: dict[Value, Axes] = {}
        for region in columns.join(sets):
            axes = self._placement.axes_of(region.leaf) or ()
            # A leaf's whole arrays get one shape, as a result only reuses a buffer of its shape.
            reads = (x for k, x in enumerate(region.reads) if k not in region.read_at)
            aval = region.leaf.aval
            operands += [Operand([x.source], aval if x.is_whole else None, axes) for x in reads]
            operands += [Operand([x]) for x in region.updated.values()]
            written = [x for k, x in enumerate(region.outputs) if k not in region.written_at]
            totals = region.totals if region.kept is not None else []
            outputs |= dict.fromkeys(written + totals, axes)
        for pack in call.packs_of(described):
            operands.append(Operand([self._vectors[pack]]))
            if pack.is_written:
                self._vectors[pack] = _vector(pack.dtype, pack.size)
                outputs[self._vectors[pack]] = ()

        return KernelStep(
            codegen.generate(described),
            operands,
            [
                totals
                for regions in sets
                if regions[0].kept is None
                for totals in self._totals(regions)
            ],
            outputs,
            [node for region in kernel.work for node in region.nodes],
            list(map(_summary, sets)),
            sum(kernel.replaced),
            cost.time_of_kernel(kernel),
        )

    def _twins(self, regions: list[Region]) -> call.Twins:
        scalars = list(enumerate(zip(*(region.scalars for region in regions), strict=True)))
        constants = {k: x for k, values in scalars if (x := _common_literal(values)) is not None}
        per_leaf = {k for k, values in scalars if k not in constants and len(set(values)) > 1}
        totals = [x for region in regions for x in region.totals]
        unfinished = bool(totals) and self._partial_totals.issuperset(totals)
        leaves = list(map(self._leaf, regions))
        return call.Twins(regions[0].program, leaves, constants, per_leaf, unfinished)

    def _leaf(self, region: Region) -> call.Leaf:
        replaced = {
            position: region.reads.index(Read(self._taken[x]))
            for position, x in enumerate(region.outputs)
            if x in self._taken and x not in region.updated and position not in region.written_at
        }
        histories = [*(read.source for read in region.reads if read.slab), *region.updated.values()]
        return call.Leaf(
            self._placement.shape_of_a_shard(region.leaf),
            [read.pattern for read in region.reads],
            region.kept,
            [x.aval.size // region.leaf.aval.size for x in histories],
            {output: array for output, array in replaced.items() if array not in region.read_at},
            region.read_at,
            region.written_at,
        )

    def _scalar(self, values: Sequence[Value], folds: Mapping[Value, Folded]) -> Operand:
        """Returns a scalar that all leaves share, one for each leaf, or the vector of a fold."""
        if (fold := folds.get(values[0])) is None:
            return Operand(values, is_stacked=True) if len(set(values)) > 1 else Operand(values[:1])
        if fold.may_be_partial:
            return Operand([self._vector_of[fold.values[0]]])
        return Operand(fold.values, is_stacked=True)

    def _totals(self, regions: list[Region]) -> Iterator[Totals]:
        axes = [self._placement.axes_of(region.leaf) or () for region in regions]
        for k, total in enumerate(regions[0].program.totals):
            elements, vector = [x.totals[k] for x in regions], _vector(total.dtype, len(regions))
            self._vector_of |= dict.fromkeys(elements, vector)
            yield Totals(vector, elements, total.reduction, axes)


def _vector(dtype: np.dtype, size: int) -> Value:
    return Value(jax.core.ShapedArray((size,), dtype))


def _summary(regions: list[Region]) -> plan.TwinSummary:
    leaves, program = [[x.leaf, *x.whole_arrays] for x in regions], regions[0].program
    return plan.TwinSummary(regions[0].nodes, leaves, len(program.arrays), len(program.outputs))


def _common_literal(values: Sequence[Value]) -> np.ndarray | None:
    known = list(map(literal, values))
    bits = {None if x is None else x.tobytes() for x in known}
    return known[0] if len(bits) == 1 else None
