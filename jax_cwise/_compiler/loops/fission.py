"""Loop fission: splits a scan in two, so that its sums over rows are finished before they are used.

    def step(x, balance):
        return f(x), balance * 1.01 + x.sum()

The first loop has the rows, and records their sum in each step. The second has none: it scans over
those sums, and does whatever could not be done to their parts.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from jax_cwise._compiler.ir.graph import Value
from jax_cwise._compiler.loops import nest
from jax_cwise._compiler.loops.grid import Axis
from jax_cwise._compiler.loops.nest import Loop, Step, Stream
from jax_cwise._compiler.loops.parts import AxesOfValues
from jax_cwise._compiler.loops.prune import pruned
from jax_cwise._core import cost


class Halves(NamedTuple):
    with_rows: Loop
    without_rows: Loop
    passed: Sequence[Value]  # The streams from the first to the second.


def values_to_defer(
    loop: Loop, axes: AxesOfValues, users: Mapping[Axis, Sequence[Step]]
) -> set[Value]:
    """Returns the values that depend on the `users` of each axis's sums, if no row reads those."""
    deferred = set[Value]()
    for axis, steps in users.items():
        seeds = {x for step in steps for x in step.outputs}
        late = _dependent_on(seeds, loop)
        within = (x for step in _steps_making(late, loop) for x in nest.walk(step))
        if loop not in steps and all(
            axis not in axes[x] for y in within for x in nest.values_of(y)
        ):
            deferred |= late
    return deferred


def split(loop: Loop, deferred: Set[Value], wanted: Set[Value]) -> Halves | None:
    if loop.length is None or not deferred or nest.can_fail(loop):
        return None
    late_steps = _steps_making(deferred, loop)
    late = dataclasses.replace(
        loop,
        body=late_steps,
        carries=[x for x in loop.carries if x.current in deferred],
        writes=[x for x in loop.writes if x.item in deferred],
    )
    steady = set(loop.constants)
    passed = [
        Stream(Value(x.aval.update(shape=(loop.length, *x.shape))), x)
        for x in late.constants
        if x not in steady
    ]
    early = dataclasses.replace(
        loop,
        body=[x for x in loop.body if x not in late_steps],
        carries=[x for x in loop.carries if x not in late.carries],
        writes=[*(x for x in loop.writes if x not in late.writes), *passed],
    )
    streams = [x.whole for x in passed]
    if not passed or sum(cost.bytes_of(x.aval) for x in streams) > cost.MOST_HELD_BYTES:
        return None
    late = dataclasses.replace(late, reads=[*late.reads, *passed])
    return Halves(pruned(early, {*wanted, *streams}), pruned(late, wanted), streams)


def _dependent_on(seeds: Iterable[Value], loop: Loop) -> set[Value]:
    """Returns the seeds and the body's values that depend on them, in this step or a later one."""
    found, count = set(seeds), 0
    while count < len(found):
        count = len(found)
        for step in loop.body:
            made = (x for inner in nest.walk(step) for x in inner.outputs)
            if not found.isdisjoint([*step.inputs, *made]):
                found.update(step.outputs)
        found.update(x.current for x in loop.carries if x.next in found)
    return found


def _steps_making(values: Set[Value], loop: Loop) -> list[Step]:
    return [step for step in loop.body if not values.isdisjoint(step.outputs)]
