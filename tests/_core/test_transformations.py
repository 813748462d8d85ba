"""vmap, control flow, rematerialisation and reuse."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import GRAD_OPS, assert_bits, assert_close, assert_trees_close, random
from hypothesis import strategies as st
from jax import lax

shapes = st.lists(st.sampled_from([1, 2, 3, 5, 16]), max_size=3).map(tuple)


@st.composite
def broadcasting_to(draw, shape, *, leading):
    rank = draw(st.integers(0, len(shape)))
    sizes = shape[:rank] if leading else shape[len(shape) - rank :]
    return tuple(draw(st.sampled_from([size, size, 1])) for size in sizes)


def check_vmapped(data, op, expected, operands, compare):
    """Adds up to two batch axes, anywhere or nowhere in each `(shape, dtype)` operand."""
    shapes = [list(shape) for shape, _ in operands]

    def loop(f, axes, size):
        def sliced(args, i):
            return (x if a is None else np.take(x, i, a) for x, a in zip(args, axes, strict=True))

        return lambda *args: np.stack([f(*sliced(args, i)) for i in range(size)])

    for size in data.draw(st.lists(st.sampled_from([1, 3, 4]), max_size=2), label="batches"):
        anywhere = st.tuples(*(st.none() | st.integers(0, len(shape)) for shape in shapes))
        axes = data.draw(anywhere.filter(lambda axes: set(axes) != {None}), label="axes")
        for shape, axis in zip(shapes, axes, strict=True):
            if axis is not None:
                shape.insert(axis, size)
        op, expected = jax.vmap(op, axes), loop(expected, axes, size)

    rng = np.random.default_rng(0)
    args = [random(rng, shape, dtype) for shape, (_, dtype) in zip(shapes, operands, strict=True)]
    compare(jax.jit(op)(*args), expected(*args))


@pytest.mark.x64
@hypothesis.given(st.data(), shapes, st.sampled_from(["bool", "u1", "bfloat16", "f4", "c16"]))
def test_select(ops, data, shape, dtype):
    cond = data.draw(broadcasting_to(shape, leading=True))
    branches = data.draw(st.permutations([shape, data.draw(broadcasting_to(shape, leading=False))]))
    operands = [(cond, bool), *((branch, dtype) for branch in branches)]
    check_vmapped(data, ops.select, reference.select, operands, assert_bits)


@pytest.mark.x64
@hypothesis.given(st.data(), shapes, st.sampled_from(["i1", "u2", "f2", "f4", "i8"]))
def test_clip(ops, data, shape, dtype):
    bounds = [data.draw(broadcasting_to(shape, leading=False)) for _ in range(2)]
    check_vmapped(
        data, ops.clip, reference.clip, [(s, dtype) for s in (shape, *bounds)], assert_bits
    )


@hypothesis.given(
    st.data(),
    shapes,
    st.sampled_from(["bfloat16", "f4"]),
    st.sampled_from(["reciprocal", "l2_loss", *GRAD_OPS]),
)
def test_arithmetic(ops, data, shape, dtype, name):
    def compare(actual, expected):
        assert_close(actual, expected, eps=8, atol=1e-6)

    operands = [(shape, dtype)] * (2 if name in GRAD_OPS else 1)
    check_vmapped(data, getattr(ops, name), getattr(reference, name), operands, compare)


def test_unbatched_result_stays_unbatched(ops):
    def f(x, y):
        return x, ops.l2_loss(ops.reciprocal(y))

    assert jax.vmap(f, (0, None), (0, None))(jnp.ones(3), jnp.ones(4))[1] == 2


def model(ops):
    def step(x, w):
        x = ops.select(w > 0, ops.clip(x * w[:, None], -1, 1), ops.reciprocal(2 + x * x))
        return ops.tanh_grad(x, x + 1), ops.l2_loss(x)

    return step


def plain_step(x, w):
    x = jnp.where(w[:, None] > 0, jnp.clip(x * w[:, None], -1, 1), 1 / (2 + x * x))
    return (x + 1) * (1 - x * x), jnp.sum(x * x) / 2


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_gradient_through_scan(ops, rng, wrap):
    def gradient(step):
        return jax.jit(jax.value_and_grad(lambda x, w: lax.scan(step, x, w)[1].sum(), (0, 1)))

    args = random(rng, (4, 3), "f4") / 4, random(rng, (3, 4), "f4")
    assert_trees_close(gradient(wrap(model(ops)))(*args), gradient(plain_step)(*args), 1e-4, 1e-5)


def test_hessian_and_per_example_gradients(ops, rng):
    def derivatives(step):
        def loss(x, w):
            return step(x, w)[0].sum() * step(x, w)[1]

        return jax.jit(jax.vmap(jax.hessian(loss, (0, 1)), (0, None)))

    args = random(rng, (2, 4, 3), "f4") / 4, random(rng, 4, "f4")
    assert_trees_close(derivatives(model(ops))(*args), derivatives(plain_step)(*args), 1e-4, 1e-4)


def test_without_jit(ops, rng):
    args = random(rng, (4, 3), "f4"), random(rng, 4, "f4")
    with jax.disable_jit():
        assert_trees_close(model(ops)(*map(jnp.asarray, args)), plain_step(*args))


REUSES = [
    ("reciprocal", "x", lambda x, y: (x,)),
    ("sqrt_grad", "y", lambda x, y: (x, y)),
    ("sqrt_grad", "dy", lambda x, y: (y, x)),
    ("tanh_grad", "y", lambda x, y: (x, x)),
    ("clip", "x", lambda x, y: (x, -1, y)),
    ("select", "x", lambda x, y: (y[:, 0] > 0, x, y)),
    ("select", "y", lambda x, y: (y > 0, y, x)),
    ("select", "x", lambda x, y: (y > 0, x[0], y)),
]


@pytest.mark.parametrize("name, reuse, arrange", REUSES)
def test_reuse_is_only_a_hint(ops, rng, name, reuse, arrange):
    def step(x, y, reuse):
        return getattr(ops, name)(*arrange(x, y), reuse=reuse)

    original, y = random(rng, (2, 33, 257), "f4")
    x = jnp.array(original)
    assert_bits(step(x, y, reuse), step(x, y, None))
    assert_bits(x, original)

    def loop(x, y, reuse):
        return lax.fori_loop(0, 3, lambda _, x: step(x, y, reuse), x)

    loop = jax.jit(loop, static_argnums=2, donate_argnums=0)
    assert_bits(loop(jnp.array(original), y, reuse), loop(jnp.array(original), y, None))
    gradient = jax.grad(lambda x, reuse: step(x, y, reuse).sum())
    assert_bits(gradient(x, reuse), gradient(x, None))
