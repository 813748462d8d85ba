"""Gives each of a few wide rows a *cluster* of blocks, which share out the row's long sums.

A block runs on one processor, so a few rows would leave most of the GPU idle. Here every block of
a cluster runs the row's whole program, and the first one stores the results. Only a long sum is
split: each block takes some of its iterations, and the blocks exchange their parts through scratch.
All of them combine the parts in the same order, so they have the same bits and take the same path.
"""

import math

from jax_cwise._compiler.cuda import prices
from jax_cwise._compiler.kernel import language
from jax_cwise._compiler.kernel.builder import Builder
from jax_cwise._compiler.kernel.language import (
    LANE,
    Barrier,
    Block,
    Compute,
    Memory,
    Offset,
    Program,
    Repeat,
    Scalar,
    Space,
    Statement,
    Store,
)
from jax_cwise._compiler.kernel.target import total_of

CAPABILITIES = frozenset({90, 100, 103})  # Those on which a cluster of eight always fits.
_SIZES = 8, 4
_MOST_BLOCKS = 112  # A cluster cannot span two groups of processors, which leaves some unused.
_CLEARLY_QUICKER = 0.75


def spread_over_clusters(program: Program) -> Program:
    rows = math.prod(program.grid)
    size = next((n for n in _SIZES if rows * n <= _MOST_BLOCKS), None)
    updates_in_place = any(x.space is Space.IN_PLACE for x in program.results)
    if size is None or program.team_size <= prices.WARP or updates_in_place:
        return program
    spread = _Spreader(program, size).run()
    pays = _cycles(spread.body, spread) < _CLEARLY_QUICKER * _cycles(program.body, program)
    return spread if pays else program


def _cycles(block: Block, program: Program) -> float:
    return total_of(lambda x: prices.cycles_in_a_lone_block(x, program.team_size), block)


class _Spreader:
    def __init__(self, program: Program, size: int) -> None:
        self._program, self._rank = program, Scalar(LANE, bound=size)
        self._is_first = Scalar(language.BOOL)
        self._scratch: list[Memory] = []

    def run(self) -> Program:
        program = self._program
        test = Compute(self._is_first, "is_below", [self._rank], {"limit": 1})
        body = [test, *self._spread(program.body)]
        return program._replace(
            coordinates=[*program.coordinates, self._rank],
            body=body,
            results=[*self._scratch, *program.results],
            overwritten=0,  # Another block may still be reading the operand.
            cluster_size=self._rank.bound,
        )

    def _spread(self, block: Block) -> Block:
        spread, has_met = list[Statement](), False
        for x in block:
            if isinstance(x, Store) and x.memory.space is Space.RESULT:
                spread.append(x._replace(predicates=[*x.predicates, self._is_first]))
            elif isinstance(x, Repeat) and (split := self._split(x)):
                # Before a sum's parts are stored again, every block must have read the last ones.
                # The barrier of an earlier sum in this block sees to that.
                spread += split if has_met else [Barrier(across_the_cluster=True), *split]
                has_met = True
            else:
                spread.append(language.map_blocks(x, self._spread))
        return spread

    def _split(self, x: Repeat) -> Block | None:
        """Returns None unless the loop is a sum that is long enough to repay the exchange."""
        if x.combiner is None or not x.variables:
            return None
        parts = [variable._replace(last=Scalar(variable.last.dtype)) for variable in x.variables]
        totals = [variable.last for variable in x.variables]
        scratch, exchange = self._exchange([y.last for y in parts], totals, x.combiner)
        split = [self._my_share_of(x._replace(variables=parts)), *exchange]
        if _cycles(split, self._program) >= _cycles([x], self._program):
            return None
        self._scratch.append(scratch)
        return split

    def _my_share_of(self, loop: Repeat) -> Repeat:
        """The blocks take turns at the iterations of the nest's longest loop."""
        assert loop.counter is not None
        count, size = loop.counter.bound, self._rank.bound
        currents = [x.current for x in loop.variables]
        for number, x in enumerate(loop.body):
            is_nested = isinstance(x, Repeat) and [y.first for y in x.variables] == currents
            if isinstance(x, Repeat) and is_nested and x.counter and x.counter.bound > count:
                body = [*loop.body[:number], self._my_share_of(x), *loop.body[number + 1 :]]
                return loop._replace(body=body)

        turn = Scalar(LANE, bound=math.ceil(count / size))
        before, after = Builder(math.inf), Builder(math.inf)
        due = before.scalar_of(Offset().plus(turn, size).plus(self._rank))
        before.add(Compute(loop.counter, "limit_index", [due]))
        is_real = [before.is_below(due, count)] if count % size else []
        variables = [
            x._replace(next=after.where(is_real, x.next, x.current)) for x in loop.variables
        ]
        body = [*before.statements, *loop.body, *after.statements]
        return loop._replace(variables=variables, body=body, counter=turn)

    def _exchange(
        self, parts: list[Scalar], totals: list[Scalar], combiner: str
    ) -> tuple[Memory, Block]:
        """Each thread combines its parts with those of the same lane in the other blocks."""
        program, dtype = self._program, parts[0].dtype
        shape = *program.grid, len(parts), self._rank.bound, program.team_size
        scratch = Memory(Space.SCRATCH, dtype, shape)

        def place(number: int, rank: int | Scalar) -> Offset:
            return scratch.offset_at(*program.coordinates, number, rank, program.lane)

        builder = Builder(math.inf)
        for number, part in enumerate(parts):
            builder.add(Store(part, scratch, place(number, self._rank)))
        builder.add(Barrier(across_the_cluster=True))
        for number, total in enumerate(totals):
            ranks = range(self._rank.bound)
            *others, last = (builder.load(scratch, place(number, x), False) for x in ranks)
            builder.add(Compute(total, combiner, [builder.chain(combiner, others), last]))
        return scratch, builder.statements
