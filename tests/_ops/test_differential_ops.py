"""Kernels against the jnp lowering, under random stacks of transformations.

`--differential` runs more of them. Every function here maps two arrays to one of their shape.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from half_integers import assert_same, choose, draw, wrap
from helpers import Bound
from jax import lax

pytestmark = [pytest.mark.cuda, pytest.mark.x64, pytest.mark.usefixtures("standard_promotion")]


def power_of_two(x):
    return x - lax.stop_gradient(x) + jnp.where(x > 0, 2, -0.5).astype(x.dtype)


def on_trees(op):
    """An op on two lists of rows, one of which stands twice."""

    def f(ops, reuse, x, y):
        first, second, *_ = op(
            ops, reuse, [x[:, :1], x[:, 1:], x[:, 1:]], [y[:, :1], y[:, 1:], y[:, 1:]]
        )
        return jnp.concatenate([first, second], 1)

    return f


def add_sums(ops, _, a, b):
    own = ops.tree.l2_loss(b, per_leaf=True)
    return [
        x + (loss - ops.tree.l2_loss(a)).astype(x.dtype) for x, loss in zip(a, own, strict=True)
    ]


OPS = {
    "reciprocal": lambda ops, r, x, y: y * ops.reciprocal(power_of_two(x), reuse=r("x")),
    "reciprocal_grad": lambda ops, r, x, y: ops.reciprocal_grad(x, y, reuse=r("dy")),
    "sqrt_grad": lambda ops, r, x, y: ops.sqrt_grad(power_of_two(x), y, reuse=r("dy")),
    "rsqrt_grad": lambda ops, r, x, y: ops.rsqrt_grad(x, y, reuse=r("y")),
    "tanh_grad": lambda ops, r, x, y: ops.tanh_grad(x, y, reuse=r("y")),
    "sigmoid_grad": lambda ops, r, x, y: ops.sigmoid_grad(x, y, reuse=r("dy")),
    "l2_loss": lambda ops, _, x, y: y + ops.l2_loss(x),
    "clip": lambda ops, r, x, y: ops.clip(x, y, 1.5, reuse=r("x")),
    "clip by rows and columns": lambda ops, r, x, y: ops.clip(x, y[:, :1], y[-1], reuse=r("x")),
    "select": lambda ops, r, x, y: ops.select(x > y, x, y, reuse=r("x")),
    "select rows": lambda ops, r, x, y: ops.select(y[:, 0] > 0, x[0], y, reuse=r("y")),
    "select a scalar": lambda ops, r, x, y: ops.select(y[0, 0] > 0, x, y[0, 1], reuse=r("x")),
    "tree.select": on_trees(
        lambda ops, r, a, b: ops.tree.select(a[0][:, 0] > 0, a, b, reuse=r("y"))
    ),
    "tree.clip": on_trees(lambda ops, r, a, b: ops.tree.clip(a, b[0][0, 0], 1, reuse=r("tree"))),
    "tree.l2_loss": on_trees(add_sums),
    "tree.clip_by_global_norm": on_trees(
        lambda ops, r, a, _: ops.tree.clip_by_global_norm(a, 1e6, reuse=r("tree"))[0]
    ),
}


def batched(f, x_axis, y_axis):
    def g(x, y):
        x = x if x_axis is None else jnp.stack([x, y, -x], x_axis)
        y = y if y_axis is None else jnp.stack([y, -y, y], y_axis)
        return jax.vmap(f, (x_axis, y_axis))(x, y).sum(0)

    return g


def looped(f):
    return lambda x, y: lax.scan(lambda c, _: ((wrap(f(*c)), c[0]), None), (x, y), length=2)[0][0]


def on_shifted_rows(f):
    def g(x, y):
        buffer = lax.optimization_barrier(jnp.concatenate([y[:1], x]))
        return buffer.at[:-1].set(f(buffer[1:], y))[1:]

    return g


def on_a_misaligned_slice(f):
    def g(x, y):
        flat = lax.optimization_barrier(jnp.concatenate([y[0, :1], x.ravel()]))
        start = (y[0, 0] > 0).astype("i4")
        result = f(lax.dynamic_slice_in_dim(flat, start, x.size).reshape(x.shape), y)
        return flat.at[1:].set(result.ravel())[:-1].reshape(x.shape)

    return g


DERIVATIVES = {
    "jvp": lambda f: lambda x, y: sum(jax.jvp(f, (x, y), (y, x))),
    "jvp of one": lambda f: lambda x, y: jax.jvp(lambda y: f(x, y), (y,), (x,))[1],
    "vjp": lambda f: lambda x, y: sum(jax.vjp(f, x, y)[1](y)),
    "linearize": lambda f: lambda x, y: jax.linearize(lambda x: f(x, y), x)[1](y),
}
TRANSFORMATIONS = {
    **DERIVATIVES,
    **{
        f"vmap {axes}": functools.partial(batched, x_axis=axes[0], y_axis=axes[1])
        for axes in [(0, 0), (1, None), (None, 0), (2, 1)]
    },
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": looped,
    "cond": lambda f: lambda x, y: lax.cond(x[0, 0] > y[0, 0], f, lambda x, y: f(y, x), x, y),
    "one argument twice": lambda f: lambda x, y: f(x, x) + y,
    "arguments that live on": lambda f: lambda x, y: f(x, y) - x * y,
    "shifted rows": on_shifted_rows,
    "a misaligned slice": on_a_misaligned_slice,
}
SHAPES = [(1, 2), (3, 5), (8, 8), (4, 64), (33, 17), (2, 1029), (16, 128)]


@pytest.mark.parametrize("number", range(5 * len(OPS)))
@pytest.mark.sweep(every=5)
def test_random_stack(seed, number):
    rng = np.random.default_rng([seed, number])
    name, shape, reuses = list(OPS)[number % len(OPS)], choose(rng, SHAPES), rng.random() < 0.6
    stack = [choose(rng, TRANSFORMATIONS) for _ in range(rng.integers(1, 4))]
    # Derivatives of sums outgrow float32's bits.
    dtype = "f8" if "l2_loss" in name and DERIVATIVES.keys() & stack else choose(rng, ["f4", "f8"])
    args, donated = draw(rng, (2, *shape), dtype), choose(rng, [(), (0,), (1,)])

    def run(implementation, **options):
        f = functools.partial(OPS[name], Bound(implementation), lambda r: r if reuses else None)
        for transformation in stack:
            f = TRANSFORMATIONS[transformation](lambda x, y, f=f: wrap(f(x, y)))
        return jax.jit(f, **options)(*map(jnp.array, args))

    description = f"{name} under {stack} on {dtype}{shape}, reuse {reuses}, donating {donated}"
    assert_same(run("cuda", donate_argnums=donated), run("xla"), description)
