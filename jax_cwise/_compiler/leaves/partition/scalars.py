"""Puts the scalar arithmetic between two passes over the leaves into a kernel of one block.

XLA takes several launches to finish a norm, count the step and follow a schedule. This kernel also
combines the partial totals of the pass before it, which then needs no second launch of its own.
"""

import functools
from collections.abc import Iterable, Sequence

from jax_cwise._compiler.ir.graph import Value, literal, reachable
from jax_cwise._compiler.ir.primitives import REDUCTION_OF
from jax_cwise._compiler.leaves.codegen.program import Total
from jax_cwise._compiler.leaves.partition.programs import ProgramWriter
from jax_cwise._compiler.leaves.partition.regions import with_few_scalars
from jax_cwise._compiler.leaves.stages import (
    Folded,
    KernelStage,
    Region,
    ScalarStage,
    Stage,
    Uses,
    kernels_in,
)
from jax_cwise._compiler.leaves.work import Kind, Read, Work, WorkGraph
from jax_cwise._core import dtypes

# More scalars of a kind belong to the leaves, and are better off as a vector.
_FEW = 4
_MOST_STEPS = 300
# XLA computes fewer in one launch, often along with other work.
_LEAST_OUTPUTS = 3


def gather(stages: Sequence[Stage], graph: WorkGraph) -> list[Stage]:
    if not kernels_in(stages):
        return list(stages)
    gatherer = _Gatherer(stages, graph)
    added: dict[int, Region] = {}
    for number, stage in enumerate(stages):
        if isinstance(stage, KernelStage):
            wanted = graph.makers_of(x for region in stage.work for x in region.scalars)
            added |= gatherer.claim(wanted, number)
    for number, stage in enumerate(stages):
        if not isinstance(stage, KernelStage):
            added |= gatherer.claim((x for x in stage.work if x.kind is Kind.FOLD), number)

    result: list[Stage] = []
    for number, stage in enumerate(stages):
        if number in added:
            result.append(KernelStage([added[number]], [len(added[number].outputs)]))
        if isinstance(stage, KernelStage):
            result.append(stage)
        elif nodes := [node for node in stage.work if node not in gatherer.claimed]:
            result.append(stage._replace(work=nodes))
    return result


def _continues(fold: Work, total: Work) -> bool:
    """Returns whether both reduce alike. The largest of some sums is not that of their parts."""
    return total.name == REDUCTION_OF[fold.name]


class _Gatherer:
    def __init__(self, stages: Sequence[Stage], graph: WorkGraph) -> None:
        self._graph, self._uses, self._returned = graph, Uses(stages), set(graph.outputs)
        self._free: set[Work] = set()
        self.claimed: dict[Region | Work, int] = {}  # The stage of each node that is claimed.
        # For a leaf's total, all those that a kernel writes to the same vector.
        self._columns: dict[Value, tuple[Value, ...]] = {}
        for stage in stages:
            if isinstance(stage, KernelStage):
                for twins in stage.twins:
                    for column in zip(*(region.totals for region in twins), strict=True):
                        self._columns.update(dict.fromkeys(column, column))
            elif stage.work[0].kind is Kind.FOLD or (
                isinstance(stage, ScalarStage) and len(stage.work) <= _FEW
            ):
                self._free.update(stage.work)

    def claim(self, wanted: Iterable[Work], stage: int) -> dict[int, Region]:
        """Returns a region that computes the nodes just before a stage, if that saves a launch."""
        sources = self._with_sources([node for node in wanted if node in self._free])
        nodes = self._unread_before(stage, sources)
        nodes = self._unread_before(stage, self._with_dependants(nodes))
        if not 0 < len(nodes) <= _MOST_STEPS:
            return {}
        in_order = sorted(nodes, key=lambda node: node.position)
        region = with_few_scalars(functools.partial(self._describe, in_order))
        finishes_totals = any(fold.may_be_partial for fold in region.folds.values())
        saves_a_launch = finishes_totals or len(region.outputs) >= _LEAST_OUTPUTS
        if not (saves_a_launch and region.program.fits_a_kernel()):
            return {}
        self._free -= nodes
        self.claimed.update(dict.fromkeys(nodes, stage))
        return {stage: region}

    def _readers_of(self, x: Value) -> list[Region | Work]:
        return [use.reader for use in self._uses.of(x)]

    def _with_sources(self, wanted: list[Work]) -> set[Work]:
        def sources(node: Work) -> set[Work]:
            return self._free.intersection(self._graph.makers_of(self._operands_of(node)[0]))

        return set(reachable(wanted, sources))

    def _unread_before(self, stage: int, found: set[Work]) -> set[Work]:
        """Returns the nodes whose results nothing reads before the stage."""
        nodes: set[Work] = set()
        for node in sorted(found, key=lambda node: node.position, reverse=True):
            uses = (use for use in self._uses.of(node.outputs[0]) if use.reader not in nodes)
            if all(self.claimed.get(use.reader, use.stage) >= stage for use in uses):
                nodes.add(node)
        return nodes

    def _with_dependants(self, nodes: set[Work]) -> set[Work]:
        """Adds the nodes that need no further operand, such as the next step's count."""
        operands = (x for node in nodes for x in self._operands_of(node)[0])
        known = [*operands, *(node.outputs[0] for node in nodes)]
        at_hand = set(known)
        for x in known:  # It grows as we go.
            for node in self._readers_of(x) if literal(x) is None else ():
                if not isinstance(node, Work) or node not in self._free or node in nodes:
                    continue
                is_ready = all(y in at_hand or literal(y) is not None for y in node.inputs)
                if is_ready and node.kind is Kind.SCALAR:
                    nodes.add(node)
                    at_hand.update(node.outputs)
                    known += node.outputs
        return nodes

    def _operands_of(self, node: Work) -> tuple[list[Value], list[Folded]]:
        """Returns the operands that are read singly, and the vectors that hold a fold's others."""
        if node.kind is not Kind.FOLD:
            return node.inputs, []
        dtype = node.outputs[0].aval.dtype
        unshared = {x for x in node.inputs if self._readers_of(x) == [node]} - self._returned
        columns = {id(x): x for x in filter(None, map(self._columns.get, node.inputs))}.values()
        whole = [column for column in columns if unshared.issuperset(column)]
        is_wide = dtypes.wide(dtype) == dtype
        folds = [Folded(x, is_wide and _continues(node, self._graph.makers[x[0]])) for x in whole]
        folded = {x for column in whole for x in column}
        rest = [x for x in node.inputs if x not in folded]
        return (rest, folds) if len(rest) <= _FEW else ([], [*folds, Folded(rest, False)])

    def _describe(self, nodes: list[Work], merges_literals: bool) -> Region:
        """Scalars that vary are arrays of one element here, so that outputs can replace them."""
        folds: dict[Value, Folded] = {}
        totals: list[Total] = []
        writer = ProgramWriter(lambda x: x in folds or literal(x) is not None, merges_literals)
        for node in nodes:
            (result,), (single, vectors) = node.outputs, self._operands_of(node)
            operands = [writer.name(Read(x)) for x in single]
            for vector in vectors:
                folds[stand_in := Value(result.aval)] = vector
                operands.append(writer.name(Read(stand_in)))
                totals.append(Total(REDUCTION_OF[node.name], operands[-1], result.aval.dtype))
            if node.kind is Kind.FOLD:
                name = operands[0]
                for operand in operands[1:]:
                    name = writer.step(node, [name, operand])
            else:
                name = writer.step(node, operands)
            writer.define(result, name)

        members = set(nodes)
        results = (node.outputs[0] for node in nodes)
        outputs = [x for x in results if x in self._returned or {*self._readers_of(x)} - members]
        program = writer.program(map(Read, outputs))._replace(folds=tuple(totals))
        leaf = nodes[-1].outputs[0]
        return Region(program, nodes, leaf, writer.arrays, writer.scalars, outputs, folds=folds)
