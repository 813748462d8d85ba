import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import FLOATS, INTEGERS, assert_bits, exact, random

nan = np.nan
FORMS = list(itertools.product([(), (67,)], repeat=2))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_values(ops, rng, dtype):
    shape = (5, 7, 33)
    x = random(rng, shape, dtype)
    forms = [*itertools.product([(), shape], repeat=2), ((33,), (5, 1, 1)), ((7, 1), (5, 1, 33))]
    for form in forms:
        low, high = (random(rng, bound, dtype) for bound in form)
        assert_bits(ops.clip(x, low, high), reference.clip(x, low, high))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8"])
def test_bounds_that_are_broadcast_alike(ops, rng, dtype):
    x = random(rng, (3, 37, 48), dtype)
    for shape in (48,), (37, 1), (3, 37, 1), (3, 1, 1), (37, 48):
        low, high = random(rng, shape, dtype), random(rng, shape, dtype)
        assert_bits(ops.clip(x, low, high), np.maximum(np.minimum(x, high), low))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_every_byte_against_every_bound(ops, dtype):
    values = np.arange(256).astype(dtype)
    x = np.broadcast_to(values, (256, 256, 256))
    low, high = values[:, None], values[:, None, None]
    assert_bits(ops.clip(x, low, high), reference.clip(x, low, high))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_nan_and_negative_zero(ops, dtype, form):
    def clip(x, low, high):
        operands = zip(((67,), *form), (x, low, high), strict=True)
        return exact(ops.clip(*(np.full(s, v, jnp.dtype(dtype)) for s, v in operands)))

    for case in (nan, -1, 1), (0, nan, 1), (0, -1, nan), (5, nan, 1), (-5, -1, nan), (nan, 2, 1):
        assert np.isnan(clip(*case)).all()
    for case in (-0.0, 0, 1), (-0.0, -1, 0), (-0.0, 0, 0), (-1, -0.0, 1):
        assert np.signbit(clip(*case)).all() and (clip(*case) == 0).all()
    assert not np.signbit(clip(0, -0.0, -0.0)).any()


def test_constant_bounds_keep_nan_and_negative_zero(ops):
    x = np.tile(np.array([nan, -0.0], "f4"), 40)
    result = np.asarray(jax.jit(lambda x: ops.clip(x, 0, 1))(x))
    assert np.isnan(result[::2]).all() and np.signbit(result[1::2]).all()
    assert np.isnan(ops.clip(nan, -1, 1)) and np.isnan(ops.clip(0.0, nan, 1))
    assert np.signbit(ops.clip(-0.0, 0, 1))


def test_min_wins_when_bounds_cross(ops):
    np.testing.assert_array_equal(ops.clip(jnp.array([0.0, 1.5, 3.0]), 2.0, 1.0), 2)
    np.testing.assert_array_equal(ops.clip(jnp.array([0, 3]), 2, 1), 2)


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint64"])
def test_missing_bounds(ops, dtype):
    ends = (-np.inf, np.inf) if dtype == "float32" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    x = np.array([ends[0], 5, ends[1]], dtype)
    assert_bits(ops.clip(x), x)
    assert_bits(ops.clip(x, min=7), np.array([7, 7, ends[1]], dtype))
    assert_bits(ops.clip(x, max=3), np.array([ends[0], 3, 3], dtype))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_python_and_numpy_bounds_saturate(ops, dtype):
    limits = np.iinfo(dtype)
    x = np.array([limits.min, 100, limits.max], dtype)
    assert_bits(ops.clip(x, limits.min - 1, limits.max + 45), x)
    assert_bits(ops.clip(x, -(2**70), 2**70), x)
    assert_bits(ops.clip(x, np.int64(-(2**63)), np.full(3, 2**64 - 1, "u8")), x)
    assert_bits(ops.clip(x, limits.max - 1), np.array([-1, -1, 0]).astype(dtype) + x[2])


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.x64
def test_traced_bounds_saturate(ops, dtype):
    own = np.iinfo(dtype)
    x = np.array([own.min, 100, own.max], dtype)
    for other in map(np.iinfo, INTEGERS):
        result = jax.jit(ops.clip)(x, *np.array([other.min, other.max], other.dtype))
        assert result.tolist() == [max(own.min, other.min), 100, min(own.max, other.max)]


def test_wide_bounds_on_bytes(ops):
    x = np.array([0, 255], "u1")
    for clip in ops.clip, jax.jit(ops.clip):
        assert_bits(clip(x, 0, 4550), x)
        assert_bits(clip(x, -1, 300), x)


def test_bounds_take_the_dtype_of_x(ops):
    x = np.array([-3, 0.25, 3], "f2")
    assert_bits(ops.clip(x, np.int32(-1), np.float32(1)), np.array([-1, 0.25, 1], "f2"))
    assert_bits(ops.clip(x, -(2**40), 1e30), x)
    assert_bits(ops.clip(x, False, True), np.array([0, 0.25, 1], "f2"))
    assert ops.clip(np.float32(1e13), 0, np.int64(2**40)) == 2.0**40


def test_python_scalar_is_promoted_with_the_bounds(ops):
    for clip in ops.clip, jax.jit(ops.clip):
        assert clip(3, 0.5, 1.5) == 1.5
        assert_bits(clip(200, np.uint8(0), np.uint8(10)), np.uint8(10))
    assert ops.clip(1.5, 0, 2**40) == 1.5
    assert jax.jit(ops.clip)(300, np.uint8(0), np.uint8(100)) == 100


@pytest.mark.parametrize(
    "point, gradients",
    [
        ((0.0, 0.0, 1.0), (1, 0, 0)),
        ((1.0, 0.0, 1.0), (1, 0, 0)),
        ((1.0, 1.0, 1.0), (1, 0, 0)),
        ((-1.0, 0.0, 1.0), (0, 1, 0)),
        ((2.0, 0.0, 1.0), (0, 0, 1)),
        ((2.0, 1.0, 1.0), (0, 0, 1)),
        ((1.5, 2.0, 1.0), (0, 1, 0)),
        ((nan, 0.0, 1.0), (1, 0, 0)),
        ((0.5, nan, 1.0), (0, 1, 0)),
        ((0.5, 0.0, nan), (0, 0, 1)),
    ],
)
def test_gradient_follows_the_value(ops, point, gradients):
    assert jax.grad(ops.clip, (0, 1, 2))(*point) == gradients
    assert jax.jacfwd(ops.clip, (0, 1, 2))(*point) == gradients


def test_gradient_is_routed_by_selection(ops):
    _, pullback = jax.vjp(ops.clip, jnp.array([-2.0, 0.0, 2.0]), -1.0, 1.0)
    dx, dlow, dhigh = pullback(jnp.array([np.inf, 3.0, nan]))
    assert dx.tolist() == [0, 3, 0] and dlow == np.inf and np.isnan(dhigh)
