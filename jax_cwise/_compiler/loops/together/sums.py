"""A team's reductions and products. A *group* of its threads works on each element of a result.

A group has 1 to 32 threads, which add their parts by shuffles. Its size is chosen by how a warp's
reads fall on cache lines and banks. Weights stay in registers while there is room, and otherwise
the sum is a loop.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_cwise._compiler.ir import primitives
from jax_cwise._compiler.ir.graph import Node
from jax_cwise._compiler.loops import arrays, lanes
from jax_cwise._compiler.loops.arrays import Array, Stored, View
from jax_cwise._compiler.loops.lanes import Turn
from jax_cwise._compiler.loops.program import LANE, Index, Memory, Offset, Scalar, Space
from jax_cwise._compiler.loops.rules import sums
from jax_cwise._compiler.loops.team import Team
from jax_cwise._compiler.loops.thread import BOOL
from jax_cwise._compiler.loops.together.repeats import repeated
from jax_cwise._core import cost, dtypes

_MOST_UNROLLED_TERMS, _MOST_TURNS = 32, 32
# In instructions: the waits for a shuffle, and for a result to pass through shared memory.
_SHUFFLE, _HANDOVER = 6, 16


@dataclasses.dataclass
class _Fold:
    """Combines terms, each of which is the product of an element of every operand."""

    team: Team
    name: str  # The elementwise primitive that combines.
    wide: np.dtype

    def run(self, shape: tuple[int, ...], dtype: np.dtype, *operands: Array) -> Array:
        """The operands have the result's axes, and then those that are folded."""
        team = self.team
        if math.prod(operands[0].shape) == math.prod(shape):
            terms = map(self._term, *map(team.own, operands))
            return team.from_own(shape, (team.convert(x, dtype) for x in terms))
        if math.prod(shape) == 1:
            return team.from_own(shape, [team.convert(self._total(operands), dtype)])
        return self._in_groups(shape, dtype, [_as_lines(team, x, len(shape)) for x in operands])

    def _term(self, *factors: Scalar) -> Scalar:
        wide = (self.team.convert(x, self.wide) for x in factors)
        return functools.reduce(functools.partial(self.team.apply, "mul"), wide)

    @property
    def _nothing(self) -> Scalar:
        kind = next(kind for kind, name in sums.COMBINERS.items() if name == self.name)
        identity = 1 if kind == "prod" else primitives.identity(f"reduce_{kind}", self.wide)
        return self.team.code.literal(identity, self.wide)

    def _across(self, x: Scalar, group: int) -> Scalar:
        """Every thread of the group gets the same bits, since each step is commutative."""
        for level in range(group.bit_length() - 1):
            x = self.team.apply(self.name, x, self.team.swapped(x, 1 << level))
        return x

    def _total(self, operands: Sequence[Array]) -> Scalar:
        team, count = self.team, math.prod(operands[0].shape)
        terms = zip(team.turns([count]), map(self._term, *map(team.own, operands)), strict=True)
        own = [team.where(turn.has_its_own, x, self._nothing) for turn, x in terms]
        total = self._across(
            sums.folded(team, self.name, [*own, self._nothing], self.wide),
            min(team.size, cost.WARP),
        )
        if team.size <= cost.WARP:
            return total
        by_warp = team.shared((min(team.size, count + cost.WARP - 1) // cost.WARP,), self.wide)
        warp, lane = self._group_and_member(cost.WARP)
        (turn,) = lanes.turns(team.code, warp, by_warp.shape[0])
        team.write_one(by_warp, turn, total, [team.code.compute("{0} == 0", [lane], BOOL)])
        return functools.reduce(functools.partial(team.apply, self.name), team.held(by_warp).flat)

    def _group_and_member(self, group: int) -> tuple[Scalar, Scalar]:
        code, lane, groups = self.team.code, self.team.lane, self.team.size // group
        number = code.compute(f"unsigned({{0}}) / {group}", [lane], LANE, below=groups)
        member = code.compute(f"unsigned({{0}}) % {group}", [lane], LANE, below=group)
        return number if group > 1 else lane, member

    def _in_groups(self, shape: tuple[int, ...], dtype: np.dtype, lines: Sequence[Stored]) -> Array:
        team, length = self.team, lines[0].shape[-1]
        groups = [1 << k for k in range(min(team.size, cost.WARP).bit_length())]
        group = min(groups, key=lambda group: _price(team, lines, group))
        number, member = self._group_and_member(group)
        turns = lanes.turns(team.code, number, math.prod(shape))
        lifted = _registers_for(team, lines, group)
        team.set_aside(lifted)
        starts = [[_line_at(team, x, turn) for x in lines] for turn in turns]

        def terms_at(position: Index) -> list[Scalar]:
            return [
                self._term(*(team.read(x, [position], bool(lifted)) for x in own)) for own in starts
            ]

        def position_at(count: int | Scalar) -> Offset:
            return Offset().plus(count, group).plus(member if group > 1 else 0, 1)

        def step(count: int | Scalar, totals: Sequence[Scalar]) -> list[Scalar]:
            return list(
                map(functools.partial(team.apply, self.name), totals, terms_at(position_at(count)))
            )

        whole_steps = length // group
        if lifted or whole_steps * len(turns) <= _MOST_UNROLLED_TERMS:
            terms = [terms_at(position_at(count)) for count in range(whole_steps)]
        else:
            terms = [repeated(team, whole_steps, step, [self._nothing] * len(turns), unrolls=False)]
        if length % group:
            last = lanes.turns(team.code, member, length)[-1]
            rest = terms_at(Offset(last.first).plus(last.member, 1))
            terms.append([team.where(last.has_its_own, x, self._nothing) for x in rest])
        own = (sums.folded(team, self.name, line, self.wide) for line in zip(*terms, strict=True))
        totals = [team.convert(self._across(x, group), dtype) for x in own]

        if group == 1 and team.is_wide(shape):
            return team.from_own(shape, totals)
        result = team.shared(shape, dtype)
        for turn, total in zip(turns, totals, strict=True):
            team.write_one(result, turn, total, [team.code.compute("{0} == 0", [member], BOOL)])
        return result


def _as_lines(team: Team, x: Array, rank: int) -> Stored:
    """With one axis for all those after the first `rank`."""
    whole = team.stored(x)
    line = lanes.merged(Stored(whole.memory, whole.shape[rank:], whole.strides[rank:]))
    if len(line.shape) > 1:
        return _as_lines(team, team.copied(whole), rank)
    shape, strides = whole.shape[:rank] + line.shape, whole.strides[:rank] + line.strides
    return dataclasses.replace(whole, shape=shape, strides=strides)


def _starts_of(lines: Stored) -> Stored:
    return lanes.merged(
        dataclasses.replace(lines, shape=lines.shape[:-1], strides=lines.strides[:-1])
    )


def _line_at(team: Team, lines: Stored, turn: Turn) -> Stored:
    starts = _starts_of(lines)
    offset = starts.offset_of(lanes.index_in(team.code, turn, starts.shape))
    return Stored(lines.memory, lines.shape[-1:], lines.strides[-1:], offset)


def _turns_and_steps(team: Team, lines: Stored, group: int) -> tuple[int, int]:
    return math.ceil(math.prod(lines.shape[:-1]) * group / team.size), math.ceil(
        lines.shape[-1] / group
    )


def _is_given(x: Stored) -> bool:
    return isinstance(x.memory, Memory) and x.memory.space is Space.OPERAND


def _registers_for(team: Team, lines: Sequence[Stored], group: int) -> int:
    """Those that keep the operands that are weights, or 0 if they must be read at each use."""
    wanted = math.prod(_turns_and_steps(team, lines[0], group)) * sum(
        -(-x.memory.dtype.itemsize // 4) for x in lines if _is_given(x)
    )
    return wanted if team.has_room_for(wanted) else 0


def _price(team: Team, lines: Sequence[Stored], group: int) -> float:
    """Roughly, in instructions."""
    turns, steps = _turns_and_steps(team, lines[0], group)
    if group > 1 and turns > _MOST_TURNS:
        return math.inf
    stays = _registers_for(team, lines, group) > 0
    reads = sum(_passes_for_a_read(team, x, group) for x in lines if not (stays and _is_given(x)))
    across = (group.bit_length() - 1) * (_SHUFFLE + 2 * turns) + _HANDOVER * (group > 1)
    return turns * steps * (1 + reads) + across


def _passes_for_a_read(team: Team, lines: Stored, group: int) -> float:
    """A warp reads one line of the cache at a time, or one word from each bank of shared memory."""
    if not isinstance(lines.memory, Memory):
        return 0
    starts, lane = _starts_of(lines), np.arange(min(team.size, cost.WARP))
    number = np.minimum(lane // group, math.prod(starts.shape) - 1)
    index = np.unravel_index(number, starts.shape) if starts.shape else ()
    offsets = sum(i * stride for i, stride in zip(index, starts.strides, strict=True))
    words = np.unique(
        (offsets + lane % group * lines.strides[-1]) * lines.memory.dtype.itemsize // 4
    )
    if lines.memory.space is Space.SHARED:
        passes = int(np.bincount(words % cost.WARP).max())
    else:
        passes = len(np.unique(words // (cost.BYTES_OF_A_CACHE_LINE // 4)))
    is_the_same_in_each_turn = not any(starts.strides)
    return passes / (_turns_and_steps(team, lines, group)[0] if is_the_same_in_each_turn else 1)


def _with_folded_axes_last(team: Team, node: Node, x: Array) -> Array:
    axes = node.eqn.params["axes"]
    view = [*(i for i in range(len(x.shape)) if i not in axes), *sorted(axes)]
    return team.viewed(x, view, tuple(x.shape[i] for i in view))


def _reduce(name: str, team: Team, node: Node, x: Array) -> Array:
    shape, dtype = team.rows.shape_in_a_row(node.outputs[0]), team.dtype_of(node.outputs[0])
    return _Fold(team, name, dtypes.wide(dtype)).run(
        shape, dtype, _with_folded_axes_last(team, node, x)
    )


def _find_extreme(name: str, team: Team, node: Node, x: Array) -> Array:
    """The least position that has the extreme, which is NaN if any element is."""
    shape, dtype = team.rows.shape_in_a_row(node.outputs[0]), team.dtype_of(node.outputs[0])
    lines, given = _with_folded_axes_last(team, node, x), arrays.dtype_in(x)
    extremes = _Fold(team, name, dtypes.wide(given)).run(shape, given, lines)
    test, past_the_end = (
        functools.partial(team.apply, dtype=BOOL),
        team.code.literal(lines.shape[-1], LANE),
    )

    def candidate(x: Scalar, extreme: Scalar, position: Scalar) -> Scalar:
        is_one = test("or", test("eq", x, extreme), test("ne", x, x))
        return team.where([is_one], team.convert(position, LANE), past_the_end)

    positions = team.filled(lines.shape, lambda index: team.number_of(index[-1]))
    repeated_extremes = team.viewed(extremes, [*range(len(shape)), None], lines.shape)
    candidates = team.mapped(candidate, lines, repeated_extremes, positions)
    return _Fold(team, "min", LANE).run(shape, dtype, candidates)


def _multiply(team: Team, node: Node, *operands: Array) -> Array:
    labels = sums.labels_of_a_product(node)
    (kept,) = labels.results
    sizes = {
        label: size
        for x, own in zip(operands, labels.operands, strict=True)
        for label, size in zip(own, x.shape, strict=True)
    }
    order = [*kept, *(label for label in sizes if label not in kept)]

    def view_of(own: Sequence[Any]) -> View:
        return [own.index(label) if label in own else None for label in order]

    shape = tuple(sizes[label] for label in order)
    factors = (
        team.viewed(x, view_of(own), shape)
        for x, own in zip(operands, labels.operands, strict=True)
    )
    fold = _Fold(team, "add", sums.dtype_of_products(team, node))
    return fold.run(shape[: len(kept)], team.dtype_of(node.outputs[0]), *factors)


WAYS: dict[str, Callable[..., Any]] = {
    **{f"reduce_{kind}": functools.partial(_reduce, name) for kind, name in sums.COMBINERS.items()},
    "argmax": functools.partial(_find_extreme, "max"),
    "argmin": functools.partial(_find_extreme, "min"),
    "dot_general": _multiply,
}
