import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import GRAD_OPS, assert_bits, assert_close, assert_trees_close, random
from jax.test_util import check_grads


def check(f, *args, order=2):
    check_grads(jax.jit(f), args, order=order, modes=("fwd", "rev"), eps=1e-6, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("name", ["reciprocal", *GRAD_OPS])
def test_arithmetic(ops, rng, name, dtype):
    check(getattr(ops, name), *random(rng, (1 if name == "reciprocal" else 2, 3, 5), dtype))


@pytest.mark.x64
@pytest.mark.parametrize("name", ["reciprocal", "l2_loss"])
def test_third_order(ops, rng, name):
    check(getattr(ops, name), random(rng, 3, "f8"), order=3)


@pytest.mark.x64
def test_l2_loss(ops, rng):
    check(lambda x: jnp.sin(ops.l2_loss(x)), random(rng, (3, 5), "f8"))
    check(lambda x: jnp.sin(jax.vmap(ops.l2_loss, 1)(x)), random(rng, (3, 5), "f8"))


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("shapes", [((), (4, 3), (4, 3)), ((4,), (3,), (4, 3)), ((4, 3), (), ())])
def test_select(ops, rng, shapes, dtype):
    cond = random(rng, shapes[0], bool)
    check(lambda x, y: ops.select(cond, x, y) ** 2, *(random(rng, s, dtype) for s in shapes[1:]))


@pytest.mark.x64
@pytest.mark.parametrize("bounds", [((), ()), ((4, 3), ()), ((), (4, 3)), ((3,), (4, 1))], ids=str)
def test_clip(ops, rng, bounds):
    low, high = (random(rng, shape, "f8") / 4 for shape in bounds)
    check(lambda *args: ops.clip(*args) ** 2, random(rng, (4, 3), "f8"), low - 0.5, high + 0.5)


@pytest.mark.x64
def test_operands_that_vmap_broadcasts(ops, rng):
    y, dy = random(rng, 5, "f8"), random(rng, (3, 5), "f8")
    check(jax.vmap(ops.rsqrt_grad, (None, 0)), y, dy)
    check(jax.vmap(ops.rsqrt_grad, (0, None)), dy, y)
    check(jax.jacrev(lambda x: ops.l2_loss(x) * x), y)


def test_complex_reciprocal_follows_jax(ops, rng):
    z, cotangent = random(rng, (2, 5), "c8")
    assert_trees_close(*(jax.vjp(f, z)[1](cotangent) for f in (ops.reciprocal, lambda z: 1 / z)))


@pytest.mark.parametrize("name, slope", [("reciprocal_grad", -9), ("sqrt_grad", 1 / 6)])
def test_derivative_in_dy_does_not_vanish_at_zero(ops, name, slope):
    for derivative in jax.grad, jax.jacfwd:
        assert_close(derivative(getattr(ops, name), 1)(3.0, 0.0), slope)


@pytest.mark.parametrize("name", GRAD_OPS)
@pytest.mark.parametrize("y", [0.0, np.inf, np.nan])
def test_derivative_in_y_vanishes_with_dy_or_the_tangent(ops, name, y):
    op = getattr(ops, name)
    assert jax.grad(op)(y, 0.0) == 0
    assert jax.jvp(lambda y: op(y, 0.0), (y,), (np.inf,))[1] == 0
    assert jax.jvp(lambda y: op(y, 1.0), (y,), (0.0,))[1] == 0


@pytest.mark.parametrize("inner", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
def test_masked_reciprocal_has_no_nan(ops, inner, outer):
    def f(x):
        return ops.select(x > 0, ops.reciprocal(x), 0)

    assert (inner(f)(0.0), outer(inner(f))(0.0)) == (0, 0)
    assert (inner(f)(2.0), outer(inner(f))(2.0)) == (-0.25, 0.25)


def test_half_precision_derivatives_are_rounded_once(ops):
    y, dy, tangent = np.float16(300), np.float16(200), np.float16(2**-10)
    assert_close(jax.jvp(lambda y: ops.reciprocal_grad(y, dy), (y,), (tangent,))[1], -117.1875, 1)
    x = np.array([2**-10], "f2")
    gradient = jax.grad(lambda x: 2.0**20 * ops.l2_loss(x, dtype="f4"))(x)
    assert_bits(gradient, np.array([1024], "f2"))


def test_l2_loss_gradient_and_hessian(ops, rng):
    x = random(rng, 7, "f4")
    assert_bits(jax.grad(ops.l2_loss)(x), x)
    assert_bits(jax.grad(lambda x: 3 * ops.l2_loss(x))(x), 3 * x)
    np.testing.assert_array_equal(jax.hessian(ops.l2_loss)(x), np.eye(7))


@pytest.mark.parametrize("name", GRAD_OPS)
def test_linear_transpose_in_dy(ops, rng, name):
    y, dy = random(rng, (2, 5), "c8")
    op = getattr(ops, name)
    assert_bits(jax.linear_transpose(lambda dy: op(y, dy), dy)(dy)[0], op(y, dy))


def test_linear_transpose_of_select(ops, rng):
    cond, x = np.array([True, False, True]), random(rng, (3, 2), "f4")
    dx, dy = jax.linear_transpose(lambda x, y: ops.select(cond, x, y), x, x[0])(x)
    assert_bits(dx, np.where(cond[:, None], x, 0))
    assert_bits(dy, x[1])


def test_integers_pass_through_grad(ops):
    def f(x, n):
        return x * ops.select(x > 0, ops.clip(n, 0, 5), ops.reciprocal(n)).astype("f4")

    dx, dn = jax.grad(f, (0, 1), allow_int=True)(2.0, jnp.int32(9))
    assert dx == 5 and dn.dtype == jax.dtypes.float0
