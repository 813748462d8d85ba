"""64-bit work inside `enable_x64`, in a program that is lowered and transformed outside it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import GRAD_OPS, assert_bits, assert_trees_close

pytestmark = pytest.mark.usefixtures("standard_promotion")

# Each would overflow, or lose its result, in float32.
OPS = {
    "tree.norm": lambda ops, x: ops.tree.norm(list(x * 1e20)),
    "norms": lambda ops, x: sum(ops.tree.norm(list(x * 1e20), per_leaf=True)),
    "tree.l2_loss": lambda ops, x: ops.tree.l2_loss([x * 1e20]) / 1e40,
    "l2_loss": lambda ops, x: ops.l2_loss(x * 1e20) / 1e40,
    "l2_loss of float32": lambda ops, x: ops.l2_loss((x * 1e20).astype("f4"), dtype="f8") / 1e40,
    "tree.all_finite": lambda ops, x: x * ops.tree.all_finite([x * 1e60]),
    "tree.clip_by_global_norm": lambda ops, x: ops.tree.clip_by_global_norm(x * 1e60, 1.0)[0],
    "tree.clip": lambda ops, x: ops.tree.clip([x * 1e60], 0, 3.5e60)[0] / 1e60,
    "reciprocal": lambda ops, x: ops.reciprocal(x * 1e60) * 1e60,
    "complex": lambda ops, x: ops.reciprocal(x * 1e60j).imag * 1e60,
    "clip": lambda ops, x: ops.clip(x * 1e60, 0, 3.5e60) / 1e60,
    "integers": lambda ops, x: x * (ops.clip(x.astype("i8") << 40, 0, 7 << 39) >> 39),
    "select": lambda ops, x: ops.select(x > 3, x * 1e60, 2e60) / 1e60,
    **{name: lambda ops, x, n=name: getattr(ops, n)(x, x * 1e60) / 1e60 for name in GRAD_OPS},
    "fuse": lambda ops, x: sum(
        ops.fuse(lambda t: [y * 1e60 / (y * y * 1e60).sum() for y in t])([x, 2 * x])
    ),
}


def batched_tangent(f):
    return lambda x: jax.vmap(lambda x: jax.jvp(f, (x,), (x,)))(jnp.stack([x, x + 1]))


@pytest.mark.parametrize("name", OPS)
@pytest.mark.sweep(every=3)
def test_as_with_x64_throughout(ops, name):
    def results(x):
        @jax.jit
        def f(x):
            with jax.enable_x64(True):
                return OPS[name](ops, x.astype("f8")).astype("f4")

        return f(x), batched_tangent(f)(x)

    x = np.float32([3, 4])
    actual = results(x)
    with jax.enable_x64(True):
        expected = results(x)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected))
    assert_trees_close(actual, expected)


def test_a_norm_beyond_the_range_of_float32_squares(ops):
    @jax.jit
    def f(x):
        with jax.enable_x64(True):
            return ops.tree.norm(x.astype("f8")).astype("f4")

    assert f(np.float32([3e20, 4e20])) == pytest.approx(5e20)


def test_a_fused_function_that_enables_it(ops):
    def f(tree):
        with jax.enable_x64(True):
            return [(x.astype("f8") * (i + 2.0)).astype("f4") for i, x in enumerate(tree)]

    ones = np.ones(5, "f4")
    jax.tree.map(assert_bits, ops.fuse(f)([ones, ones]), [2 * ones, 3 * ones])
    tangents = jax.jvp(ops.fuse(f), ([ones, ones],), ([ones, ones],))[1]
    jax.tree.map(assert_bits, tangents, [2 * ones, 3 * ones])
