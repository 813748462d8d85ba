"""Sizes at which the loops change what they do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import GRAD_OPS, assert_bits, assert_close, random, random_bits


def around(dtype, *boundaries):
    """The numbers of elements just under, at and just over each number of bytes."""
    itemsize = jnp.dtype(dtype).itemsize
    return sorted({max(b // itemsize + d, 1) for b in boundaries for d in (-1, 0, 1)})


# A vector, a warp, a block and a chunk of the map loop.
MAP_BYTES = (1, 16, 512, 4096, 8192, 16384)
# A vector, the sizes of teams, a part, and the longest row that one block sums.
REDUCE_BYTES = (1, 16, 64, 128, 2048, 4096, 8192, 16384, 32768, 131072, 163840)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "float64", "complex128"])
def test_map_boundaries(ops, rng, dtype):
    for size in around(dtype, *MAP_BYTES):
        x, y, z = random(rng, (3, size), dtype)
        cond = random(rng, size, bool)
        assert_bits(ops.select(cond, x, y), reference.select(cond, x, y))
        if dtype == "complex128":
            assert_close(ops.reciprocal(x), reference.reciprocal(x))
        else:
            assert_bits(ops.clip(x, y[0], z), reference.clip(x, y[0], z))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("rows", [1, 5])
def test_reduce_boundaries(ops, rng, dtype, rows):
    # Sums of small integers are exact, so one element lost or counted twice shows.
    loss = jax.vmap(lambda x: ops.l2_loss(x, dtype="f8" if dtype == "float64" else "f4"))
    for cols in around(dtype, *REDUCE_BYTES):
        x = rng.integers(1, 6, (rows, cols)).astype(dtype)
        np.testing.assert_array_equal(loss(x), reference.l2_loss(x, axis=1))


@pytest.mark.parametrize(
    "shape", [(200_003, 1), (100_003, 3), (20_011, 17), (1031, 1024), (3, 300_007)], ids=str
)
def test_rows(ops, rng, shape):
    x, y = random(rng, (2, *shape), "uint8")
    cond = random(rng, shape[0], bool)
    per_row, one_row = random(rng, (shape[0], 1), "uint8"), random(rng, shape[1], "uint8")
    assert_bits(ops.select(cond, x, y), reference.select(cond, x, y))
    assert_bits(ops.select(cond, one_row, y), reference.select(cond, one_row, y))
    assert_bits(ops.clip(x, per_row, one_row), reference.clip(x, per_row, one_row))
    small = (x % 5).astype("f4")
    np.testing.assert_array_equal(jax.vmap(ops.l2_loss)(small), reference.l2_loss(small, axis=1))


@pytest.mark.parametrize("reuse", ["x", "y"])
@pytest.mark.parametrize("shape", [(7_000_003, 3), (150_001, 131), (2500, 8200), (3, 7_000_001)])
def test_select_in_place(ops, rng, shape, reuse):
    """Large enough that a block looks at several chunks for ones to skip."""
    x, y = random_bits(rng, (2, *shape), "uint8")
    select = jax.jit(lambda cond, x, y: ops.select(cond, x, y, reuse=reuse), donate_argnames=reuse)
    for share in 0, 0.002, 0.5, 0.998, 1:
        cond = rng.random(shape[0]) < share
        result = select(cond, jnp.array(x), jnp.array(y))
        assert np.array_equal(result, reference.select(cond, x, y))


@pytest.mark.parametrize("shape", [(0,), (2, 0), (0, 3)], ids=str)
def test_empty_arrays(ops, shape):
    x = np.ones(shape, "f4")
    assert_bits(ops.reciprocal(x), x)
    for name in GRAD_OPS:
        assert_bits(getattr(ops, name)(x, x), x)
    assert_bits(ops.clip(x, 0, x), x)
    assert_bits(ops.select(np.ones(shape[0], bool), x, 0), x)
    assert_bits(ops.l2_loss(x), np.float32(0))
    assert_bits(jax.vmap(ops.l2_loss)(x), np.zeros(shape[0], "f4"))
    assert_bits(jax.grad(ops.l2_loss)(x), x)


def test_high_rank(ops, rng):
    x = random(rng, (2, 1, 3, 1, 2, 2, 1, 3, 2), "f4")
    low = random(rng, (3, 1, 1, 2, 1, 1, 2), "f4")
    assert_bits(ops.clip(x, low, 1), reference.clip(x, low, np.float32(1)))
    assert_close(ops.l2_loss(x), reference.l2_loss(x))
