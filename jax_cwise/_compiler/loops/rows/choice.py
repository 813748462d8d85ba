"""Chooses the row axes among the independent ones, and the size of a team, by estimated time.

A long independent axis is always a row axis. A short one may be better left inside a row.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from jax_cwise._compiler.ir.graph import Value
from jax_cwise._compiler.ir.refusal import Obstacle, Refusal
from jax_cwise._compiler.kernel.target import Target
from jax_cwise._compiler.loops.nest.structure import Loop
from jax_cwise._compiler.loops.rows import estimates
from jax_cwise._compiler.loops.rows.axes import LoopAxes
from jax_cwise._compiler.loops.rows.layout import Axis, Rows

SHORT_SUM = 32
_MOST_IN_A_THREAD, _MOST_IN_A_TEAM = 64, 1024
_MOST_SPAN = 4096
_MUCH_QUICKER = 0.75
_MOST_TEAMS_TO_TRY = 3


def choose_rows(axes: LoopAxes, flags: Iterable[Value], target: Target) -> Rows:
    """The axes of the `flags`, with which rows vote, are row axes if they can be."""
    loop, chosen = axes.loop, set(axes.independent)
    voting = {axis for x in flags for axis in axes.of_values.get(x, ())}
    optional = sorted(chosen - voting, key=lambda axis: (axis.size, axis.number))
    rows = axes.rows_along(chosen)

    def is_much_quicker(fewer: Rows, team_sizes: Iterable[int]) -> bool:
        new, old = (
            min(estimates.time_of(loop, _with_teams(x, n, target), target) for n in team_sizes)
            for x in (fewer, rows)
        )
        return new < _MUCH_QUICKER * old

    def short_axes(most: int) -> Iterable[Axis]:
        return (axis for axis in optional if axis in chosen and axis.size <= most)

    # A thread with little else to do takes a short sum itself, which leaves XLA nothing to add.
    if short_sums := axes.summed.keys() & short_axes(SHORT_SUM):
        fewer = axes.rows_along(chosen - short_sums)
        if target.time_of_instructions(estimates.code_size(loop, fewer), 1) < target.xla_launch:
            rows, chosen = fewer, chosen - short_sums

    # Rows along a short axis all repeat the work that lacks it, which a busy device cannot hide.
    for axis in short_axes(_MOST_IN_A_THREAD):
        if target.time_of_instructions(1, rows.count) <= target.time_of_instructions(1, 1):
            break
        fewer = axes.rows_along(chosen - {axis})
        fits = estimates.code_size(loop, fewer) <= target.most_instructions / 2
        if fits and is_much_quicker(fewer, [1]):
            rows, chosen = fewer, chosen - {axis}

    # A network's last hidden layer is only summed, so each of its units could pass for a row.
    for axis in short_axes(_MOST_IN_A_TEAM):
        if axis in axes.summed and axes.summed[axis].name == "dot_general":
            fewer = axes.rows_along(chosen - {axis})
            if is_much_quicker(fewer, target.team_sizes):
                rows, chosen = fewer, chosen - {axis}

    # An axis whose parts would take too much memory may end up wholly inside each row.
    spans = with_few_parts(rows, loop.outputs, target.most_temporary_bytes).spans
    whole = {axis for axis in optional if spans.get(axis) == axis.size}
    return axes.rows_along(chosen - whole) if whole else rows


def with_few_parts(rows: Rows, results: Iterable[Value], most_bytes: float) -> Rows:
    """Gives each row a span of the summed axes, until the parts of the sums fit."""
    sums = [x for x in results if x in rows.summed]

    def widened(rows: Rows, axis: Axis) -> Iterator[Rows]:
        span = rows.spans.get(axis, 1)
        factors = (n for n in range(2, _MOST_SPAN // span + 1) if rows.count_along(axis) % n == 0)
        for factor in itertools.islice(factors, 1):
            yield dataclasses.replace(rows, spans={**rows.spans, axis: span * factor})

    axes, found = sorted({axis for x in sums for axis in rows.summed_axes(x)}), rows
    while found.bytes_of_parts(sums) > most_bytes:
        if not (options := [x for axis in axes for x in widened(found, axis)]):
            return rows
        found = min(options, key=lambda x: x.bytes_of_parts(sums))
    return found


def teams_to_try(loop: Loop, rows: Rows, most_instructions: int, target: Target) -> list[Rows]:
    """Returns the quickest first. The others are for when its program turns out to be too large."""
    largest = max(map(rows.size_in_a_row, rows.axes), default=1)
    useful = [x for x in target.team_sizes if x < 4 * largest] or target.team_sizes
    options = (_with_teams(rows, size, target) for size in useful)
    sizes = {x: estimates.code_size(loop, x) for x in options}
    if not (fitting := [x for x, size in sizes.items() if size <= most_instructions]):
        raise Refusal(Obstacle.TOO_LARGE, detail=(min(sizes.values()), most_instructions))
    return sorted(fitting, key=lambda x: estimates.time_of(loop, x, target))[:_MOST_TEAMS_TO_TRY]


def rivals_of(rows: Rows, has_a_cluster: bool, target: Target) -> list[Rows]:
    """Returns other teams to try: one as wide as a shuffle, and neighbours for wide arrays."""

    def has_wide_arrays(size: int) -> bool:
        team = _with_teams(rows, size, target)
        return any(team.is_wide(rows.shape_in_a_row(x)) for x in rows.axes if any(rows.axes[x]))

    own, sizes = rows.team_size, {max(rows.team_size, target.shuffle_width)}
    if has_wide_arrays(own // 2):
        sizes.add(2 * own if has_wide_arrays(own) and not has_a_cluster else own // 2)
    others = sorted(sizes.intersection(target.team_sizes) - {own}) if own > 1 else []
    return [_with_teams(rows, size, target) for size in others]


def _with_teams(rows: Rows, size: int, target: Target) -> Rows:
    return dataclasses.replace(rows, team_size=size, most_rounds=target.most_rounds)
