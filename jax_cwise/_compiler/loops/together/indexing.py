"""A team's gathers and scatters. Each thread works out its own elements, so no two writes meet."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax_cwise._compiler.ir.graph import Node
from jax_cwise._compiler.loops import arrays, lanes, rules
from jax_cwise._compiler.loops.arrays import Array, Stored
from jax_cwise._compiler.loops.lanes import Turn
from jax_cwise._compiler.loops.program import LANE, Index, Offset, Scalar
from jax_cwise._compiler.loops.rules.indexing import (
    COMBINERS,
    Windows,
    drops,
    filler_of,
    fills,
    start_of,
    starts_of_a_window,
)
from jax_cwise._compiler.loops.team import Team
from jax_cwise._compiler.loops.together.repeats import repeated


def _components(team: Team, indices: Array) -> list[Stored]:
    """Those along the last axis. One that is the same for all windows takes no memory."""
    count = indices.shape[-1]
    if isinstance(indices, arrays.Held):
        return [team.stored(indices[..., k]) for k in range(count)]
    whole, rank = team.stored(indices), len(indices.shape) - 1
    corners = (whole.window([0] * rank + [k], indices.shape) for k in range(count))
    return [x.viewed(range(rank), indices.shape[:-1]) for x in corners]


def _starts(
    team: Team, windows: Windows, table: Array, components: Sequence[Stored], at: Sequence[Index]
) -> tuple[dict[int, int | Scalar], list[Scalar]]:
    """Those of the window at a position of the indices, and what holds if it is within bounds."""
    starts, fits = {}, []
    for axis, component in zip(windows.indexed, components, strict=True):
        index, last = team.read(component, at, True), table.shape[axis] - windows.sizes[axis]
        starts[axis] = start_of(team, index, max(last, 0))
        fits.append(team.is_within(index, max(last, 0)))
    return starts, fits


def _gather(team: Team, node: Node, x: Array, indices: Array) -> Array:
    windows, table, components = Windows.of(node), team.stored(x), _components(team, indices)
    of_the_indices, of_the_result = windows.axes(node)

    def element(index: Sequence[Index]) -> Scalar:
        along = dict(zip(of_the_result, index, strict=True))
        starts, fits = _starts(team, windows, x, components, [along[i] for i in of_the_indices])
        place = [
            Offset().plus(starts.get(i, 0), 1).plus(along.get(i, 0), 1) for i in range(len(x.shape))
        ]
        found = team.read(table, place)
        return team.where(fits, found, filler_of(team, node, found.dtype)) if fills(node) else found

    return team.filled(team.rows.shape_in_a_row(node.outputs[0]), element)


def _within(
    team: Team, index: Sequence[Index], starts: Mapping[int, int | Scalar], sizes: Sequence[int]
) -> tuple[list[Index], list[Scalar]]:
    """Where an element is in a window, and what holds if it is in there at all."""
    place, is_inside = list(index), []
    for axis, start in starts.items():
        operands = team.number_of(index[axis]), team.number_of(start)
        distance = team.code.compute("{0} - {1}", operands, LANE)
        is_inside.append(team.is_within(distance, sizes[axis] - 1))
        text = f"min(unsigned({{0}}), {sizes[axis] - 1}u)"
        place[axis] = (
            team.code.compute(text, [distance], LANE, below=sizes[axis]) if sizes[axis] > 1 else 0
        )
    return place, is_inside


def overlaid(team: Team, x: Array, update: Array, starts: Sequence[int | Scalar]) -> Array:
    source = team.stored(update)
    partial = {i: start for i, start in enumerate(starts) if update.shape[i] < x.shape[i]}

    def element(old: Scalar, index: Sequence[Index]) -> Scalar:
        place, is_inside = _within(team, index, partial, update.shape)
        return team.where(is_inside, team.read(source, place), old)

    return team.from_own(x.shape, map(element, team.own(x), list(team.indices_of_own(x.shape))))


def _dynamic_update(team: Team, node: Node, x: Array, update: Array, *indices: Array) -> Array:
    if arrays.is_updated_in_place(x):
        return rules.of(node).run(team, node, x, update, *indices)
    return overlaid(team, x, update, starts_of_a_window(team, x, indices, update.shape))


def _scatter(team: Team, node: Node, x: Array, indices: Array, updates: Array) -> Array:
    """Each element looks through all the windows in their order, so sums repeat exactly."""
    if arrays.is_updated_in_place(x) or not team.is_wide(x.shape):
        return rules.of(node).run(team, node, x, indices, updates)
    windows, source, components = Windows.of(node), team.stored(updates), _components(team, indices)
    of_the_indices, of_the_updates = windows.axes(node)
    counts = {i: size for i, size in zip(of_the_indices, indices.shape, strict=False) if i < 0}
    combiner, own_indices = COMBINERS[node.name], list(team.indices_of_own(x.shape))
    # A window that no index moves starts at 0.
    partial = [
        i for i, size in enumerate(x.shape) if i not in windows.batched and windows.sizes[i] < size
    ]

    def element(old: Scalar, index: Sequence[Index], window: Mapping[int, Index]) -> Scalar:
        at = [window[i] if i < 0 else index[i] for i in of_the_indices]
        starts, fits = _starts(team, windows, x, components, at)
        place, is_inside = _within(
            team, index, {i: starts.get(i, 0) for i in partial}, windows.sizes
        )
        new = team.read(source, [window[i] if i < 0 else place[i] for i in of_the_updates])
        new = team.apply(combiner, old, new) if combiner else new
        return team.where([*is_inside, *(fits if drops(node) else ())], new, old)

    def step(number: int | Scalar, olds: Sequence[Scalar]) -> list[Scalar]:
        turn = (
            Turn(0, number) if isinstance(number, Scalar) else Turn(number, Scalar(LANE, below=1))
        )
        window = dict(
            zip(counts, lanes.index_in(team.code, turn, list(counts.values())), strict=True)
        )
        return [element(*pair, window) for pair in zip(olds, own_indices, strict=True)]

    count = math.prod(counts.values())
    return team.from_own(x.shape, repeated(team, count, step, team.own(x), unrolls=count <= 2))


WAYS: dict[str, Callable[..., Any]] = {
    "gather": _gather,
    "dynamic_update_slice": _dynamic_update,
    **dict.fromkeys(COMBINERS, _scatter),
}
