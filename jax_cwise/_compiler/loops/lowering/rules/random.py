"""The primitives of `jax.random`. An element's bits are a hash of its key and its position."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_cwise._compiler.ir.graph import Node
from jax_cwise._compiler.kernel.language import (
    KEY,
    POSITION,
    Index,
    Offset,
    Scalar,
    contiguous_strides,
)
from jax_cwise._compiler.loops.lowering import arrays
from jax_cwise._compiler.loops.lowering.arrays import RowArray
from jax_cwise._compiler.loops.lowering.thread import Thread

_WORD = np.dtype(np.uint32)


def _draw(operation: str, thread: Thread, node: Node, keys: RowArray) -> RowArray:
    (result,), (shape, dtype), rank = node.outputs, thread.type_of_result(node), len(keys.shape)
    strides = contiguous_strides(result.shape[rank:])

    def counter_at(index: Sequence[Index]) -> Scalar:
        terms = zip(thread.global_index(result, index)[rank:], strides, strict=True)
        return thread.scalar_of(Offset(0, tuple(terms)), POSITION)

    keys = thread.view(keys, [*range(rank), *[None] * len(strides)], shape)
    hashed = functools.partial(thread.apply, operation, dtype=dtype)
    return thread.elementwise(hashed, keys, thread.tabulate(shape, counter_at))


def _fold_in(thread: Thread, _: Node, keys: RowArray, numbers: RowArray) -> RowArray:
    return thread.elementwise(functools.partial(thread.apply, "threefry", dtype=KEY), keys, numbers)


def _seed(thread: Thread, _: Node, seeds: RowArray) -> RowArray:
    def key_of(seed: Scalar) -> Scalar:
        high = thread.literal(0, _WORD)
        if seed.dtype.itemsize == 8:
            high = thread.apply("key_word", thread.convert(seed, KEY), dtype=_WORD, number=1)
        return thread.apply("make_key", high, thread.convert(seed, _WORD), dtype=KEY)

    return thread.elementwise(key_of, seeds)


def _wrap(thread: Thread, _: Node, words: RowArray) -> RowArray:
    words = thread.in_registers(words)
    make_key = functools.partial(thread.apply, "make_key", dtype=KEY)
    return thread.elementwise(make_key, words[..., 0], words[..., 1])


def _unwrap(thread: Thread, _: Node, keys: RowArray) -> RowArray:
    scalars = thread.in_registers(keys)
    return arrays.tabulate(
        (*scalars.shape, 2),
        lambda i: thread.apply("key_word", scalars[i[:-1]], dtype=_WORD, number=i[-1]),
    )


RULES: dict[str, Callable[..., Any]] = {
    "random_bits": functools.partial(_draw, "random_bits"),
    "random_split": functools.partial(_draw, "threefry"),
    "random_fold_in": _fold_in,
    "random_seed": _seed,
    "random_wrap": _wrap,
    "random_unwrap": _unwrap,
}
