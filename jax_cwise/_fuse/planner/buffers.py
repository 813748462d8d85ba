"""Which of its inputs' buffers each output of a kernel takes.

XLA copies around a custom call wherever it cannot have its way: if the call overwrites something
that is still needed, or fails to overwrite the carry or donated argument that its result becomes.
"""

import collections
from collections.abc import Sequence

from jax_cwise._core import columns
from jax_cwise._fuse.planner import savings
from jax_cwise._fuse.planner.graph import Graph, Node, Value, reachable
from jax_cwise._fuse.planner.regions import Region
from jax_cwise._fuse.planner.setting import Reuse, Setting
from jax_cwise._fuse.planner.stages import Kernel, Stage, work_of


class Buffers:
    """The choice for all the kernels of a schedule.

    Attributes:
      taken: For outputs of kernels, the input whose buffer each takes.
      copied: For outputs of kernels, the argument that each replaces but cannot overwrite.
    """

    def __init__(self, graph: Graph, stages: Sequence[Stage], setting: Setting) -> None:
        self.taken: dict[Value, Value] = {}
        self.copied: dict[Value, Value] = {}
        self._returned = set(graph.outputs)
        self._reuse = {x: own.reuse for x, own in zip(graph.inputs, setting.arguments, strict=True)}
        self._reusable = {
            x: i for i, x in enumerate(graph.inputs) if self._reuse[x] is not Reuse.NO
        }
        self._replaced = {graph.outputs[r]: graph.inputs[a] for r, a in setting.replaced.items()}
        self._promised = {graph.inputs[argument] for argument in setting.replaced.values()}
        # A value's readers, in the order in which they run: a region, or a node of XLA's.
        self._readers: dict[Value, list[Region | Node]] = collections.defaultdict(list)
        self._last_stage: dict[Value, int] = {}
        for number, stage in enumerate(stages):
            for reader in work_of(stage):
                for x in dict.fromkeys(reader.inputs):
                    self._readers[x].append(reader)
                    self._last_stage[x] = number
        for number, stage in enumerate(stages):
            for region in stage.regions if isinstance(stage, Kernel) else ():
                self._assign(region, number)

    def _is_last_read_by(self, x: Value, reader: Region | Node) -> bool:
        """Whether `x` may be overwritten, and nothing needs it once the reader has run."""
        return x in self._reusable and x not in self._returned and self._readers[x][-1] is reader

    def reuse_within(self, node: Node, x: Value) -> Reuse:
        """Whether a body of the node may overwrite one of its operands."""
        return self._reuse[x] if self._is_last_read_by(x, node) else Reuse.NO

    def replaced_within(self, node: Node, operands: Sequence[Value]) -> dict[int, int]:
        """Our own pairs of results and arguments, as a body of the node sees them."""
        positions = {x: position for position, x in enumerate(operands)}
        replaced = enumerate(map(self._replaced.get, node.outputs))
        return {result: positions[x] for result, x in replaced if x in positions}

    def _assign(self, region: Region, stage: int) -> None:
        unsettled = []
        for output in region.outputs:
            if output.node and output.node.destination:
                self.taken[output] = output.node.destination.buffer
            elif (argument := self._replaced.get(output)) is None:
                unsettled.append(output)
            elif argument in region.whole_arrays:
                self.taken[output] = argument
                if not self._is_last_read_by(argument, region):
                    self.copied[output] = argument
            elif self._last_stage.get(argument, -1) >= stage:
                self.copied[output] = argument
        self._follow_data_flow(region, [x for x in unsettled if x in self._returned])

        spare = [x for x in region.whole_arrays if self._is_dead_temporary(x, region)]
        for output in unsettled:
            fitting = [x for x in spare if x.aval.dtype == output.aval.dtype]
            if fitting and output not in self.taken:
                self.taken[output] = fitting[0]
                spare.remove(fitting[0])

    def _follow_data_flow(self, region: Region, results: list[Value]) -> None:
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
        dependants = collections.Counter(x for own in options.values() for x in own)
        chosen: set[Value] = set()
        for result in sorted(results, key=lambda result: len(options[result])):
            if left := options[result] - chosen:
                last_read = {x for x in left if self._is_last_read_by(x, region)}
                argument = min(last_read or left, key=lambda x: (dependants[x], self._reusable[x]))
                chosen.add(argument)
                if last_read or argument in self._returned:  # That one is copied in any case.
                    self.taken[result] = argument
                if not last_read:
                    self.copied[result] = argument

    def _may_replace(self, result: Value, argument: Value) -> bool:
        is_replaceable = self._reuse[argument] is Reuse.YES or argument in _summands(result)
        return is_replaceable and argument.aval.dtype == result.aval.dtype

    def _is_dead_temporary(self, x: Value, region: Region) -> bool:
        """Views do not count: XLA may find that one shares its buffer with something alive."""
        has_own_buffer = x.node is not None and (
            x.node.in_a_region or x.node.name in savings.PRODUCTS
        )
        return has_own_buffer and x not in self._returned and len(self._readers[x]) == 1


def _summands(x: Value) -> list[Value]:
    """The arrays that `x` adds up, each perhaps times a scalar, and perhaps only on a condition."""

    def cases(y: Value) -> list[Value]:
        chooses = y.node and y.node.name == "select_n" and y.node.inputs[0].is_scalar
        return y.node.inputs[1:] if y.node and chooses else []

    def terms(y: Value) -> list[Value]:
        if y.node is None or y.node.name not in ("add", "sub"):
            return []
        products = (z.node for z in y.node.inputs if z.node and z.node.name == "mul")
        scaled = (node.inputs for node in products if any(z.is_scalar for z in node.inputs))
        return [*y.node.inputs, *columns.join(scaled)]

    options = reachable([x], cases)
    return options[1:] + columns.join(map(terms, options))
