"""`jax.random`. An element's bits depend only on its key and its position, so rows never meet."""

import functools
from collections.abc import Sequence

import numpy as np

from jax_cwise._compiler.cuda.scalars import C_TYPES
from jax_cwise._compiler.ir.graph import Node
from jax_cwise._compiler.ir.primitives import THREEFRY_SIZE
from jax_cwise._compiler.loops import arrays
from jax_cwise._compiler.loops.arrays import Array
from jax_cwise._compiler.loops.program import POSITION, Index, Scalar
from jax_cwise._compiler.loops.rules.rule import Labels, Rule, all_but, along
from jax_cwise._compiler.loops.thread import KEY, Thread, dtype_of
from jax_cwise._core import compat

HASHING = {"random_bits", "random_split", "random_fold_in"}
_WORD = np.dtype(np.uint32)


def has_a_counter_for_each_element(node: Node) -> bool:
    return node.name not in ("random_bits", "random_split") or compat.counts_each_element(node.eqn)


def _draw(thread: Thread, node: Node, keys: Array) -> Array:
    (result,), rank = node.outputs, len(keys.shape)
    shape, dtype = thread.rows.shape_in_a_row(result), dtype_of(result)
    function = "Threefry" if node.name == "random_split" else f"RandomBits<{C_TYPES[dtype]}>"
    strides = arrays.contiguous_strides(result.shape[rank:])
    counter_text = " + ".join(f"{{{i}}} * {stride}ll" for i, stride in enumerate(strides)) or "0"

    def counter_at(index: Sequence[Index]) -> Scalar:
        return thread.code.compute(counter_text, thread.index_in(result, index)[rank:], POSITION)

    def element(*operands: Scalar) -> Scalar:
        return thread.code.compute(f"lax::{function}({{0}}, {{1}})", operands, dtype, THREEFRY_SIZE)

    view = [*range(rank), *[None] * len(strides)]
    return thread.mapped(
        element, thread.viewed(keys, view, shape), thread.filled(shape, counter_at)
    )


def _on_each(text: str, size: int, thread: Thread, _: Node, *operands: Array) -> Array:
    def element(*scalars: Scalar) -> Scalar:
        return thread.code.compute(text, scalars, KEY, size)

    return thread.mapped(element, *operands)


def _labels_of_a_wrap(node: Node) -> Labels:
    keys = all_but((), node.outputs[0])
    return Labels([[*keys, None]], [keys])


def _labels_of_an_unwrap(node: Node) -> Labels:
    keys = all_but((), node.inputs[0])
    return Labels([keys], [[*keys, None]])


def _wrap(thread: Thread, node: Node, words: Array) -> Array:
    held = thread.held(words)
    return _on_each("lax::KeyOfWords({0}, {1})", 0, thread, node, held[..., 0], held[..., 1])


def _unwrap(thread: Thread, _: Node, keys: Array) -> Array:
    held = thread.held(keys)
    return arrays.filled(
        (*held.shape, 2),
        lambda i: thread.code.compute(f"{{0}} >> {32 * i[-1]}", [held[i[:-1]]], _WORD, 0),
    )


_APART = along(lambda _: ())
_SEED = "lax::KeyOfWords(lax::Unsigned({0}) >> 32, {0})"
RULES = {
    "random_bits": Rule(_APART, _draw),
    "random_split": Rule(_APART, _draw),
    "random_fold_in": Rule(
        _APART, functools.partial(_on_each, "lax::Threefry({0}, {1})", THREEFRY_SIZE)
    ),
    "random_seed": Rule(_APART, functools.partial(_on_each, _SEED, 1)),
    "random_wrap": Rule(_labels_of_a_wrap, _wrap),
    "random_unwrap": Rule(_labels_of_an_unwrap, _unwrap),
}
