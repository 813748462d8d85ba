"""Partial sums: sums over rows that wait for the loop's end, as a shared weight's gradient can.

Each row keeps its own part of such a sum, and XLA adds the parts afterwards. For integers that is
exact as long as all that is done to the sum is linear, and no row reads it. Floats need more:

- Parts can grow while their sum cancels. So those that are carried or scaled are held in double
  precision, and a recurrence that could amplify them is a misuse.
- An infinite factor, or a divisor of zero, makes NaN of parts with mixed signs. So a sum that is
  scaled by an unknown number is *rechecked*: if it is not finite, XLA computes it again.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from jax_cwise._compiler.ir.graph import Node, Value, literal, reachable
from jax_cwise._compiler.loops import nest, rules
from jax_cwise._compiler.loops.grid import Axis, Rows
from jax_cwise._compiler.loops.nest import Choice, Loop, Step
from jax_cwise._compiler.loops.rules import moves, sums
from jax_cwise._core import dtypes

AxesOfValues = Mapping[Value, Sequence[Axis | None]]
# Of a gradient's parts, a row holds this many in double precision. The rest would need the
# registers that hold the weights.
_MOST_DOUBLES_OF_A_GRADIENT = 16
_SCALING = "mul", "div", "dot_general"


def axes_summed_by(node: Node, axes: AxesOfValues) -> frozenset[Axis]:
    if rules.of(node).keeps_to_its_row:
        return frozenset()
    labels = rules.of(node).labels(node)
    kept = {None, *(label for own in labels.results for label in own)}
    return frozenset(
        axis
        for x, own in zip(node.inputs, labels.operands, strict=True)
        for axis, label in zip(axes[x], own, strict=True)
        if axis and label not in kept
    )


@dataclasses.dataclass
class PartialSums:
    """The values that are in parts, if these are the row axes."""

    steps: Sequence[Step]
    axes: AxesOfValues
    # For each value, those that are linear in it.
    targets: Mapping[Value, Sequence[Value]]
    # For each value that is in parts, the row axes over which they must be added.
    owed: Mapping[Value, frozenset[Axis]]

    @classmethod
    def of(cls, steps: Sequence[Step], axes: AxesOfValues) -> "PartialSums":
        targets: dict[Value, list[Value]] = collections.defaultdict(list)
        arriving: list[tuple[Value, frozenset[Axis]]] = []
        for step in steps:
            if isinstance(step, Node):
                arriving += [(x, axes_summed_by(step, axes)) for x in step.outputs]
                linearity = rules.of(step).linearity(step)
                for position in (*linearity.terms, *linearity.factors):
                    targets[step.inputs[position]] += step.outputs
            else:
                for source, target in step.flows:
                    targets[source].append(target)

        owed: dict[Value, frozenset[Axis]] = {}
        while arriving:
            x, own = arriving.pop()
            if not own <= owed.get(x, frozenset()):
                owed[x] = own | owed.get(x, frozenset())
                arriving += [(target, own) for target in targets[x]]
        return cls(steps, axes, targets, owed)

    def misuses(self) -> Iterator[tuple[Step, frozenset[Axis]]]:
        """Yields each step that needs a whole sum, with the axes that it is over."""
        for step in self.steps if self.owed else ():
            for x in self._needed_whole(step):
                if x in self.owed:
                    yield step, self.owed[x]
            for x in nest.values_of(step):
                if read_by_rows := self.owed.get(x, frozenset()).intersection(self.axes[x]):
                    yield step, read_by_rows

    def unknown_scalings(self) -> list[Node]:
        """Returns the nodes that scale float parts by a number that may not be finite."""
        return [node for node in self._scalings() if self._factor_of(node) is None]

    def downstream_of(self, nodes: Sequence[Node]) -> list[Value]:
        return reachable((x for node in nodes for x in node.outputs), self.targets.__getitem__)

    def dtypes_of_parts(self, loop: Loop, rows: Rows) -> dict[Value, np.dtype]:
        """Values that are computed from one another get one precision."""
        floats = [x for x in self.owed if _is_inexact(x)]
        found = {x: dtypes.wide(x.aval.dtype) for x in floats}
        loops = [step for step in self.steps if isinstance(step, Loop)]
        carried = {x.current for own in loops for x in own.carries}
        at_risk = carried.union(x for node in self._scalings() for x in node.outputs)

        def size_of(group: Sequence[Value]) -> int:
            return max(math.prod(rows.shape_in_a_row(x)) for x in group)

        room = _MOST_DOUBLES_OF_A_GRADIENT if _is_a_backward_pass(loop) else math.inf
        for group in sorted(self._connected(floats), key=size_of):
            if not at_risk.isdisjoint(group) and (room := room - size_of(group)) >= 0:
                found |= {x: np.promote_types(found[x], np.float64) for x in group}
        return found

    def _connected(self, values: Sequence[Value]) -> Iterator[list[Value]]:
        neighbours: dict[Value, list[Value]] = {x: [] for x in values}
        for x in values:
            for target in self.targets[x]:
                neighbours[x].append(target)
                neighbours[target].append(x)
        while neighbours:
            yield reachable([next(iter(neighbours))], neighbours.pop)

    def _needed_whole(self, step: Step) -> list[Value]:
        if isinstance(step, Choice):
            return [step.index]
        if not isinstance(step, Node):
            return [step.predicate] if step.predicate else []
        if self._may_amplify(step):
            return step.inputs
        terms, factors = rules.of(step).linearity(step)
        in_parts = [position for position in factors if step.inputs[position] in self.owed]
        allowed = {*terms, *(in_parts if len(in_parts) == 1 else ())}
        return [x for position, x in enumerate(step.inputs) if position not in allowed]

    def _may_amplify(self, node: Node) -> bool:
        """Whether float parts go round a loop through the node, and may come back larger."""
        if not any(x in self.owed and _is_inexact(x) for x in node.inputs):
            return False
        downstream = set(self.downstream_of([node]))
        recurring = [x for x in node.inputs if x in downstream]
        if not recurring:
            return False
        if node.name in ("mul", "div"):
            return (factor := self._factor_of(node)) is None or factor > 1
        if node.name in ("scatter-add", "scatter-sub"):
            return node.inputs[2] in recurring
        is_addition = node.name in ("add", "add_any", "sub")
        return node.name in sums.RULES or (is_addition and len(recurring) > 1)

    def _scalings(self) -> Iterator[Node]:
        for step in self.steps:
            is_a_scaling = isinstance(step, Node) and step.name in _SCALING
            if is_a_scaling and any(x in self.owed and _is_inexact(x) for x in step.inputs):
                yield nest.node_of(step)

    def _factor_of(self, scaling: Node) -> float | None:
        """Returns the size of what the parts are multiplied by, if it is known and finite."""
        factor = scaling.inputs[scaling.inputs[0] in self.owed]
        for step in reversed(self.steps):
            if isinstance(step, Node) and factor in step.outputs and moves.view_by(step):
                factor = step.inputs[0]
        if (known := literal(factor)) is None:
            return None
        with np.errstate(divide="ignore"):
            size = np.float64(abs(known)) ** (-1 if scaling.name == "div" else 1)
        return float(size) if np.isfinite(size) else None


def _is_inexact(x: Value) -> bool:
    return jnp.issubdtype(x.aval.dtype, jnp.inexact)


def _is_a_backward_pass(loop: Loop) -> bool:
    return "transpose(" in str(loop.node.origin.name_stack)
