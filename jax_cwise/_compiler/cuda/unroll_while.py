"""Unrolls the while loops that count through a few numbers, and index a short array with them.

Such are the stages of a Runge-Kutta step. In each copy of the body the index is a constant, so the
array is plain registers.
"""

from collections.abc import Iterator, Mapping

from jax_cwise._compiler.cuda import prices
from jax_cwise._compiler.kernel import language
from jax_cwise._compiler.kernel.language import Block, Compute, Program, Repeat, Scalar, Statement

_MOST_INSTRUCTIONS = 2500  # In all the copies together.
Definitions = Mapping[Scalar, Compute]


def unroll_while_loops(program: Program) -> Program:
    definitions = {x.result: x for x in language.walk(program.body) if isinstance(x, Compute)}

    def marked(statement: Statement) -> Statement:
        statement = language.map_blocks(statement, lambda block: list(map(marked, block)))
        if isinstance(statement, Repeat) and (unrolling := _unrolling_of(statement, definitions)):
            return statement._replace(unrolling=unrolling, body=_skipping_zeros(statement.body))
        return statement

    return program._replace(body=list(map(marked, program.body)))


def _unrolling_of(loop: Repeat, definitions: Definitions) -> language.Unrolling | None:
    within = list(language.walk(loop.body))
    stores = (x for x in within if isinstance(x, language.Store) and x.offset.terms)
    is_innermost = not any(isinstance(x, Repeat) for x in within)
    if not is_innermost or not any(prices.stays_in_registers(x.memory) for x in stores):
        return None
    # The last test is left out, so it must do nothing but compute.
    test = next(x for x in loop.body if not isinstance(x, Compute))
    if not isinstance(test, language.ExitUnless):
        return None
    size = sum(map(prices.size_of, within))
    counters = {x.current: x for x in loop.variables if _counts_up(x, definitions)}
    for x, limit in _upper_bounds(test.predicate, definitions):
        if x in counters and 0 < limit * size <= _MOST_INSTRUCTIONS:
            return language.Unrolling(counters[x], limit)
    return None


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


def _skipping_zeros(body: Block) -> Block:
    """Lets NVRTC drop the products of a tableau's zeros with the slopes that are still zero.

    It can see that both are zero, but would add the product in case the sum so far is -0.
    """
    loads = (x for x in body if isinstance(x, language.Load))
    weights = {x.result for x in loads if x.memory.contents is not None and 0 in x.memory.contents}

    def skipping(statement: Statement) -> Statement:
        match statement:
            case Compute(_, "fma", [x, y, _], {"negated": ()}) if x in weights or y in weights:
                return statement._replace(params={"negated": (), "skips_zeros": True})
        return statement

    return list(map(skipping, body))
