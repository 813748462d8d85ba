"""Unrolls the while loops that count through a few numbers, and index a short array with them.

Such are the stages of a Runge-Kutta step. In each copy of the body the index is a constant, so the
array is plain registers.
"""

from jax_cwise._compiler.cuda import prices
from jax_cwise._compiler.kernel import counters, language
from jax_cwise._compiler.kernel.language import Block, Compute, Program, Repeat, Statement

_MOST_INSTRUCTIONS = 2500  # In all the copies together.


def unroll_while_loops(program: Program) -> Program:
    definitions = counters.definitions_in(program)

    def marked(statement: Statement) -> Statement:
        statement = language.map_blocks(statement, lambda block: list(map(marked, block)))
        if isinstance(statement, Repeat) and (unrolling := _unrolling_of(statement, definitions)):
            return statement._replace(unrolling=unrolling, body=_skipping_zeros(statement.body))
        return statement

    return program._replace(body=list(map(marked, program.body)))


def _unrolling_of(loop: Repeat, definitions: counters.Definitions) -> language.Unrolling | None:
    within = list(language.walk(loop.body))
    stores = (x for x in within if isinstance(x, language.Store) and x.offset.terms)
    is_innermost = not any(isinstance(x, Repeat) for x in within)
    if not is_innermost or not any(prices.stays_in_registers(x.memory) for x in stores):
        return None
    size = sum(map(prices.size_of, within))
    found = counters.counters_of(loop, definitions)
    return next((x for x in found if x.limit * size <= _MOST_INSTRUCTIONS), None)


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
