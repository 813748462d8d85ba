"""Reductions, running totals and products. Half precision is widened, and rounded once."""

import functools
import math
from collections.abc import Hashable, Sequence

import numpy as np
from jax import lax

from jax_cwise._compiler.ir.graph import Node
from jax_cwise._compiler.loops import arrays
from jax_cwise._compiler.loops.arrays import Array, Held
from jax_cwise._compiler.loops.plan import Obstacle, Refusal
from jax_cwise._compiler.loops.program import Scalar
from jax_cwise._compiler.loops.rules.rule import (
    Labels,
    Linearity,
    Rule,
    all_but,
    along_param,
    linear,
)
from jax_cwise._compiler.loops.thread import BOOL, Thread
from jax_cwise._core import dtypes

_REPEATED = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
COMBINERS = _REPEATED | {"and": "and", "or": "or", "xor": "xor"}
# A long sum is a few chains, so that an addition need not wait for the one before it.
_LEAST_IN_A_CHAIN, _MOST_CHAINS = 8, 4


def folded(thread: Thread, name: str, terms: Sequence[Scalar], dtype: np.dtype) -> Scalar:
    def chain(own: Sequence[Scalar]) -> Scalar:
        return functools.reduce(functools.partial(thread.apply, name), own)

    wide = [thread.convert(x, dtypes.wide(dtype)) for x in terms]
    if name == "add" and len(terms) > 1:  # XLA starts from 0, so a sum is never -0.
        wide.insert(0, thread.code.literal(0, dtypes.wide(dtype)))
    count = min(math.ceil(len(wide) / _LEAST_IN_A_CHAIN), _MOST_CHAINS)
    return thread.convert(chain([chain(wide[i::count]) for i in range(count)]), dtype)


def _grouped(x: Held, *groups: Sequence[int]) -> Held:
    """With one axis for each group of its own."""
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(sizes)


def _kept(rank: int, *gone: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in axes for axes in gone)]


def _labels_of_a_reduction(node: Node) -> Labels:
    (x,), axes = node.inputs, node.eqn.params["axes"]
    operand = all_but(() if node.name == "reduce_sum" else axes, x)
    return Labels([operand], [_kept(len(x.shape), axes)])


def _lines(thread: Thread, node: Node, x: Array) -> Held:
    """For each element of a reduction's result, its terms."""
    axes, shape = node.eqn.params["axes"], thread.rows.shape_in_a_row(node.outputs[0])
    return _grouped(thread.held(x), _kept(len(x.shape), axes), axes).reshape(*shape, -1)


def _reduce(name: str, thread: Thread, node: Node, x: Array) -> Array:
    lines, dtype = _lines(thread, node, x), thread.dtype_of(node.outputs[0])
    return arrays.filled(lines.shape[:-1], lambda i: folded(thread, name, list(lines[i]), dtype))


def _find_extreme(comparison: str, thread: Thread, node: Node, x: Array) -> Array:
    """The first NaN wins, and otherwise the first of the extremes."""
    lines, dtype = _lines(thread, node, x), thread.dtype_of(node.outputs[0])
    test = functools.partial(thread.apply, dtype=BOOL)

    def position_in(line: Held) -> Scalar:
        best, position = line[0], thread.code.literal(0, dtype)
        for k, x in enumerate(line[1:], 1):
            is_first_nan = test("and", test("ne", x, x), test("eq", best, best))
            wins = [test("or", test(comparison, x, best), is_first_nan)]
            best = thread.where(wins, x, best)
            position = thread.where(wins, thread.code.literal(k, dtype), position)
        return position

    return arrays.filled(lines.shape[:-1], lambda index: position_in(lines[index]))


def _accumulate(name: str, thread: Thread, node: Node, x: Array) -> Array:
    axis, dtype = node.eqn.params["axis"], thread.dtype_of(node.outputs[0])
    totals = arrays.mapped(lambda x: thread.convert(x, dtypes.wide(dtype)), thread.held(x))
    in_order = np.moveaxis(totals, axis, 0)[:: -1 if node.eqn.params["reverse"] else 1]
    for k in range(1, len(in_order)):
        pairs = in_order[k - 1, ...], in_order[k, ...]
        in_order[k, ...] = arrays.mapped(functools.partial(thread.apply, name), *pairs)
    return arrays.mapped(lambda x: thread.convert(x, dtype), totals)


def labels_of_a_product(node: Node) -> Labels:
    contracted, batched = node.eqn.params["dimension_numbers"]
    operands: list[list[Hashable]] = []
    result: list[Hashable] = [("batch", k) for k in range(len(batched[0]))]
    for side, x in enumerate(node.inputs):
        own = {axis: (side, axis) for axis in _kept(len(x.shape), contracted[side], batched[side])}
        shared = {axis: ("sum", k) for k, axis in enumerate(contracted[side])}
        shared |= {axis: ("batch", k) for k, axis in enumerate(batched[side])}
        operands.append([shared.get(axis) or own[axis] for axis in range(len(x.shape))])
        result += own.values()
    return Labels(operands, [result])


def dtype_of_products(thread: Thread, node: Node) -> np.dtype:
    """Operands may be wider than the result."""
    if not isinstance(node.eqn.params["precision"], tuple | lax.Precision | None):
        raise Refusal(Obstacle.UNKNOWN_PARAMETER, node, "precision")  # It names an algorithm.
    candidates = (dtypes.wide(thread.dtype_of(x)) for x in node.outputs + node.inputs)
    return max(candidates, key=lambda x: x.itemsize)


def _multiply(thread: Thread, node: Node, *operands: Array) -> Array:
    dtype, shape = thread.dtype_of(node.outputs[0]), thread.rows.shape_in_a_row(node.outputs[0])
    wide = dtype_of_products(thread, node)

    def matrices(x: Array, contracted: Sequence[int], batched: Sequence[int]) -> Held:
        elements = arrays.mapped(lambda x: thread.convert(x, wide), thread.held(x))
        return _grouped(elements, batched, _kept(elements.ndim, contracted, batched), contracted)

    left, right = map(matrices, operands, *node.eqn.params["dimension_numbers"])
    thread.code.make_room(left.size * right.shape[1])

    def element(index: tuple[int, ...]) -> Scalar:
        batch, i, j = index
        pairs = zip(left[batch, i], right[batch, j], strict=True)
        terms = [thread.apply("mul", *pair) for pair in pairs]
        return thread.convert(folded(thread, "add", terms, wide), dtype)

    return arrays.filled((*left.shape[:2], right.shape[1]), element).reshape(shape)


def _reduction(name: str) -> Rule:
    rule = Rule(_labels_of_a_reduction, functools.partial(_reduce, name))
    return rule._replace(linearity=linear) if name == "add" else rule


def _search(comparison: str) -> Rule:
    run = functools.partial(_find_extreme, comparison)
    return Rule(_labels_of_a_reduction, run)


def _running(name: str) -> Rule:
    rule = Rule(along_param("axis"), functools.partial(_accumulate, name))
    return rule._replace(linearity=linear) if name == "add" else rule


RULES = {
    **{f"reduce_{kind}": _reduction(name) for kind, name in COMBINERS.items()},
    **{f"cum{kind}": _running(name) for kind, name in _REPEATED.items()},
    "argmax": _search("gt"),
    "argmin": _search("lt"),
    "dot_general": Rule(
        labels_of_a_product,
        _multiply,
        lambda _: Linearity(factors=(0, 1)),
    ),
}
