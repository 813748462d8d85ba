"""Buffer assignment: decides which input's buffer each output of a kernel overwrites.

XLA adds a copy round a custom call if the call overwrites something that is still needed, or if it
fails to overwrite the carry or donated argument that its result becomes.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax_cwise._compiler.ir.graph import Value, reachable
from jax_cwise._compiler.ir.primitives import Trait
from jax_cwise._compiler.ir.setting import Reuse
from jax_cwise._compiler.leaves.stages import Region, Stage, Use, Uses
from jax_cwise._compiler.leaves.work import Work, WorkGraph
from jax_cwise._core import columns


class Within(NamedTuple):
    """What the bodies of a node may overwrite. The fields are those of their `Setting`."""

    reuse: Sequence[Reuse]
    replaced: Mapping[int, int]


class BufferAssignment:
    """Assigns the buffers of all stages. `MemoryPlan` describes the attributes."""

    def __init__(self, graph: WorkGraph, stages: Sequence[Stage], uses: Uses) -> None:
        self.taken: dict[Value, Value] = {}
        self.copied: dict[Value, Value] = {}
        self.within: dict[Work, Within] = {}
        self._graph, self._uses, self._returned = graph, uses, set(graph.outputs)
        self._reuse = {x: argument.reuse for x, argument in graph.arguments.items()}
        self._reusable = {x: i for i, x in enumerate(graph.inputs) if self._reuse[x] != Reuse.NO}
        pairs = [(graph.outputs[r], graph.inputs[a]) for r, a in graph.setting.replaced.items()]
        self._replaced, self._promised = dict(pairs), {argument for _, argument in pairs}
        for number, stage in enumerate(stages):
            for work in stage.work:
                if isinstance(work, Region):
                    self._assign(work, number)
                elif work.bodies:
                    self.within[work] = self._within(work, number)

    def _is_free(self, x: Value, writer: Use) -> bool:
        """Returns whether `x` may be overwritten, and is dead once the writer has run."""
        is_ours = x in self._reusable and x not in self._returned
        return is_ours and self._uses.may_overwrite(x, writer)

    def _within(self, node: Work, stage: int) -> Within:
        body = node.bodies[0]
        operands = node.inputs[body.first_operand :]
        if body.carries is not None:
            carried = set(body.carries.values())
            reuse = [Reuse.YES if i in carried else Reuse.NO for i in range(len(operands))]
            return Within(reuse, body.carries)
        positions = {x: position for position, x in enumerate(operands)}
        replaced = enumerate(map(self._replaced.get, node.outputs))
        passed_on = _passed_on_by_a_branch(node) if self._graph.setting.in_a_loop else {}
        return Within(
            [self._reuse[x] if self._is_free(x, Use(stage, node)) else Reuse.NO for x in operands],
            passed_on | {result: positions[x] for result, x in replaced if x in positions},
        )

    def _assign(self, region: Region, stage: int) -> None:
        unsettled = []
        for output in region.outputs:
            if output in region.updated:
                self.taken[output] = region.updated[output]
            elif (argument := self._replaced.get(output)) is None:
                unsettled.append(output)
            elif argument in region.whole_arrays:
                self.taken[output] = argument
                if not self._is_free(argument, Use(stage, region)):
                    self.copied[output] = argument
            elif any(use.stage >= stage for use in self._uses.of(argument)):
                self.copied[output] = argument
        self._follow_data_flow(region, stage, [x for x in unsettled if x in self._returned])

        spare = list(filter(self._is_dead_temporary, region.whole_arrays))
        for output in unsettled:
            fitting = [x for x in spare if x.aval.dtype == output.aval.dtype]
            if fitting and output not in self.taken:
                self.taken[output] = fitting[0]
                spare.remove(fitting[0])

    def _follow_data_flow(self, region: Region, stage: int, results: list[Value]) -> None:
        """Gives each result the reusable argument that it replaces.

        In Adam, the new moments each come from their old selves, and the new parameter from all
        three. So the results with the fewest sources choose first, and take the source that the
        fewest other results have.
        """
        free = (x for x in region.whole_arrays if x in self._reusable and x not in self._promised)
        sources = {x: {x} for x in free}
        for node in region.nodes:
            sources[node.outputs[0]] = set().union(*(sources.get(x, ()) for x in node.inputs))
        options = {r: {x for x in sources[r] if self._may_replace(r, x)} for r in results}
        dependants = collections.Counter(x for arguments in options.values() for x in arguments)
        chosen: set[Value] = set()
        for result in sorted(results, key=lambda result: len(options[result])):
            if left := options[result] - chosen:
                last_read = {x for x in left if self._is_free(x, Use(stage, region))}
                argument = min(last_read or left, key=lambda x: (dependants[x], self._reusable[x]))
                chosen.add(argument)
                if last_read or argument in self._returned:  # That one is copied in any case.
                    self.taken[result] = argument
                if not last_read:
                    self.copied[result] = argument

    def _may_replace(self, result: Value, argument: Value) -> bool:
        is_replaceable = self._reuse[argument] is Reuse.YES or argument in self._summands(result)
        return is_replaceable and argument.aval.dtype == result.aval.dtype

    def _is_dead_temporary(self, x: Value) -> bool:
        """Returns whether `x` dies at its one use. A view may share a live array's buffer."""
        maker = self._graph.makers.get(x)
        has_own_buffer = maker is not None and (maker.in_a_region or maker.has(Trait.PRODUCT))
        return has_own_buffer and x not in self._returned and len(set(self._uses.of(x))) == 1

    def _summands(self, x: Value) -> list[Value]:
        """Returns the arrays that `x` adds up, each perhaps scaled, and perhaps on a condition."""

        def operands(y: Value, *names: str) -> list[Value]:
            maker = self._graph.makers.get(y)
            return maker.inputs if maker and maker.name in names else []

        def cases(y: Value) -> list[Value]:
            inputs = operands(y, "select_n")
            return inputs[1:] if inputs and inputs[0].is_scalar else []

        options = reachable([x], cases)
        terms = columns.join(operands(y, "add", "sub") for y in options)
        products = (operands(y, "mul") for y in terms)
        scaled = (factors for factors in products if any(z.is_scalar for z in factors))
        return options[1:] + terms + columns.join(scaled)


def _passed_on_by_a_branch(node: Work) -> dict[int, int]:
    """Returns, for each result that some branch passes on unchanged, the operand that it is.

    XLA wants the other branches to use that operand's buffer too.
    """
    results: dict[int, int] = {}
    for body in node.bodies if node.name == "cond" else ():
        operands = {x: position for position, x in enumerate(body.graph.inputs)}
        results |= {operands[x]: i for i, x in enumerate(body.graph.outputs) if x in operands}
    return {result: operand for operand, result in results.items()}
