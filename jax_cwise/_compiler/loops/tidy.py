"""Drops what no result needs, and fuses multiplications into additions."""

import collections
from collections.abc import Mapping, Set

import numpy as np

from jax_cwise._compiler.ir.graph import reachable
from jax_cwise._compiler.loops import program
from jax_cwise._compiler.loops.program import (
    Block,
    Case,
    Compute,
    Declare,
    ExitUnless,
    Load,
    Memory,
    Program,
    Repeat,
    Scalar,
    Space,
    Statement,
    Store,
    Switch,
)

MULTIPLY_ADD = "fma({0}, {1}, {2})"
# By the sum's primitive and the position of the product in it.
_FUSED = {
    ("add", 0): MULTIPLY_ADD,
    ("add", 1): MULTIPLY_ADD,
    ("sub", 0): "fma({0}, {1}, -{2})",
    ("sub", 1): "fma(-{0}, {1}, {2})",
}


def tidy(code: Program) -> Program:
    body = _without_dead_work(code.body)
    return code._replace(body=_without_dead_work(_contracted(body, program.uses_in(body))))


def _without_dead_work(body: Block) -> Block:
    roots: list[Scalar | Memory] = []
    sources: dict[Scalar | Memory, list[Scalar | Memory]] = collections.defaultdict(list)
    for statement in program.walk(body):
        if isinstance(statement, ExitUnless):
            roots.append(statement.predicate)
        elif isinstance(statement, Store):
            sources[statement.memory] += program.reads_of(statement)
            roots += [statement.memory] * (
                statement.memory.space not in (Space.LOCAL, Space.SHARED)
            )
        elif isinstance(statement, Load):
            sources[statement.result] = [statement.memory, *statement.offset.indices]
        elif isinstance(statement, Compute):
            sources[statement.result] = [*statement.operands]
        elif isinstance(statement, Repeat):
            for first, current, following, last in statement.variables:
                sources[current], sources[last] = [first, following], [current]
        elif isinstance(statement, Switch):
            roots.append(statement.number)
            for position, result in enumerate(statement.results):
                sources[result] = [case.results[position] for case in statement.cases]
    return _keeping(set(reachable(roots, sources.__getitem__)), body)


def _keeping(live: Set[Scalar | Memory], block: Block) -> Block:
    def trimmed(statement: Statement) -> Statement:
        if isinstance(statement, Repeat):
            variables = [x for x in statement.variables if x.current in live]
            return statement._replace(variables=variables, body=_keeping(live, statement.body))
        if isinstance(statement, Switch):
            kept = [i for i, x in enumerate(statement.results) if x in live]
            cases = [
                Case(_keeping(live, x.body), [x.results[i] for i in kept]) for x in statement.cases
            ]
            return Switch([statement.results[i] for i in kept], statement.number, cases)
        return statement

    def is_needed(statement: Statement) -> bool:
        if isinstance(statement, Store | Declare):
            return statement.memory in live
        return not isinstance(statement, Compute | Load) or statement.result in live

    return [trimmed(x) for x in block if is_needed(x)]


def _contracted(block: Block, uses: Mapping[Scalar, int]) -> Block:
    """A product is fused into all of its uses or into none, so it has one value in all of them."""
    made = {x.result: x for x in block if isinstance(x, Compute)}
    candidates = {
        x
        for x, own in made.items()
        if own.primitive == "mul" and x.dtype in (np.float32, np.float64)
    }
    addends: dict[Scalar, list[Scalar]] = collections.defaultdict(list)
    for own in made.values():
        if (own.primitive.removesuffix("_any"), 0) in _FUSED:
            for x, other in own.operands, own.operands[::-1]:
                addends[x].append(other)
    readers: dict[Scalar, list[Scalar]] = collections.defaultdict(list)
    for statement in block:
        for x in program.read_from_outside(statement):
            readers[x] += program.results_of(statement)

    def can_fuse(product: Scalar) -> bool:
        others = addends[product]
        if len(others) != uses[product] or len(others) == 1:
            return len(others) == uses[product]
        # An addition takes in one product. And `p - (p + 0)` must be 0, not the rounding error.
        downstream = reachable([product], readers.__getitem__)
        return candidates.isdisjoint(others) and set(others).isdisjoint(downstream)

    products = {x: made[x] for x in candidates if can_fuse(x)}

    def contracted(statement: Statement) -> Statement:
        if not isinstance(statement, Compute):
            return program.with_blocks(statement, lambda inner: _contracted(inner, uses))
        for position, x in enumerate(statement.operands):
            if x in products and (
                text := _FUSED.get((statement.primitive.removesuffix("_any"), position))
            ):
                operands = [*products[x].operands, statement.operands[1 - position]]
                return Compute(statement.result, text, operands, statement.size)
        return statement

    return list(map(contracted, block))
