"""Leaf kernels draw XLA's very bits."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_bits, assert_trees_close, planned_kernels
from jax import random

import jax_cwise as cwise

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("standard_promotion")]
SHAPES = [(1,), (5,), (3, 7), (8, 4), (9000,)]
KEYS = {
    "unstacked": lambda key: list(random.split(key, len(SHAPES))),
    "indexed": lambda key: [random.split(key, 9)[8 - i] for i in range(len(SHAPES))],
    "folded": lambda key: [random.fold_in(key, 2**31 + i) for i in range(len(SHAPES))],
}


def check(f, *args, drawn):
    fused = cwise.fuse(f, implementation="cuda")
    kernels = [line for line in fused.explain(*args).splitlines() if line.startswith("kernel")]
    assert any("cwise_draw" in line for line in kernels) == drawn
    jax.tree.map(assert_bits, fused(*args), jax.jit(f)(*args))


@pytest.mark.parametrize("make_key", [random.key, random.PRNGKey])
@pytest.mark.parametrize("kind", KEYS)
def test_keys_from_one_parent(kind, make_key):
    def f(key):
        key = random.wrap_key_data(key) if kind != "unstacked" and key.ndim else key
        return list(map(random.bits, KEYS[kind](key), SHAPES))

    check(f, make_key(3), drawn=True)


@pytest.mark.x64
@pytest.mark.parametrize("dtype", ["u1", "u2", "u8"])
def test_widths_and_every_traversal(dtype):
    def f(key):
        bits = [random.bits(own, (40, 24), dtype) for own in random.split(key, 6)]
        return bits[:2], [x.max(0) for x in bits[2:4]], [x.max(1) for x in bits[4:]]

    check(f, random.key(1), drawn=True)


def test_neighbours_in_a_pack_each_count_from_zero():
    def f(key, packed):
        own = random.fold_in(key, 1)
        return cwise.pack([x ^ random.bits(own, x.shape) for x in packed.unpack()])

    args = random.key(1), cwise.pack([np.arange(size, dtype="u4") for size in range(8, 32, 4)])
    expected = jax.jit(f)(*args).unpack()
    actual = cwise.jit(f, donate_argnums=1, implementation="cuda")(*args).unpack()
    jax.tree.map(assert_bits, actual, expected)


def test_keys_that_only_look_like_children_are_xlas():
    def f(key):
        words = random.key_data(random.split(key, 4))
        odd = [words[:2, 0], words[:2, 1], words[1, ::-1], words.T[0, 2:]]
        keys = [*map(random.wrap_key_data, odd), *random.split(key, (2, 2))[1]]
        return [random.bits(own, (5,)) + 1 for own in keys]

    check(f, random.key(1), drawn=False)


def test_a_draw_that_no_kernel_takes_is_xlas_own():
    def f(key, tree):
        first, second = random.split(key)
        return random.bits(first, (3,)), random.bits(second, (2, 2), "u1"), [2 * x for x in tree]

    args = random.key(1), [jnp.ones(3 + i) for i in range(14)]
    assert planned_kernels(cwise.jit(f).explain(*args)) == [(14, 1, 1)]
    jax.tree.map(assert_bits, cwise.jit(f)(*args), jax.jit(f)(*args))


def test_noisy_sgd():
    optimizer, tree = optax.noisy_sgd(0.1, key=0), [jnp.ones((2, 3 + i)) for i in range(14)]
    args = tree, optimizer.init(tree)
    assert re.search("14 leaves; .*cwise_draw", cwise.jit(optimizer.update).explain(*args))
    assert_trees_close(cwise.jit(optimizer.update)(*args)[0], optimizer.update(*args)[0])
