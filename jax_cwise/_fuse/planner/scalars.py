"""Puts the scalar arithmetic between two passes over the leaves into a kernel of one block.

XLA takes several launches to finish a norm, count the step and follow a schedule. This kernel also
combines the partial totals of the pass before it, which then needs no second launch of its own.
"""

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import Any

from jax_cwise._core import dtypes
from jax_cwise._fuse.codegen.expressions import REDUCTION_OF
from jax_cwise._fuse.codegen.program import Total
from jax_cwise._fuse.planner.graph import Graph, Kind, Node, Read, Value, literal, reachable
from jax_cwise._fuse.planner.naming import ProgramWriter
from jax_cwise._fuse.planner.regions import Folded, Region, with_few_scalars
from jax_cwise._fuse.planner.stages import Kernel, Scalars, Stage, work_of

# More scalars of a kind belong to the leaves, and are better off as a vector.
_FEW = 4
_MOST_STEPS = 300
# XLA computes fewer in one launch, often along with other work.
_LEAST_OUTPUTS = 3


def gather(stages: Sequence[Stage], graph: Graph) -> list[Stage]:
    if not any(isinstance(stage, Kernel) for stage in stages):
        return list(stages)
    gatherer = _Gatherer(stages, graph)
    added: dict[int, Region] = {}
    for number, stage in enumerate(stages):
        if isinstance(stage, Kernel):
            wanted = {x.node: None for region in stage.regions for x in region.scalars}
            added |= gatherer.claim(wanted, number)
    for number, stage in enumerate(stages):
        if not isinstance(stage, Kernel):
            added |= gatherer.claim((x for x in stage.nodes if x.kind is Kind.FOLD), number)

    result: list[Stage] = []
    for number, stage in enumerate(stages):
        if number in added:
            result.append(Kernel([added[number]], [len(added[number].outputs)]))
        if isinstance(stage, Kernel):
            result.append(stage)
        elif nodes := [node for node in stage.nodes if node not in gatherer.claimed]:
            result.append(stage._replace(nodes=nodes))
    return result


def partial_totals(kernels: Iterable[Kernel]) -> set[Value]:
    """The totals of leaves that are only ever folded together, and so need not be finished."""
    folds = (x for kernel in kernels for region in kernel.regions for x in region.folds.values())
    return {x for fold in folds if fold.may_be_partial for x in fold.values}


def _continues(fold: Node, total: Value) -> bool:
    """Whether both reduce alike. The largest of several sums is not the largest of their parts."""
    return total.node is not None and total.node.name == REDUCTION_OF[fold.name]


class _Gatherer:
    def __init__(self, stages: Sequence[Stage], graph: Graph) -> None:
        self.claimed: set[Node] = set()
        self._returned = set(graph.outputs)
        self._free: set[Node] = set()
        self._stage_of: dict[Region | Node, int] = {}
        self._readers: dict[Value, list[Region | Node]] = collections.defaultdict(list)
        # For a leaf's total, all those that a kernel writes to the same vector.
        self._columns: dict[Value, tuple[Value, ...]] = {}
        for number, stage in enumerate(stages):
            for work in work_of(stage):
                self._stage_of.setdefault(work, number)  # XLA may do a cheap node in several.
                for x in work.inputs:
                    self._readers[x].append(work)
            if isinstance(stage, Kernel):
                for twins in stage.twins:
                    for column in zip(*(region.totals for region in twins), strict=True):
                        self._columns.update(dict.fromkeys(column, column))
            elif stage.nodes[0].kind is Kind.FOLD or (
                isinstance(stage, Scalars) and len(stage.nodes) <= _FEW
            ):
                self._free.update(stage.nodes)

    def claim(self, wanted: Iterable[Node | None], stage: int) -> dict[int, Region]:
        """The region that computes these nodes just before a stage, if that saves a launch."""
        sources = self._with_sources([node for node in wanted if node in self._free])
        nodes = self._unread_before(stage, sources)
        nodes = self._unread_before(stage, self._with_dependants(nodes))
        if not 0 < len(nodes) <= _MOST_STEPS:
            return {}
        in_order = sorted(nodes, key=lambda node: node.position)
        region = with_few_scalars(functools.partial(self._describe, in_order))
        finishes_totals = any(fold.may_be_partial for fold in region.folds.values())
        if not region.program.fits_a_kernel() or not (
            finishes_totals or len(region.outputs) >= _LEAST_OUTPUTS
        ):
            return {}
        self.claimed |= nodes
        self._free -= nodes
        self._stage_of.update(dict.fromkeys(nodes, stage))
        return {stage: region}

    def _with_sources(self, wanted: list[Any]) -> set[Node]:
        def sources(node: Node) -> set[Node]:
            return self._free.intersection(x.node for x in self._operands_of(node)[0])

        return set(reachable(wanted, sources))

    def _unread_before(self, stage: int, found: set[Node]) -> set[Node]:
        """Those of the nodes that can wait until the stage."""
        nodes: set[Node] = set()
        for node in sorted(found, key=lambda node: node.position, reverse=True):
            readers = self._readers[node.outputs[0]]
            if all(reader in nodes or self._stage_of[reader] >= stage for reader in readers):
                nodes.add(node)
        return nodes

    def _with_dependants(self, nodes: set[Node]) -> set[Node]:
        """Adds what takes nothing else to compute, such as the next step's count."""
        operands = (x for node in nodes for x in self._operands_of(node)[0])
        known = [*operands, *(node.outputs[0] for node in nodes)]
        at_hand = set(known)
        for x in known:  # It grows as we go.
            for node in self._readers[x] if literal(x) is None else ():
                if not isinstance(node, Node) or node not in self._free or node in nodes:
                    continue
                is_ready = all(y in at_hand or literal(y) is not None for y in node.inputs)
                if is_ready and node.kind is Kind.SCALAR:
                    nodes.add(node)
                    at_hand.update(node.outputs)
                    known += node.outputs
        return nodes

    def _operands_of(self, node: Node) -> tuple[list[Value], list[Folded]]:
        """Those that are read one by one, and the vectors that hold a fold's others."""
        if node.kind is not Kind.FOLD:
            return node.inputs, []
        dtype = node.outputs[0].aval.dtype
        unshared = {x for x in node.inputs if self._readers[x] == [node]} - self._returned
        columns = {id(own): own for x in node.inputs if (own := self._columns.get(x))}.values()
        whole = [own for own in columns if unshared.issuperset(own)]
        is_wide = dtypes.wide(dtype) == dtype
        folds = [Folded(own, is_wide and _continues(node, own[0])) for own in whole]
        folded = {x for own in whole for x in own}
        rest = [x for x in node.inputs if x not in folded]
        return (rest, folds) if len(rest) <= _FEW else ([], [*folds, Folded(rest, False)])

    def _describe(self, nodes: list[Node], merges_literals: bool) -> Region:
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

        own = set(nodes)
        results = (node.outputs[0] for node in nodes)
        outputs = [
            x for x in results if x in self._returned or not own.issuperset(self._readers[x])
        ]
        program = writer.program(map(Read, outputs))._replace(folds=tuple(totals))
        leaf = nodes[-1].outputs[0]
        return Region(program, nodes, leaf, writer.arrays, writer.scalars, outputs, folds=folds)
