"""A team's reductions and products. A *group* of its threads works on each element of the result.

The threads of a group combine their parts by shuffles. The group's size is chosen by how the loads
of neighbouring threads coalesce. Weights stay in registers while there is room for them, and
otherwise the sum is a loop.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_cwise._compiler.ir import primitives
from jax_cwise._compiler.ir.graph import Node
from jax_cwise._compiler.kernel.language import BOOL, LANE, Index, Memory, Offset, Scalar, Space
from jax_cwise._compiler.loops.lowering import arrays, lanes, wide
from jax_cwise._compiler.loops.lowering.arrays import Indexable, InMemory, Lazy, RowArray
from jax_cwise._compiler.loops.lowering.rules import sums
from jax_cwise._compiler.loops.lowering.team import Team
from jax_cwise._compiler.loops.nest import labels
from jax_cwise._core import dtypes

_MOST_UNROLLED_TERMS, _MOST_ROUNDS, _MOST_COSTLY_ROUNDS = 32, 32, 6
_RUNNING_TOTALS = 4
_MOST_LAYERS, _MOST_GROUPS_READ, _LOADS_OF_A_LAZY = 4, 8, 4
# In instructions: the waits for a shuffle, and for a result to pass through shared memory.
_SHUFFLE, _EXCHANGE = 6, 16


@dataclasses.dataclass
class _TeamReduction:
    """Combines terms, each of which is the product of one element from every operand."""

    team: Team
    combiner: str
    wide: np.dtype

    def run(self, shape: tuple[int, ...], dtype: np.dtype, *operands: RowArray) -> RowArray:
        """The operands have the result's axes, and then the axes that are reduced."""
        team = self.team
        if math.prod(operands[0].shape) == math.prod(shape):
            terms = team.elementwise(lambda *x: team.convert(self._term(*x), dtype), *operands)
            return team.reshape(terms, shape)
        if math.prod(shape) == 1:
            total = self._by_the_whole_team(operands)
            return team.from_my_elements(shape, [team.convert(total, dtype)])
        lines = [_as_lines(team, x, len(shape)) for x in operands]
        if team.rows.is_wide(shape):
            return team.tabulate(
                shape, lambda index: team.convert(self._alone(lines, index), dtype)
            )
        return self._by_groups(shape, dtype, lines)

    def _term(self, *factors: Scalar) -> Scalar:
        return self.team.chain("mul", (self.team.convert(x, self.wide) for x in factors))

    @property
    def _identity(self) -> Scalar:
        return identity_of(self.team, self.combiner, self.wide)

    def _all_reduce(self, x: Scalar, group_size: int) -> Scalar:
        """A butterfly. Every thread gets the same bits, since each of its steps is commutative."""
        for level in range(group_size.bit_length() - 1):
            x = self.team.apply(self.combiner, x, self.team.shuffle(x, 1 << level))
        return x

    def _alone(self, lines: Sequence[Indexable], index: Sequence[Index]) -> Scalar:
        team, length = self.team, lines[0].shape[-1]

        def term(position: Index) -> Scalar:
            return self._term(*(team.read(x, [*index, position]) for x in lines))

        def accumulate(position: int | Scalar, totals: Sequence[Scalar]) -> list[Scalar]:
            return [team.apply(self.combiner, *totals, term(position))]

        if length <= _MOST_UNROLLED_TERMS:
            return sums.fold(team, self.combiner, list(map(term, range(length))), self.wide)
        return team.counted_loop(length, accumulate, [self._identity], is_parallel=True)[0]

    def _my_part(self, operands: Sequence[RowArray]) -> Scalar:
        team, shape = self.team, operands[0].shape
        if team.rows.is_wide(shape):
            sources = list(map(team.indexable, operands))

            def visit(
                index: Sequence[Index], is_mine: Sequence[Scalar], totals: Sequence[Scalar]
            ) -> list[Scalar]:
                oldest, *others = totals  # They take turns, so that no step waits for the last.
                term = self._term(*(team.read(x, index, True) for x in sources))
                return [
                    *others,
                    team.where(is_mine, team.apply(self.combiner, oldest, term), oldest),
                ]

            zeros = [self._identity] * _RUNNING_TOTALS
            parts = wide.sweep(team, team.lane, shape, visit, zeros, self.combiner)
            return team.chain(self.combiner, parts)
        terms = map(self._term, *map(team.my_elements, operands))
        pairs = zip(team.rounds(shape), terms, strict=True)
        mine = [team.where(item.has_an_item, x, self._identity) for item, x in pairs]
        return sums.fold(team, self.combiner, [*mine, self._identity], self.wide)

    def _by_the_whole_team(self, operands: Sequence[RowArray]) -> Scalar:
        team, count, width = self.team, math.prod(operands[0].shape), self.team.target.shuffle_width
        total = self._all_reduce(self._my_part(operands), min(team.size, width))
        if team.size <= width:
            return total
        groups = min(team.size, count + width - 1) // width
        by_group, (group, member) = (
            team.allocate_shared((groups,), self.wide),
            team.group_and_member(width),
        )
        team.write_item(
            by_group, lanes.rounds(team, group, groups)[0], total, [team.is_below(member, 1)]
        )
        if groups <= _MOST_GROUPS_READ:
            return team.chain(self.combiner, team.in_registers(by_group).flat)
        (item,) = lanes.rounds(team, member, groups)
        mine = team.where(item.has_an_item, team.read(by_group, [item.member]), self._identity)
        return self._all_reduce(mine, width)

    def _by_groups(
        self, shape: tuple[int, ...], dtype: np.dtype, lines: Sequence[Indexable]
    ) -> RowArray:
        team, length = self.team, lines[0].shape[-1]
        sizes = [1 << k for k in range(min(team.size, team.target.shuffle_width).bit_length())]
        layers = _layers_of(lines)
        group_size = min(sizes, key=lambda size: _instructions_for(team, lines, size))
        group, member = team.group_and_member(group_size)
        dealt = lanes.rounds(team, group, math.prod(shape) // layers)
        rounds = list(itertools.product(dealt, range(layers)))
        hoisted = _registers_for_weights(team, lines, group_size)
        team.spare_registers -= hoisted
        my_lines = [[_line_of(team, x, *item, layers) for x in lines] for item in rounds]

        def terms_at(position: Index) -> list[Scalar]:
            factors = ((team.read(x, [position], bool(hoisted)) for x in xs) for xs in my_lines)
            return [self._term(*xs) for xs in factors]

        def terms_of(step: int | Scalar) -> list[Scalar]:
            return terms_at(Offset().plus(step, group_size).plus(member if group_size > 1 else 0))

        def accumulate(step: int | Scalar, totals: Sequence[Scalar]) -> list[Scalar]:
            return list(map(functools.partial(team.apply, self.combiner), totals, terms_of(step)))

        whole_steps, zeros = length // group_size, [self._identity] * len(rounds)
        is_short = whole_steps * len(rounds) <= _MOST_UNROLLED_TERMS
        if hoisted or whole_steps < 2 or (is_short and not any(isinstance(x, Lazy) for x in lines)):
            terms = list(map(terms_of, range(whole_steps)))
        else:
            terms = [
                team.counted_loop(
                    whole_steps, accumulate, zeros, is_parallel=True, combiner=self.combiner
                )
            ]
        if length % group_size:
            last = lanes.rounds(team, member, length)[-1]
            rest = terms_at(Offset(last.first).plus(last.member))
            terms.append([team.where(last.has_an_item, x, self._identity) for x in rest])
        parts = (sums.fold(team, self.combiner, x, self.wide) for x in zip(*terms, strict=True))
        totals = [team.convert(self._all_reduce(x, group_size), dtype) for x in parts]

        if group_size == layers == 1 and team.rows.is_distributed(shape):
            return team.from_my_elements(shape, totals)
        result = team.allocate_shared(shape, dtype)
        for (item, layer), total in zip(rounds, totals, strict=True):
            place = InMemory(result.memory, (math.prod(shape) // layers,), (layers,), Offset(layer))
            team.write_item(place, item, total, [team.is_below(member, 1)])
        return result


def identity_of(team: Team, combiner: str, dtype: np.dtype) -> Scalar:
    name = next(name for name, x in labels.REDUCTIONS.items() if x == combiner)
    return team.literal(1 if name == "reduce_prod" else primitives.identity(name, dtype), dtype)


def _layers_of(lines: Sequence[Indexable]) -> int:
    """A thread takes all of a short last axis, since the terms along it share most work."""
    *outer, last = [1, *(n for n in lines[0].shape[:-1] if n > 1)]
    are_lazy = all(isinstance(x, Lazy) for x in lines)
    return last if are_lazy and last <= _MOST_LAYERS and math.prod(outer) > 1 else 1


def _as_lines(team: Team, x: RowArray, rank: int) -> Indexable:
    """Returns the array with one axis in place of all those after the first `rank`."""
    reduced = [axis for axis in range(rank, len(x.shape)) if x.shape[axis] > 1]
    if isinstance(x, Lazy) and len(reduced) == 1:
        return x.view([*range(rank), *reduced], (*x.shape[:rank], x.shape[reduced[0]]))
    whole = team.in_memory(x)
    line = InMemory(whole.memory, whole.shape[rank:], whole.strides[rank:]).coalesced()
    if len(line.shape) > 1:
        return _as_lines(team, team.copy(whole), rank)
    shape, strides = whole.shape[:rank] + line.shape, whole.strides[:rank] + line.strides
    return dataclasses.replace(whole, shape=shape, strides=strides)


def _first_elements_of(lines: InMemory) -> InMemory:
    return InMemory(lines.memory, lines.shape[:-1], lines.strides[:-1], lines.offset).coalesced()


def _line_of(team: Team, lines: Indexable, item: lanes.Round, layer: int, layers: int) -> Indexable:
    if isinstance(lazy := lines, Lazy):
        last = max(axis for axis, n in enumerate(lazy.shape[:-1]) if n > 1)
        shape = [n // layers if axis == last else n for axis, n in enumerate(lazy.shape[:-1])]
        index = lanes.unravel(team, item, shape)
        index[last] = index[last].plus(layer)
        return Lazy(
            lazy.shape[-1:], lazy.dtype, lambda i: lazy.element([*index, *i]), lazy.strides[-1:]
        )
    assert isinstance(lines, InMemory)
    firsts = _first_elements_of(lines)
    offset = firsts.offset_of(lanes.unravel(team, item, firsts.shape))
    return InMemory(lines.memory, lines.shape[-1:], lines.strides[-1:], offset)


def _rounds_and_steps(team: Team, lines: Indexable, group_size: int) -> tuple[int, int]:
    *counts, length = lines.shape
    return math.ceil(math.prod(counts) * group_size / team.size), math.ceil(length / group_size)


def _registers_for_weights(team: Team, lines: Sequence[Indexable], group_size: int) -> int:
    """Returns the registers needed for the kernel's operands among the lines, or 0 if too many."""
    weights = (x for x in lines if arrays.space_of(x) is Space.OPERAND)
    words = sum(math.ceil(arrays.dtype_in(x).itemsize / 4) for x in weights)
    wanted = math.prod(_rounds_and_steps(team, lines[0], group_size)) * words
    return wanted if wanted <= team.spare_registers else 0


def _instructions_for(team: Team, lines: Sequence[Indexable], group_size: int) -> float:
    rounds, steps = _rounds_and_steps(team, lines[0], group_size)
    is_costly = all(isinstance(x, Lazy) for x in lines)
    if group_size > 1 and rounds > (_MOST_COSTLY_ROUNDS if is_costly else _MOST_ROUNDS):
        return math.inf
    hoists = _registers_for_weights(team, lines, group_size) > 0
    loaded = (x for x in lines if not (hoists and arrays.space_of(x) is Space.OPERAND))
    loads = sum(_transactions_for(team, x, group_size, rounds) for x in loaded)
    levels = group_size.bit_length() - 1
    combining = levels * (_SHUFFLE + 2 * rounds) + (_EXCHANGE if levels else 0)
    layers = _layers_of(lines)
    rounds = math.ceil(math.prod(lines[0].shape[:-1]) // layers * group_size / team.size) * layers
    return rounds * steps * (1 + loads) + combining


def _transactions_for(team: Team, lines: Indexable, group_size: int, rounds: int) -> float:
    if isinstance(lines, Lazy):  # Its sources are unknown, but likely lie as it would.
        share = group_size / min(team.size, team.target.shuffle_width)
        is_along_a_line = 0 < lines.strides[-1] <= _MOST_LAYERS
        return _LOADS_OF_A_LAZY * (2 - (share if is_along_a_line else 1 / group_size))
    if not isinstance(lines.memory, Memory):
        return 0
    firsts, lane = _first_elements_of(lines), np.arange(min(team.size, team.target.shuffle_width))
    line = np.minimum(lane // group_size, math.prod(firsts.shape) - 1)
    index = np.unravel_index(line, firsts.shape) if firsts.shape else ()
    starts = sum(i * stride for i, stride in zip(index, firsts.strides, strict=True))
    offsets = starts + lane % group_size * lines.strides[-1]
    count = team.target.transactions_for(lines.memory, offsets)
    return count if any(firsts.strides) else count / rounds  # All rounds then share one load.


def _with_reduced_axes_last(team: Team, node: Node, x: RowArray) -> RowArray:
    axes = node.eqn.params["axes"]
    view = [*(i for i in range(len(x.shape)) if i not in axes), *sorted(axes)]
    return team.view(x, view, tuple(x.shape[i] for i in view))


def _reduce(team: Team, node: Node, x: RowArray) -> RowArray:
    shape, dtype = team.type_of_result(node)
    reduction = _TeamReduction(team, labels.REDUCTIONS[node.name], dtypes.wide(dtype))
    return reduction.run(shape, dtype, _with_reduced_axes_last(team, node, x))


def _find_extreme(combiner: str, team: Team, node: Node, x: RowArray) -> RowArray:
    """Finds the least position that has the extreme, which is NaN if any element is."""
    (shape, dtype), given = team.type_of_result(node), arrays.dtype_in(x)
    lines, test = _with_reduced_axes_last(team, node, x), functools.partial(team.apply, dtype=BOOL)
    extremes = _TeamReduction(team, combiner, dtypes.wide(given)).run(shape, given, lines)

    def candidate(x: Scalar, extreme: Scalar, position: Scalar) -> Scalar:
        is_one = test("or", test("eq", x, extreme), test("ne", x, x))
        past_the_end = team.literal(lines.shape[-1], LANE)
        return team.where([is_one], team.convert(position, LANE), past_the_end)

    positions = team.tabulate(lines.shape, lambda index: team.scalar_of(index[-1]))
    broadcast = team.view(extremes, [*range(len(shape)), None], lines.shape)
    candidates = team.elementwise(candidate, lines, broadcast, positions)
    return _TeamReduction(team, "min", LANE).run(shape, dtype, candidates)


def _dot_general(team: Team, node: Node, *operands: RowArray) -> RowArray:
    of_operands, (kept,) = labels.labels_of(node)
    pairs = list(zip(operands, of_operands, strict=True))
    sizes = {label: size for x, axes in pairs for label, size in zip(axes, x.shape, strict=True)}
    order = [*kept, *(label for label in sizes if label not in kept)]
    shape = tuple(sizes[label] for label in order)
    factors = (
        team.view(x, [axes.index(label) if label in axes else None for label in order], shape)
        for x, axes in pairs
    )
    reduction = _TeamReduction(team, "add", sums.accumulation_dtype(team, node))
    return reduction.run(*team.type_of_result(node), *factors)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(labels.REDUCTIONS, _reduce),
    "argmax": functools.partial(_find_extreme, "max"),
    "argmin": functools.partial(_find_extreme, "min"),
    "dot_general": _dot_general,
}
