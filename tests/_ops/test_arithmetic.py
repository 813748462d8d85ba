"""Values of reciprocal, the activation gradients and l2_loss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import COMPLEX, FLOATS, GRAD_OPS, SIGNED, assert_bits, assert_close, exact, random

import jax_cwise as cwise

inf, nan = np.inf, np.nan


def test_aliases():
    assert cwise.inv is cwise.reciprocal
    assert cwise.inv_grad is cwise.reciprocal_grad


@pytest.mark.parametrize("dtype", FLOATS + COMPLEX)
def test_reciprocal(ops, rng, dtype):
    x = random(rng, (37, 131), dtype)
    result = ops.reciprocal(x)
    assert result.dtype == dtype
    assert_close(result, reference.reciprocal(x), eps=2)


@pytest.mark.parametrize("dtype", SIGNED)
def test_reciprocal_of_integers_truncates(ops, dtype):
    limits = np.iinfo(dtype)
    x = np.array([*range(-128, 128), limits.min, limits.max, limits.min + 1], dtype)
    assert_bits(ops.reciprocal(x), reference.reciprocal(x))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_reciprocal_of_every_half_is_correctly_rounded(ops, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
    with np.errstate(all="ignore"):
        expected = (1 / x.astype("f8")).astype(x.dtype).astype("f8")
        checked = np.full(x.shape, True)
        if ops.implementation == "xla":  # XLA may flush float32's subnormals.
            tiny = np.finfo("f4").tiny
            checked = ~((x != 0) & (abs(x.astype("f8")) < tiny)) & ~(abs(x.astype("f8")) > 1 / tiny)
    actual = np.asarray(ops.reciprocal(x)).astype("f8")
    np.testing.assert_array_equal(actual[checked], expected[checked])


@pytest.mark.parametrize("dtype", COMPLEX)
@pytest.mark.parametrize("size", [1, 7, 64, 1000])
def test_reciprocal_of_complex_infinities_is_zero(ops, dtype, size):
    parts = [(a, b) for a in (inf, -inf) for b in (inf, -inf, 0, -2, nan)]
    for a, b in [*parts, *[pair[::-1] for pair in parts]]:
        np.testing.assert_array_equal(ops.reciprocal(np.full(size, complex(a, b), dtype)), 0)


@pytest.mark.parametrize("dtype", COMPLEX)
def test_reciprocal_of_complex_zero_and_nan(ops, dtype):
    zero, *nans = np.asarray(ops.reciprocal(np.array([0, complex(nan, 0), complex(0, nan)], dtype)))
    assert zero.real == inf and np.isnan(zero.imag)
    assert np.isnan(np.real(nans)).all() and np.isnan(np.imag(nans)).all()


def test_complex_division_is_scaled(ops):
    z = np.array([1e30 + 1e30j, 1e-30 - 1e-30j, 1e30 + 1j, 1e-25j, -3e37 + 2e37j], "c8")
    assert_close(ops.reciprocal(z), reference.reciprocal(z))
    assert_close(ops.sqrt_grad(z, z), reference.sqrt_grad(z, z), eps=8)


@pytest.mark.parametrize("dtype", FLOATS + COMPLEX)
@pytest.mark.parametrize("name", GRAD_OPS)
def test_activation_grads(ops, rng, name, dtype):
    y, dy = random(rng, (2, 37, 131), dtype)
    result = getattr(ops, name)(y, dy)
    assert result.dtype == dtype
    is_half = result.dtype.itemsize == 2
    # 1 - y * y cancels, which leaves an absolute error.
    atol = 8 * np.finfo("f4" if is_half else dtype).eps * (name == "tanh_grad")
    atol += 2.0**-25 * (dtype == "float16")  # Half the spacing of its subnormals.
    assert_close(result, getattr(reference, name)(y, dy), eps=0.501 if is_half else 6, atol=atol)


@pytest.mark.parametrize("dtype", FLOATS + COMPLEX)
@pytest.mark.parametrize("name", GRAD_OPS[:3])
def test_zero_dy_masks_any_y(ops, name, dtype):
    y = np.tile([0, inf, -inf, nan, 2], 20).astype(jnp.dtype(dtype))
    np.testing.assert_array_equal(exact(getattr(ops, name)(y, np.zeros_like(y))), 0)


@pytest.mark.parametrize(
    "name, dtype, y, dy",
    [
        ("reciprocal_grad", "float16", 300, 1e-3),
        ("reciprocal_grad", "float32", 1e30, 1e-30),
        ("reciprocal_grad", "float32", 1e-30, 1e30),
        ("rsqrt_grad", "float16", 100, 1e-3),
        ("rsqrt_grad", "float32", 1e20, 1e-30),
        ("rsqrt_grad", "float32", 1.25, 3e38),
        ("sqrt_grad", "float16", 6e4, 6e4),
        ("sqrt_grad", "float32", 3e38, 3e38),
        ("sqrt_grad", "float32", 0.75, 3e38),
        ("sqrt_grad", "float32", 1.2e-38, 1.2e-38),
        ("tanh_grad", "float16", 300, 1e-3),
        ("sigmoid_grad", "float16", 300, 1e-3),
    ],
)
def test_no_needless_overflow(ops, name, dtype, y, dy):
    y, dy = np.full(9, y, dtype), np.full(9, dy, dtype)
    assert_close(getattr(ops, name)(y, dy), getattr(reference, name)(y, dy))


def test_half_reciprocal_grad(ops):
    assert ops.reciprocal_grad(np.float16(300), np.float16(1e-3)) == np.float16(-90.06)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("result", FLOATS)
@pytest.mark.x64
def test_l2_loss(ops, rng, dtype, result):
    for x in random(rng, (3, 5, 7), dtype), (random(rng, 200_003, "f8") / 8).astype(dtype):
        loss = ops.l2_loss(x, dtype=result)
        assert loss.dtype == result
        assert_close(loss, reference.l2_loss(x), eps=0.501 if loss.dtype.itemsize == 2 else 8)


def test_l2_loss_is_summed_in_float32(ops):
    assert_bits(ops.l2_loss(np.array([300], "f2")), np.float16(44992))
    assert_close(ops.l2_loss(np.full(100_000, 1e-4, "f2")), 5e-4, eps=1)
    assert_bits(ops.l2_loss(jnp.ones(2**20, "bfloat16")), jnp.bfloat16(2**19))
    assert_close(ops.l2_loss(np.float32(2.5e19)), 3.125e38)


@pytest.mark.parametrize("value", [inf, nan])
def test_l2_loss_propagates(ops, value):
    x = np.ones(100_000, "f4")
    x[77_777] = value
    np.testing.assert_array_equal(ops.l2_loss(x), value)


def test_l2_loss_is_repeatable(ops, rng):
    x = jnp.asarray(random(rng, 3_000_001, "f4"))
    assert len({ops.l2_loss(x).item() for _ in range(20)}) == 1


@pytest.mark.parametrize("x64", [False, True])
def test_python_scalars_are_weakly_typed(ops, x64):
    half = jnp.ones((), "bfloat16")
    with jax.enable_x64(x64):
        for weak in ops.reciprocal(2.0), ops.tanh_grad(1, 2.0), ops.select(True, 1, 2.0):
            assert weak.weak_type and weak.dtype == jnp.result_type(float)
        assert ops.clip(3, 0.5, 1.5).weak_type
        for strong in ops.tanh_grad(half, 2), ops.select(True, 1.0, half), ops.clip(0.5, half):
            assert not strong.weak_type and strong.dtype == half.dtype
        assert ops.reciprocal(2) == 0


def test_arrays_are_promoted_by_jax_rules(ops):
    with jax.numpy_dtype_promotion("standard"):
        assert ops.sqrt_grad(jnp.ones(2, "bfloat16"), np.ones(2, "f4")).dtype == "float32"
        assert ops.sqrt_grad(jnp.ones(2, "int32"), np.ones(2, "f2")).dtype == "float16"
        assert ops.select(True, np.int8(1), np.uint8(200)).dtype == "int16"
