import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
import trees
from helpers import Bound, assert_bits, assert_close, assert_trees_close, exact, random
from jax.test_util import check_grads

inf, nan = np.inf, np.nan


@pytest.mark.parametrize("count", [0, 1, 25])
def test_clip(ops, rng, count):
    def check(actual, x):
        low = 0 if x.dtype == "u1" else -1
        assert_bits(actual, reference.clip(x, x.dtype.type(low), x.dtype.type(2)))

    tree = trees.generated(rng, count, ("float32", "bfloat16", "uint8", "int32"))
    jax.tree.map(check, ops.tree.clip(tree, -1, 2), tree)
    jax.tree.map(
        check, jax.jit(lambda *args: ops.tree.clip(*args, reuse="tree"))(tree, -1, 2), tree
    )


@pytest.mark.x64
def test_clip_derivatives(ops, rng):
    def f(tree, low, high):
        return [x**2 for x in ops.tree.clip(tree, low, high)]

    tree = [random(rng, (3, 4), "f8"), random(rng, (5, 4), "f8")]
    options = dict(order=2, eps=1e-6, rtol=1e-4, atol=1e-4)
    check_grads(jax.jit(f), (tree, -0.9, 1.1), **options)
    check_grads(jax.jit(jax.vmap(f, (1, 0, None))), (tree, -np.arange(1, 5) / 3, 1.1), **options)


@pytest.mark.parametrize("reuse", [None, "tree"])
@pytest.mark.parametrize("count", [0, 1, 25])
def test_clip_by_global_norm(ops, rng, count, reuse):
    tree = trees.generated(rng, count)
    expected = float(trees.squared_norm(tree) ** 0.5)
    same, norm = ops.tree.clip_by_global_norm(tree, 2 * expected + 1, reuse=reuse)
    jax.tree.map(assert_bits, same, tree)
    assert_close(norm, expected)

    clipped, norm = ops.tree.clip_by_global_norm(tree, expected / 3, reuse=reuse)
    assert_close(norm, expected)
    for actual, x in zip(*map(jax.tree.leaves, (clipped, tree)), strict=True):
        assert actual.dtype == x.dtype
        assert_close(actual, exact(x) / 3, eps=0.51 if x.itemsize == 2 else 4)


@pytest.mark.cuda
def test_more_leaves_than_a_table_holds(rng):
    ops, tree = Bound("cuda"), [random(rng, 1 + i % 9 * 3001, "f4") for i in range(1000)]
    norm = float(trees.squared_norm(tree) ** 0.5)
    for limit, factor in (norm / 2, 0.5), (norm * 2, 1):
        clipped, _ = ops.tree.clip_by_global_norm(tree, limit, reuse="tree")
        assert_close(np.concatenate(clipped), np.concatenate(tree) * factor)
    assert_bits(np.concatenate(ops.tree.clip(tree, -1, 1)), np.concatenate(tree).clip(-1, 1))


def test_below_the_limit_subnormals_survive(ops):
    tree = [np.array([1e-42, -0.0, 1], "f4"), np.array([1e-7, -0.0], "f2")]
    jax.tree.map(assert_bits, ops.tree.clip_by_global_norm(tree, 5)[0], tree)


@pytest.mark.parametrize(
    "values, limit", [([1, nan], 1), ([1, 2], nan), ([1, inf], 1), ([1, 2], inf), ([1, 2], 0)]
)
def test_non_finite_values_as_in_optax(ops, values, limit):
    tree = [jnp.float32(value) for value in values]
    expected, _ = optax.clip_by_global_norm(limit).update(tree, None)
    np.testing.assert_array_equal(ops.tree.clip_by_global_norm(tree, limit)[0], expected)


@pytest.mark.parametrize("value", [0.0, 1e-30])
def test_a_limit_of_zero_gives_zeros(ops, value):
    def clip(x):
        return ops.tree.clip_by_global_norm([x], 0.0)[0][0]

    x = jnp.full(3, value)
    assert_bits(clip(x), np.zeros(3, "f4"))
    assert_bits(ops.optax.clip_by_global_norm(0.0).update(x, None)[0], np.zeros(3, "f4"))
    assert not jax.jacrev(clip)(x).any()


def test_an_infinite_limit_never_clips(ops):
    tree = [np.float32([3e30, 1])]  # Its squares overflow.
    jax.tree.map(assert_bits, ops.tree.clip_by_global_norm(tree, inf)[0], tree)


@pytest.mark.x64
@pytest.mark.parametrize("limit", [1.5, 100.0])
def test_clip_by_global_norm_derivatives(ops, rng, limit):
    tree = [random(rng, (2, 3), "f8"), random(rng, (4, 3), "c16")]
    options = dict(order=2, eps=1e-6, rtol=1e-4, atol=1e-4)
    check_grads(jax.jit(ops.tree.clip_by_global_norm), (tree, limit), **options)
    per_example = jax.vmap(ops.tree.clip_by_global_norm, (1, None))
    check_grads(jax.jit(per_example), (tree, limit), **{**options, "order": 1})


@pytest.mark.parametrize("value, limit", [(0.0, 1.0), (1.0, inf)])
def test_derivative_below_the_limit_is_the_identity(ops, value, limit):
    for jacobian in jax.jacfwd, jax.jacrev:
        f = jacobian(lambda x: ops.tree.clip_by_global_norm([x], limit)[0][0])
        np.testing.assert_array_equal(f(jnp.full(3, value)), np.eye(3))


def test_float0_leaves_stay(ops):
    grads = jax.grad(lambda t: 4 * t["w"], allow_int=True)({"n": jnp.arange(2), "w": 1.0})
    for clipped in ops.tree.clip(grads, -2, 2), ops.tree.clip_by_global_norm(grads, 2)[0]:
        assert clipped["w"] == 2 and clipped["n"].dtype == jax.dtypes.float0


@pytest.mark.parametrize("parameters", [trees.flax_parameters, trees.equinox_parameters])
def test_optax_drop_in(ops, parameters):
    def train(clip, params):
        optimizer = optax.chain(optax.inject_hyperparams(clip)(3.0), optax.sgd(0.3, momentum=0.5))

        @jax.jit
        def step(params, state):
            updates, state = optimizer.update(params, state)
            return optax.apply_updates(params, updates), state

        carry = params, optimizer.init(params)
        for _ in range(5):
            carry = step(*carry)
        return carry

    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        ours = train(lambda max_norm: ops.optax.clip_by_global_norm(max_norm), parameters())
        assert_trees_close(ours, train(optax.clip_by_global_norm, parameters()))


def test_optax_drop_in_survives_float16(ops):
    clipped, _ = ops.optax.clip_by_global_norm(1.0).update(np.array([256, 1], "f2"), None)
    assert_close(clipped, np.array([256, 1]) / np.hypot(256, 1), eps=1)


def test_optax_is_not_imported():
    code = "import sys, jax_cwise; jax_cwise.optax; assert 'optax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
