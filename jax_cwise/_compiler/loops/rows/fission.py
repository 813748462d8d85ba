"""Loop fission: splits a scan in two, so that its sums over rows are finished before they are used.

    def step(x, balance):
        return f(x), balance * 1.01 + x.sum()

The first loop has the rows, and records their sum in each step. The second has none: it scans over
those sums, and does whatever could not be done to their parts.
"""

import collections
import dataclasses
from collections.abc import Sequence, Set
from typing import NamedTuple

from jax_cwise._compiler.ir.graph import Value
from jax_cwise._compiler.loops.nest import structure
from jax_cwise._compiler.loops.nest.dead_code import without_dead_code
from jax_cwise._compiler.loops.nest.structure import Equation, Loop, Stream
from jax_cwise._compiler.loops.rows.axes import LoopAxes
from jax_cwise._compiler.loops.rows.choice import SHORT_SUM
from jax_cwise._compiler.loops.rows.layout import Rows


class Halves(NamedTuple):
    loops: Sequence[Loop] = ()
    passed: Sequence[Value] = ()  # The streams from the first loop to the second.


def split(loop: Loop, axes: LoopAxes, rows: Rows, wanted: Set[Value], most_bytes: float) -> Halves:
    """Returns no loops if nothing would gain from finished sums, or if rows read them."""
    if loop.length is None or structure.can_fail(loop):
        return Halves()
    deferred = _values_to_defer(axes, rows)
    late = dataclasses.replace(
        loop,
        body=_equations_making(deferred, loop),
        carries=[x for x in loop.carries if x.current in deferred],
        writes=[x for x in loop.writes if x.item in deferred],
    )
    crossing = (x for x in late.constants if x not in loop.constants)
    streams = [Stream(Value(x.aval.update(shape=(loop.length, *x.shape))), x) for x in crossing]
    passed = [x.whole for x in streams]
    if not 0 < sum(x.bytes for x in passed) <= most_bytes:
        return Halves()
    early = dataclasses.replace(
        loop,
        body=[x for x in loop.body if x not in late.body],
        carries=[x for x in loop.carries if x not in late.carries],
        writes=[*(x for x in loop.writes if x not in late.writes), *streams],
    )
    late = dataclasses.replace(late, reads=[*late.reads, *streams])
    return Halves([without_dead_code(x, {*wanted, *passed}) for x in (early, late)], passed)


def _values_to_defer(axes: LoopAxes, rows: Rows) -> set[Value]:
    users = collections.defaultdict(list, {x: [*y] for x, y in axes.needing_whole_sums.items()})
    for node in structure.nodes_in(axes.loop):
        for x in rows.rechecked.intersection(node.outputs):
            for axis in rows.summed_axes(x):
                users[axis].append(node)

    deferred = set[Value]()
    for axis in (x for x in users if x.size > SHORT_SUM and axes.loop not in users[x]):
        late = _dependent_on({x for user in users[axis] for x in user.outputs}, axes.loop)
        inside = structure.walk(*_equations_making(late, axes.loop))
        if not any(axis in axes.of_values[x] for y in inside for x in structure.values_of(y)):
            deferred |= late
    return deferred


def _dependent_on(seeds: Set[Value], loop: Loop) -> set[Value]:
    """Returns the seeds and the body's values that depend on them, in this step or a later one."""
    found, count = set(seeds), 0
    while count < len(found):
        count = len(found)
        for equation in loop.body:
            made = (x for inner in structure.walk(equation) for x in inner.outputs)
            if not found.isdisjoint([*equation.inputs, *made]):
                found.update(equation.outputs)
        found.update(x.current for x in loop.carries if x.next in found)
    return found


def _equations_making(values: Set[Value], loop: Loop) -> list[Equation]:
    return [x for x in loop.body if not values.isdisjoint(x.outputs)]
