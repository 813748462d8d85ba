"""Reductions, cumulative sums and products. Half precision is widened, and rounded once."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jax_cwise._compiler.ir.graph import Node
from jax_cwise._compiler.ir.refusal import Obstacle, Refusal
from jax_cwise._compiler.kernel.language import BOOL, Scalar
from jax_cwise._compiler.loops.lowering import arrays
from jax_cwise._compiler.loops.lowering.arrays import InRegisters, RowArray
from jax_cwise._compiler.loops.lowering.thread import Thread
from jax_cwise._compiler.loops.nest import labels
from jax_cwise._core import dtypes

# A long sum is a few chains, so that an addition need not wait for the one before it.
_LEAST_IN_A_CHAIN, _MOST_CHAINS = 8, 4


def fold(thread: Thread, combiner: str, terms: Sequence[Scalar], dtype: np.dtype) -> Scalar:
    chain = functools.partial(thread.chain, combiner)
    wide = [thread.convert(x, dtypes.wide(dtype)) for x in terms]
    if combiner == "add" and len(terms) > 1:  # XLA starts from 0, so a sum is never -0.
        wide.insert(0, thread.literal(0, dtypes.wide(dtype)))
    count = min(math.ceil(len(wide) / _LEAST_IN_A_CHAIN), _MOST_CHAINS)
    return thread.convert(chain([chain(wide[i::count]) for i in range(count)]), dtype)


def accumulation_dtype(thread: Thread, product: Node) -> np.dtype:
    """Returns the widest dtype of a `dot_general`, whose operands may be wider than its result."""
    if not isinstance(product.eqn.params["precision"], tuple | lax.Precision | None):
        raise Refusal(Obstacle.UNKNOWN_PARAMETER, product, "precision")  # It names an algorithm.
    candidates = (dtypes.wide(thread.rows.dtype_of(x)) for x in product.outputs + product.inputs)
    return max(candidates, key=lambda x: x.itemsize)


def _merge_axes(x: InRegisters, *groups: Sequence[int]) -> InRegisters:
    """Returns the array with one axis for each group of its axes."""
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(sizes)


def _other_axes(rank: int, *groups: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in group for group in groups)]


def _terms_of(thread: Thread, reduction: Node, x: RowArray) -> InRegisters:
    """Returns an array with the result's axes, and a last axis for the terms of each element."""
    axes, (shape, _) = reduction.eqn.params["axes"], thread.type_of_result(reduction)
    kept = _other_axes(len(x.shape), axes)
    return _merge_axes(thread.in_registers(x), kept, axes).reshape(*shape, -1)


def _reduce(thread: Thread, node: Node, x: RowArray) -> RowArray:
    terms, (shape, dtype) = _terms_of(thread, node, x), thread.type_of_result(node)
    combiner = labels.REDUCTIONS[node.name]
    return arrays.tabulate(shape, lambda i: fold(thread, combiner, [*terms[i]], dtype))


def _find_extreme(comparison: str, thread: Thread, node: Node, x: RowArray) -> RowArray:
    """The first NaN wins, and otherwise the first of the extremes."""
    terms, (shape, dtype) = _terms_of(thread, node, x), thread.type_of_result(node)
    test = functools.partial(thread.apply, dtype=BOOL)

    def position_in(line: InRegisters) -> Scalar:
        best, position = line[0], thread.literal(0, dtype)
        for k, x in enumerate(line[1:], 1):
            is_first_nan = test("and", test("ne", x, x), test("eq", best, best))
            wins = [test("or", test(comparison, x, best), is_first_nan)]
            best = thread.where(wins, x, best)
            position = thread.where(wins, thread.literal(k, dtype), position)
        return position

    return arrays.tabulate(shape, lambda index: position_in(terms[index]))


def _accumulate(thread: Thread, node: Node, x: RowArray) -> RowArray:
    (_, dtype) = thread.type_of_result(node)
    combine = functools.partial(thread.apply, labels.CUMULATIVE[node.name])
    totals = thread.converted(x, dtypes.wide(dtype))
    direction = -1 if node.eqn.params["reverse"] else 1
    in_order = np.moveaxis(totals, node.eqn.params["axis"], 0)[::direction]
    for k in range(1, len(in_order)):
        in_order[k, ...] = arrays.elementwise(combine, in_order[k - 1, ...], in_order[k, ...])
    return thread.converted(totals, dtype)


def _dot_general(thread: Thread, node: Node, *operands: RowArray) -> RowArray:
    (shape, dtype), wide = thread.type_of_result(node), accumulation_dtype(thread, node)

    def matrices(x: RowArray, contracted: Sequence[int], batched: Sequence[int]) -> InRegisters:
        free = _other_axes(len(x.shape), contracted, batched)
        return _merge_axes(thread.converted(x, wide), batched, free, contracted)

    left, right = map(matrices, operands, *node.eqn.params["dimension_numbers"])
    thread.reserve(left.size * right.shape[1])

    def element(index: tuple[int, ...]) -> Scalar:
        batch, i, j = index
        terms = list(map(functools.partial(thread.apply, "mul"), left[batch, i], right[batch, j]))
        return thread.convert(fold(thread, "add", terms, wide), dtype)

    return arrays.tabulate((*left.shape[:2], right.shape[1]), element).reshape(shape)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(labels.REDUCTIONS, _reduce),
    **dict.fromkeys(labels.CUMULATIVE, _accumulate),
    "argmax": functools.partial(_find_extreme, "gt"),
    "argmin": functools.partial(_find_extreme, "lt"),
    "dot_general": _dot_general,
}
