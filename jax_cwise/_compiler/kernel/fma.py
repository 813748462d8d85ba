"""Fuses multiplications into the additions that use them.

A product is fused into all of its uses or into none, so that it has one value in all of them.
Otherwise `x * s - max(x * s)` would not reach 0. The target's compiler must fuse nothing more.
"""

import collections
from collections.abc import Mapping

import numpy as np

from jax_cwise._compiler.ir.graph import reachable
from jax_cwise._compiler.kernel import language, liveness
from jax_cwise._compiler.kernel.dead_code import remove_dead_code
from jax_cwise._compiler.kernel.language import Block, Compute, Program, Scalar, Statement

_ADDITIONS = "add", "add_any", "sub"


def fuse_products(program: Program) -> Program:
    body = _fused(program.body, language.count_uses(program.body))
    return remove_dead_code(program._replace(body=body))


def _fused(block: Block, uses: Mapping[Scalar, int]) -> Block:
    products = _products_to_fuse(block, uses)

    def fused(statement: Statement) -> Statement:
        if not isinstance(statement, Compute) or statement.operation not in _ADDITIONS:
            return language.map_blocks(statement, lambda inner: _fused(inner, uses))
        for position, x in enumerate(statement.operands):
            if x in products:
                operands = [*products[x].operands, statement.operands[1 - position]]
                negated = ((2,), (0,))[position] if statement.operation == "sub" else ()
                return Compute(statement.result, "fma", operands, {"negated": negated})
        return statement

    return list(map(fused, block))


def _products_to_fuse(block: Block, uses: Mapping[Scalar, int]) -> dict[Scalar, Compute]:
    products: dict[Scalar, Compute] = {}
    addends, readers = (collections.defaultdict[Scalar, list[Scalar]](list) for _ in range(2))
    for statement in block:
        for x in liveness.live_before(statement):
            readers[x] += language.results_of(statement)
        match statement:
            case Compute(result, "mul", _, params) if result.dtype in (np.float32, np.float64):
                products |= {} if params.get("exact") else {result: statement}
            case Compute(_, operation, [x, y]) if operation in _ADDITIONS:
                addends[x].append(y)
                addends[y].append(x)

    def can_fuse(product: Scalar) -> bool:
        others = set(addends[product])
        if len(addends[product]) != uses[product]:
            return False
        # An addition takes in only one product. And `p - (p + 0)` must be 0.
        return uses[product] == 1 or (
            others.isdisjoint(products)
            and others.isdisjoint(reachable([product], readers.__getitem__))
        )

    return {x: statement for x, statement in products.items() if can_fuse(x)}
