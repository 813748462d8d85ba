"""Carries that are long buffers, such as a history that each step writes an item of."""

import math
from collections.abc import Sequence

from jax_cwise._compiler.ir.graph import Node, Value
from jax_cwise._compiler.loops import nest
from jax_cwise._compiler.loops.grid import Rows
from jax_cwise._compiler.loops.nest import Carry, Choice, Loop, Step
from jax_cwise._compiler.loops.rules import indexing
from jax_cwise._core import cost


def carries_in_place(loop: Loop, rows: Rows) -> list[Carry]:
    """Those that stay in the memory of their result, since steps only index and update them."""

    def suits(carry: Carry) -> bool:
        if math.prod(rows.shape_in_a_row(carry.current)) <= cost.MOST_CARRIED_ELEMENTS:
            return False
        if (
            rows.sums_of(carry.current)
            or (versions := _versions_in_a_loop(loop, carry, rows)) is None
        ):
            return False
        # Otherwise a thread could read what another is writing.
        readers = (step for step in nest.walk(loop) if nest.node_of(step).name in indexing.READS)
        is_read = any(step.inputs[0] in versions for step in readers)
        return not is_read or rows.has_an_owner_in_every_row(carry.current)

    return list(filter(suits, loop.carries))


def _versions_in_a_loop(loop: Loop, carry: Carry, rows: Rows) -> list[Value] | None:
    if loop.predicate and math.prod(rows.shape_in_a_row(loop.predicate)) > 1:
        return None  # A thread's rows would stop one by one, by choosing among versions.
    if any(carry.current in step.inputs for step in loop.test):
        tested = _versions(loop.test, carry.current, rows)
        if tested != [carry.current]:
            return None
    versions = _versions(loop.steps, carry.current, rows)
    returned = [x for x in loop.results_of_a_step if x in (versions or ())]
    return versions if versions and returned == [versions[-1]] == [carry.next] else None


def _versions(steps: Sequence[Step], first: Value, rows: Rows) -> list[Value] | None:
    """The values that a buffer holds in turn, if none is needed once the next has been made."""
    versions = [first]
    for step in steps:
        if not (taken := [x for x in step.inputs if x in versions]):
            continue
        if taken != versions[-1:] or (later := _made_of(step, versions[-1], rows)) is None:
            return None
        versions += later
    return versions


def _made_of(step: Step, buffer: Value, rows: Rows) -> list[Value] | None:
    if isinstance(step, Node):
        if step.inputs[0] is not buffer or step.name not in indexing.READS | indexing.UPDATES:
            return None
        return step.outputs if step.name in indexing.UPDATES else []
    if isinstance(step, Choice):
        return _made_by_a_choice(step, buffer, rows)
    for carry in step.carries:
        if carry.first is buffer:
            versions = _versions_in_a_loop(step, carry, rows)
            return None if versions is None else [*versions, carry.last]
    is_only_read = buffer in step.constants and buffer not in step.results_of_a_step
    return [] if is_only_read and _versions(step.steps, buffer, rows) == [buffer] else None


def _made_by_a_choice(choice: Choice, buffer: Value, rows: Rows) -> list[Value] | None:
    made, outputs = [], set()
    for steps, results in choice.branches:
        if (versions := _versions(steps, buffer, rows)) is None:
            return None
        returned = [
            (x, output) for x, output in zip(results, choice.outputs, strict=True) if x in versions
        ]
        if [x for x, _ in returned] != versions[-1:] and (returned or versions != [buffer]):
            return None
        made += versions[1:]
        outputs.add(returned[0][1] if returned else None)
    return None if len(outputs) > 1 else [*made, *filter(None, outputs)]
