"""More elements than 32 bits can count."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Bound
from jax import lax

pytestmark = [pytest.mark.gpu, pytest.mark.x64, pytest.mark.xdist_group("huge")]
ops = Bound("cuda")

SHAPES = [(2**11 + 1, 2**20 + 3), (2**12 + 1, 2**20 + 3), ((2**32) // 17 + 9, 17)]


def pattern(shape, dtype, period=251):
    """Values that an index cut to 31 or 32 bits would not find."""
    index = lax.broadcasted_iota("i8", shape, 0) * shape[1] + lax.broadcasted_iota("i8", shape, 1)
    return (index % period).astype(dtype)


def test_clip_of_the_most_that_int32_counts():
    result = ops.clip(jnp.ones(2**31 - 1, "f4"), 0, 0.5, reuse="x")
    assert jax.jit(lambda x: (x == 0.5).all())(result)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_map(shape):
    @jax.jit
    def check():
        x, low = pattern(shape, "u1"), pattern((shape[0], 1), "u1", 97)
        one_row = pattern((1, shape[1]), "u1", 113) + 100
        scalars = (ops.clip(x, 10, 200) == jnp.clip(x, 10, 200)).all()
        return scalars, (ops.clip(x, low, one_row) == jnp.clip(x, low, one_row)).all()

    assert all(check())


@pytest.mark.parametrize("reuse", [None, "y"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_select_rows(shape, reuse):
    @jax.jit
    def check():
        cond = pattern((shape[0], 1), "u1", 7) < 2
        result = ops.select(cond, 255, pattern(shape, "u1"), reuse=reuse)
        return (result == jnp.where(cond, 255, pattern(shape, "u1"))).all()

    assert check()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_reduce(shape):
    x = jax.jit(lambda: pattern(shape, "f2", 3))()
    size = shape[0] * shape[1]
    assert ops.l2_loss(x, dtype="f8") == (5 * (size // 3) + (size % 3 == 2)) / 2
    np.testing.assert_allclose(ops.l2_loss(x, dtype="f4"), 5 * size / 6, rtol=1e-6)
    rows = jax.vmap(lambda row: ops.l2_loss(row, dtype="f4"))(x)
    expected = jax.jit(lambda x: jnp.square(x.astype("f4")).sum(1) / 2)(x)
    assert jnp.array_equal(rows, expected)
