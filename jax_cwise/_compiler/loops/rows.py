"""Finds the axes of a loop along which nothing is mixed, and chooses its rows among them."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from jax_cwise._compiler.ir.graph import Node, Value, reachable
from jax_cwise._compiler.loops import cost, fission, nest, parts, rules, sizes
from jax_cwise._compiler.loops.grid import Axis, Rows, side_by_side
from jax_cwise._compiler.loops.nest import Loop, Step
from jax_cwise._compiler.loops.parts import AxesOfValues, PartialSums

Place = tuple[Value, int]  # One axis of one value.
# A thread with little else to do sums so few itself, which leaves XLA nothing to add.
_SHORT_SUM = 32
_MOST_TO_TAKE_ON = 64  # A longer axis that could be a row axis always is, unless a product sums it.
_MOST_FOR_A_TEAM = 1024


class Found(NamedTuple):
    rows: Rows
    mixed: Mapping[Axis, Node]  # For each axis that is mixed, the first equation that does it.
    deferred: Set[Value]  # These would be better computed from finished sums, in a second loop.


def find_rows(loop: Loop, flags: Sequence[Value] = ()) -> Found:
    """The axes of the `flags` are row axes if they can be."""
    steps = list(nest.walk(loop))
    axes = _axes_of_values(steps)
    mixed, summed = _uses_of(steps, axes)
    free = {axis for own in axes.values() for axis in own if axis and axis not in mixed}

    users_of_sums: dict[Axis, list[Step]] = collections.defaultdict(list)
    while misuses := list(PartialSums.of(steps, _only(free, axes)).misuses()):
        for step, misused in misuses:
            for axis in misused:
                users_of_sums[axis].append(step)
            mixed |= {axis: summed[axis] for axis in misused}
            free -= misused
    rows = _rows_along(free, steps, axes)

    optional = free.difference(*(axes.get(x, ()) for x in flags))
    short_sums = {axis for axis in optional if axis in summed and axis.size <= _SHORT_SUM}
    if short_sums and cost.is_light(steps, fewer := _rows_along(free - short_sums, steps, axes)):
        rows, free = fewer, free - short_sums

    # Threads along a short axis all repeat the work that lacks it, which a busy GPU cannot afford.
    for axis in sorted(free & optional, key=lambda axis: (axis.size, axis.number)):
        if axis.size > _MOST_TO_TAKE_ON or not cost.may_gain_by_fewer_threads(steps, rows):
            break
        fewer = _rows_along(free - {axis}, steps, axes)
        if cost.is_much_quicker(steps, fewer, rows):
            rows, free = fewer, free - {axis}

    # A network's last hidden layer is only summed, so each of its units could pass for a row.
    for axis in sorted(free & optional & summed.keys(), key=lambda axis: (axis.size, axis.number)):
        if axis.size <= _MOST_FOR_A_TEAM and summed[axis].name == "dot_general":
            fewer = _rows_along(free - {axis}, steps, axes)
            if sizes.least_cycles(loop, fewer) < 0.75 * sizes.least_cycles(loop, rows):
                rows, free = fewer, free - {axis}

    sums = PartialSums.of(steps, rows.axes)
    scalings = sums.unknown_scalings()
    for node in scalings:
        for axis in rows.sums_of(node.outputs[0]):
            users_of_sums[axis].append(node)
    rows = dataclasses.replace(
        rows,
        dtypes_of_parts=sums.dtypes_of_parts(loop, rows),
        rechecked=frozenset(sums.downstream_of(scalings)),
    )
    of_long_sums = {axis: own for axis, own in users_of_sums.items() if axis.size > _SHORT_SUM}
    return Found(rows, mixed, fission.values_to_defer(loop, axes, of_long_sums))


def _only(chosen: Set[Axis], axes: AxesOfValues) -> AxesOfValues:
    return {x: [axis if axis in chosen else None for axis in own] for x, own in axes.items()}


def _rows_along(chosen: Set[Axis], steps: Sequence[Step], axes: AxesOfValues) -> Rows:
    kept = _only(chosen, axes)
    rows = Rows(kept, PartialSums.of(steps, kept).owed, ())
    return Rows(kept, rows.summed, side_by_side({frozenset(rows.spanned_by(x)) for x in kept}))


def labelled_places(step: Step) -> Iterator[tuple[Hashable, Place]]:
    """The labels of `rules.Labels`, for control flow too."""
    if isinstance(step, Node):
        labels = rules.of(step).labels(step)
        pairs = zip(step.inputs + step.outputs, (*labels.operands, *labels.results), strict=True)
        yield from ((label, (x, i)) for x, own in pairs for i, label in enumerate(own))
        return
    for number, flow in enumerate(step.flows):
        rank = min(len(x.shape) for x in flow)
        for x in flow:
            extra = len(x.shape) - rank  # The time axis of a stream.
            yield from (
                ((number, i - extra) if i >= extra else None, (x, i)) for i in range(len(x.shape))
            )
    if isinstance(step, Loop) and step.predicate is not None:
        for x in step.predicate, *(carry.current for carry in step.carries):
            yield from ((("test", i), (x, i)) for i in range(len(step.predicate.shape)))


def _axes_of_values(steps: Sequence[Step]) -> dict[Value, list[Axis | None]]:
    """An axis of size 1 is None."""
    same: dict[Place, list[Place]] = collections.defaultdict(list)
    for step in steps:
        firsts: dict[Hashable, Place] = {}
        for label, place in labelled_places(step):
            if label is not None and _size_of(place) != 1:
                first = firsts.setdefault(label, place)
                same[first].append(place)
                same[place].append(first)

    values = dict.fromkeys(x for step in steps for x in nest.values_of(step))
    found: dict[Place, Axis] = {}
    for place in ((x, i) for x in values for i in range(len(x.shape))):
        if place not in found and _size_of(place) != 1:
            found |= dict.fromkeys(
                reachable([place], same.__getitem__), Axis(len(found), _size_of(place))
            )
    return {x: [found.get((x, i)) for i in range(len(x.shape))] for x in values}


def _uses_of(
    steps: Sequence[Step], axes: Mapping[Value, Sequence[Axis | None]]
) -> tuple[dict[Axis, Node], dict[Axis, Node]]:
    """The axes that are mixed and those that are summed, each with the first equation to do it."""
    mixed: dict[Axis, Node] = {}
    summed: dict[Axis, Node] = {}
    for step in steps:
        for label, (x, i) in labelled_places(step):
            if label is None and (axis := axes[x][i]):
                mixed.setdefault(axis, nest.node_of(step))
        if isinstance(step, Node):
            for axis in parts.axes_summed_by(step, axes):
                summed.setdefault(axis, step)
    # As in `x + x.T`. What the outermost loop takes is the last to be blamed.
    for step in [*steps[1:], steps[0]]:
        for x in nest.values_of(step):
            for axis, count in collections.Counter(filter(None, axes[x])).items():
                if count > 1:
                    mixed.setdefault(axis, nest.node_of(step))
    return mixed, summed


def _size_of(place: Place) -> int:
    return place[0].shape[place[1]]
