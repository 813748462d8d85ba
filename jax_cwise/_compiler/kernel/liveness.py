"""Liveness analysis: which scalars are still needed at each point of a program."""

from collections.abc import Iterable, Set

from jax_cwise._compiler.kernel import language
from jax_cwise._compiler.kernel.language import Block, Repeat, Scalar, Statement, Switch


def live_before(statement: Statement) -> set[Scalar]:
    """Returns the scalars from outside the statement that it or its blocks read."""
    if isinstance(statement, Repeat):
        return _captured_by(statement).union(x.first for x in statement.variables)
    if isinstance(statement, Switch):
        return {statement.number}.union(*(_live_at_the_start(*case) for case in statement.cases))
    return set(language.reads_of(statement))


def words_in(scalars: Iterable[Scalar]) -> int:
    """Returns the number of 32-bit words that the scalars need."""
    return sum(-(-x.dtype.itemsize // 4) for x in scalars if not x.is_constant)


def most_live_words(block: Block, live_after: Set[Scalar] = frozenset()) -> int:
    """Returns the register pressure: the most words that are live at any point of the block."""
    live = set(live_after)
    most = count = words_in(live)
    for statement in reversed(block):
        defined = live.intersection(language.results_of(statement))
        live -= defined
        if isinstance(statement, Repeat):
            at_the_end = live.union(_captured_by(statement), (x.next for x in statement.variables))
            most = max(most, most_live_words(statement.body, at_the_end))
        for case in statement.cases if isinstance(statement, Switch) else ():
            most = max(most, most_live_words(case.body, live.union(case.results)))
        new = live_before(statement) - live
        live |= new
        count += words_in(new) - words_in(defined)
        most = max(most, count)
    return most


def _captured_by(loop: Repeat) -> set[Scalar]:
    live = _live_at_the_start(loop.body, (x.next for x in loop.variables))
    return live.difference(language.arguments_of_the_body(loop))


def _live_at_the_start(block: Block, results: Iterable[Scalar]) -> set[Scalar]:
    live = set(results)
    for statement in reversed(block):
        live.difference_update(language.results_of(statement))
        live |= live_before(statement)
    return live
