"""A team's gathers and scatters. Each thread computes its own elements, so no two writes meet."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax_cwise._compiler.ir.graph import Node
from jax_cwise._compiler.kernel.language import LANE, Index, Offset, Scalar, Space
from jax_cwise._compiler.loops.lowering import arrays, lanes, rules
from jax_cwise._compiler.loops.lowering.arrays import InMemory, InRegisters, RowArray
from jax_cwise._compiler.loops.lowering.rules import indexing
from jax_cwise._compiler.loops.lowering.team import Team
from jax_cwise._compiler.loops.nest import windows
from jax_cwise._compiler.loops.nest.windows import Windows


def overlay(team: Team, x: RowArray, update: RowArray, starts: Sequence[int | Scalar]) -> RowArray:
    """Returns `x` with the update in place of the window at these starts."""
    source = team.in_memory(update)
    partial = {i: start for i, start in enumerate(starts) if update.shape[i] < x.shape[i]}

    def element(old: Scalar, index: Sequence[Index]) -> Scalar:
        place, is_inside = _place_in_a_window(team, index, partial, update.shape)
        return team.where(is_inside, team.read(source, place), old)

    elements = map(element, team.my_elements(x), [*team.my_indices(x.shape)])
    return team.from_my_elements(x.shape, elements)


def _components_of(team: Team, indices: RowArray) -> list[InMemory]:
    """Splits indices along their last axis. A component that never varies takes no memory."""
    count = indices.shape[-1]
    if isinstance(indices, InRegisters):
        return [team.in_memory(indices[..., k]) for k in range(count)]
    whole, rank = team.in_memory(indices), len(indices.shape) - 1
    corners = (whole.window([0] * rank + [k], indices.shape) for k in range(count))
    return [x.view(range(rank), indices.shape[:-1]) for x in corners]


def _starts_of_a_window(
    team: Team, found: Windows, table: RowArray, components: Sequence[InMemory], at: Sequence[Index]
) -> tuple[dict[int, int | Scalar], list[Scalar]]:
    """Returns the starts of the window at a position of the indices, and whether it is in range."""
    starts, in_range = {}, []
    for axis, component in zip(found.indexed, components, strict=True):
        index, last = team.read(component, at, True), max(table.shape[axis] - found.sizes[axis], 0)
        starts[axis] = indexing.clamped_start(team, index, last)
        in_range.append(team.is_below(index, last + 1))
    return starts, in_range


def _place_in_a_window(
    team: Team, index: Sequence[Index], starts: Mapping[int, int | Scalar], sizes: Sequence[int]
) -> tuple[list[Index], list[Scalar]]:
    """Returns an element's index within a window, and whether it is inside the window at all."""
    place, is_inside = list(index), []
    for axis, start in starts.items():
        distance = team.scalar_of(Offset().plus(index[axis]).plus(start, -1), LANE)
        is_inside.append(team.is_below(distance, sizes[axis]))
        size = sizes[axis]
        place[axis] = team.apply("limit_index", distance, dtype=LANE, bound=size) if size > 1 else 0
    return place, is_inside


def _gather(team: Team, node: Node, x: RowArray, indices: RowArray) -> RowArray:
    found, table, components = Windows.of(node), team.in_memory(x), _components_of(team, indices)

    def element(index: Sequence[Index]) -> Scalar:
        along = dict(zip(found.stack_axes, index, strict=True))
        at = [along[axis] for axis in found.index_axes]
        starts, in_range = _starts_of_a_window(team, found, x, components, at)
        place = [Offset().plus(starts.get(i, 0)).plus(along.get(i, 0)) for i in range(len(x.shape))]
        return indexing.filled_unless(team, node, in_range, team.read(table, place))

    return team.tabulate(team.rows.shape_in_a_row(node.outputs[0]), element)


def _dynamic_update(
    team: Team, node: Node, x: RowArray, update: RowArray, *indices: RowArray
) -> RowArray:
    if arrays.space_of(x) is Space.IN_PLACE:
        return rules.RULES[node.name](team, node, x, update, *indices)
    return overlay(team, x, update, indexing.clamped_starts(team, x, indices, update.shape))


def _scatter(team: Team, node: Node, x: RowArray, indices: RowArray, updates: RowArray) -> RowArray:
    """Each element looks through all the windows in their order, so sums repeat exactly."""
    if arrays.space_of(x) is Space.IN_PLACE or not team.rows.is_distributed(x.shape):
        return rules.RULES[node.name](team, node, x, indices, updates)
    found = Windows.of(node)
    source = team.in_memory(updates)
    components = _components_of(team, indices)
    counts = {i: size for i, size in zip(found.index_axes, indices.shape, strict=False) if i < 0}
    combiner, my_indices = windows.SCATTERS[node.name], list(team.my_indices(x.shape))
    partial = [i for i, n in enumerate(x.shape) if i not in found.batched and found.sizes[i] < n]

    def element(old: Scalar, index: Sequence[Index], window: Mapping[int, Index]) -> Scalar:
        at = [window[i] if i < 0 else index[i] for i in found.index_axes]
        starts, in_range = _starts_of_a_window(team, found, x, components, at)
        starts = {i: starts.get(i, 0) for i in partial}  # A window that no index moves starts at 0.
        place, is_inside = _place_in_a_window(team, index, starts, found.sizes)
        new = team.read(source, [window[i] if i < 0 else place[i] for i in found.stack_axes])
        new = team.apply(combiner, old, new) if combiner else new
        return team.where([*is_inside, *(in_range if windows.drops(node) else ())], new, old)

    def apply_a_window(number: int | Scalar, olds: Sequence[Scalar]) -> list[Scalar]:
        first, member = (
            (0, number) if isinstance(number, Scalar) else (number, Scalar(LANE, bound=1))
        )
        item = lanes.Round(first, member)
        window = dict(zip(counts, lanes.unravel(team, item, list(counts.values())), strict=True))
        return [element(*pair, window) for pair in zip(olds, my_indices, strict=True)]

    count = math.prod(counts.values())
    elements = team.counted_loop(count, apply_a_window, team.my_elements(x), unrolls=count <= 2)
    return team.from_my_elements(x.shape, elements)


RULES: dict[str, Callable[..., Any]] = {
    "gather": _gather,
    "dynamic_update_slice": _dynamic_update,
    **dict.fromkeys(windows.SCATTERS, _scatter),
}
