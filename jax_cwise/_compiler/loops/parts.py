"""Sums over rows that can wait until the loop has ended, as a shared parameter's gradient can.

Each thread keeps its own part of such a sum. That is right for as long as all that is done to the
sum is linear, and no row reads it.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from jax_cwise._compiler.ir.graph import Node, Value
from jax_cwise._compiler.loops import rules
from jax_cwise._compiler.loops.grid import Axis
from jax_cwise._compiler.loops.nest import Choice, Step

AxesOfValues = Mapping[Value, Sequence[Axis | None]]


@dataclasses.dataclass
class Misuse(Exception):
    """The sum over these axes is needed inside the loop, so they are no row axes."""

    axes: frozenset[Axis]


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


def sums_owed(steps: Sequence[Step], axes: AxesOfValues) -> dict[Value, frozenset[Axis]]:
    """For each value that is in parts, the row axes over which they must be added."""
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

    misused = {axis for x, own in owed.items() for axis in own.intersection(axes[x])}
    for step in steps if owed else ():
        misused.update(*(owed.get(x, ()) for x in _needed_whole(step, owed)))
    if misused:
        raise Misuse(frozenset(misused))
    return owed


def _needed_whole(step: Step, owed: Mapping[Value, frozenset[Axis]]) -> list[Value]:
    if isinstance(step, Choice):
        return [step.index]
    if not isinstance(step, Node):
        return [step.predicate] if step.predicate else []
    terms, factors = rules.of(step).linearity(step)
    in_parts = [position for position in factors if step.inputs[position] in owed]
    allowed = {*terms, *(in_parts if len(in_parts) == 1 else ())}
    return [x for position, x in enumerate(step.inputs) if position not in allowed]
