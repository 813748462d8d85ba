"""Recognises while loops that count up to a literal, like the stages of a Runge-Kutta step."""

from collections.abc import Iterator, Mapping

from jax_cwise._compiler.kernel import language
from jax_cwise._compiler.kernel.language import Compute, Program, Repeat, Scalar

Definitions = Mapping[Scalar, Compute]


def definitions_in(program: Program) -> Definitions:
    return {x.result: x for x in language.walk(program.body) if isinstance(x, Compute)}


def counters_of(loop: Repeat, definitions: Definitions) -> Iterator[language.Unrolling]:
    """Yields each variable that goes up by one, with a limit that it stays below in the body."""
    # A counted loop leaves the last test out, so that must do nothing but compute.
    test = next((x for x in loop.body if not isinstance(x, Compute)), None)
    if isinstance(test, language.ExitUnless):
        counters = {x.current: x for x in loop.variables if _counts_up(x, definitions)}
        for x, limit in _upper_bounds(test.predicate, definitions):
            if x in counters and limit > 0:
                yield language.Unrolling(counters[x], limit)


def _counts_up(variable: language.Variable, definitions: Definitions) -> bool:
    """Returns whether the variable goes up by one, from a literal integer that is not negative."""
    step, start = definitions.get(variable.next), definitions.get(variable.first)
    if step is None or step.operation != "add" or variable.current.dtype.kind not in "iu":
        return False
    old, added = step.operands
    firsts = start.operands[1:] if start and start.operation == "select_n" else [variable.first]
    starts_at_a_count = all(x.literal is not None and x.literal >= 0 for x in firsts)
    return starts_at_a_count and old is variable.current and added.literal == 1


def _upper_bounds(predicate: Scalar, definitions: Definitions) -> Iterator[tuple[Scalar, int]]:
    """Yields the integers that are less than a literal whenever the predicate is true."""
    match definitions.get(predicate):
        case Compute(_, "and", both):
            for x in both:
                yield from _upper_bounds(x, definitions)
        case Compute(_, "lt", [x, limit]) if limit.literal is not None and x.dtype.kind in "iu":
            yield x, int(limit.literal)
