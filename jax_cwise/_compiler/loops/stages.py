"""Finds the `while_loop`s that count through a few numbers, and index a short array with them.

Such are the stages of a Runge-Kutta step. Once the body is written out for each number, it has no
index to search for.
"""

from collections.abc import Iterator, Mapping
from typing import TypeGuard

from jax_cwise._compiler.loops import cost as loop_cost
from jax_cwise._compiler.loops import program
from jax_cwise._compiler.loops.program import (
    Block,
    Compute,
    ExitUnless,
    Load,
    Program,
    Repeat,
    Scalar,
    Stages,
    Statement,
    Store,
    Variable,
)
from jax_cwise._compiler.loops.tidy import MULTIPLY_ADD
from jax_cwise._core import cost

_Makers = Mapping[Scalar, Compute]


def mark_stages(code: Program) -> Program:
    makers = {x.result: x for x in program.walk(code.body) if isinstance(x, Compute)}

    def marked(block: Block) -> Block:
        inner_first = (program.with_blocks(x, marked) for x in block)
        return [_in_stages(x, makers) if _may_gain(x) else x for x in inner_first]

    return code._replace(body=marked(code.body))


def _may_gain(statement: Statement) -> TypeGuard[Repeat]:
    if not isinstance(statement, Repeat) or statement.counter is not None:
        return False
    within = list(program.walk(statement.body))
    stores = (x for x in within if isinstance(x, Store))
    is_innermost = not any(isinstance(x, Repeat) for x in within)
    return is_innermost and any(program.is_searched(x.memory) and x.offset.terms for x in stores)


def _in_stages(loop: Repeat, makers: _Makers) -> Repeat:
    stages = _stages_of(loop, makers)
    return loop._replace(stages=stages, body=_skipping_zeros(loop.body)) if stages else loop


def _skipping_zeros(body: Block) -> Block:
    """Half a tableau is zeros, which meet the slopes that are still zero.

    The C++ compiler can see both. It would add each product all the same, lest the sum be -0.
    """
    loads = (x for x in body if isinstance(x, Load))
    weights = {x.result for x in loads if x.memory.contents is not None and 0 in x.memory.contents}

    def skipping(x: Statement) -> Statement:
        if isinstance(x, Compute) and x.text == MULTIPLY_ADD and weights & {*x.operands[:2]}:
            return x._replace(text="{0} == 0 && {1} == 0 ? {2} : " + MULTIPLY_ADD)
        return x

    return list(map(skipping, body))


def _stages_of(loop: Repeat, makers: _Makers) -> Stages | None:
    """The last test is left out, so it must do no more than compute."""
    test = next(x for x in loop.body if not isinstance(x, Compute))
    if not isinstance(test, ExitUnless):
        return None
    size = sum(map(loop_cost.size_of, program.walk(loop.body)))
    counters = {x.current: x for x in loop.variables if _counts_up(x, makers)}
    for x, limit in _limits_by(test.predicate, makers):
        if x in counters and 0 < limit * size <= cost.MOST_INSTRUCTIONS_IN_STAGES:
            return Stages(counters[x], limit)
    return None


def _counts_up(variable: Variable, makers: _Makers) -> bool:
    """Whether it goes up by one, from an integer that is not negative."""
    step, choice = makers.get(variable.next), makers.get(variable.first)
    if step is None or step.primitive != "add" or variable.current.dtype.kind not in "iu":
        return False
    old, added = step.operands
    firsts = choice.operands[1:] if choice and choice.primitive == "select_n" else [variable.first]
    is_from_a_count = all(x.literal is not None and x.literal >= 0 for x in firsts)
    return is_from_a_count and old is variable.current and added.literal == 1


def _limits_by(predicate: Scalar, makers: _Makers) -> Iterator[tuple[Scalar, int]]:
    """The integers that are less than a known number wherever the predicate holds."""
    match makers.get(predicate):
        case Compute(primitive="and", operands=both):
            for x in both:
                yield from _limits_by(x, makers)
        case Compute(primitive="lt", operands=[x, limit]):
            if limit.literal is not None and x.dtype.kind in "iu":
                yield x, int(limit.literal)
