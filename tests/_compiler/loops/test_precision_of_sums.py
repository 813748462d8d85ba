"""Sums over rows whose parts would be too large, or not finite, if the sum were taken last."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from loop_helpers import ROWS, check, integers, loops_in, normal

import jax_cwise as cwise

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("kernels_for_short_loops")]


def transfers(steps, rows=64):
    """Whole numbers, whose sum in each step is exactly 1."""
    paid = np.random.default_rng(0).integers(20_000, 120_000, (steps, rows // 2))
    flows = np.concatenate([paid, -paid[:, ::-1]], 1).astype("f4")
    flows[:, 0] += 1
    return flows


def balance(update):
    return lambda flows: lax.scan(lambda b, x: (update(b, x.sum(0)), None), flows[0, 0] * 0, flows)[
        0
    ]


@pytest.mark.parametrize("accounts", [(), (40,)])
def test_a_running_total_of_flows_that_cancel(accounts):
    flows = np.multiply.outer(transfers(2000), np.ones(accounts, "f4"))
    total = cwise.jit(balance(lambda b, flow: b + flow[::-1] if accounts else b + flow))
    assert loops_in(total.explain(flows)) == [(64,)]
    np.testing.assert_array_equal(total(flows), 2000)


def test_the_gradient_of_a_price_that_such_flows_share():
    def value(price, flows):
        return lax.scan(lambda worth, x: (worth + price * x, None), flows[0], flows)[0].sum()

    assert cwise.jit(jax.grad(value))(1.5, transfers(2000)) == 2000


GROWING = {
    "interest": lambda b, flow: b * 1.03 + flow,
    "added interest": lambda b, flow: b + b * 0.03 + flow,
    "a quotient": lambda b, flow: b / 0.97 + flow,
}


@pytest.mark.parametrize("name", GROWING)
def test_a_recurrence_that_grows_runs_on_finished_sums(name):
    flows = transfers(2000)
    flows[:-1, 0] -= 1
    assert cwise.jit(balance(GROWING[name]))(flows) == 1


def test_many_rows_keep_their_kernel_when_a_second_loop_takes_their_sums():
    def f(x):
        def step(state, _):
            x, b, most = state
            total = x.sum()
            return (jnp.cos(x), b * 1.01 + total, jnp.maximum(most, total)), jnp.log(total)

        return lax.scan(step, (x, 0.0, 0.0), length=20, reverse=True)

    check(f, np.abs(normal(50_000)) / 9, rows=[(50_000,), (1,)])


def test_a_recurrence_that_decays_stays_in_the_rows():
    check(balance(lambda b, flow: 0.9 * b + flow / 64), transfers(300), rows=[(64,)])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_no_part_is_held_in_half_precision(dtype):
    def f(x, weights):
        return lax.scan(lambda c, own: (c * 0.5 + own[0], c @ own[1]), x[0], (x, weights))[1]

    weights = np.tile([256, -255], (30, 50)).astype(jnp.dtype(dtype))
    x = np.full_like(weights, 300)
    assert loops_in(cwise.jit(f).explain(x, weights)) == [(100,)]
    # On a GPU, XLA rounds each product to half precision, and is no reference.
    exact = 50 * (600 - 300 * 0.5 ** np.arange(30))
    np.testing.assert_allclose(np.asarray(cwise.jit(f)(x, weights), "f4"), exact, 1e-2)


EVENTS = (normal(50, 64) > 1).astype("f4")


def test_a_sum_that_is_divided_by_zero_is_infinite():
    def rates(events):
        return lax.scan(lambda t, x: (t + 1, x.sum() / t), 0.0, events)[1]

    assert cwise.jit(rates)(EVENTS)[0] == np.inf
    np.testing.assert_allclose(cwise.jit(rates)(EVENTS), jax.jit(rates)(EVENTS), 1e-6)


@pytest.mark.parametrize("scale", [2.5, np.inf, -np.inf])
def test_xla_computes_a_scaled_sum_again_if_it_is_not_finite(scale):
    def f(events, scale, count):
        def step(t, state):
            return state[0] + events.T[:, t], state[1] + (events.T[:, t] - 0.01).sum() * scale

        return lax.fori_loop(0, count, step, (jnp.zeros(64), 0.0))

    assert "XLA computes it again" in check(f, EVENTS, scale, 9, rows=[(64,)])


def test_the_gradient_of_a_root_at_zero():
    def loss(variance, shocks):
        return lax.scan(lambda x, z: (x + jnp.sqrt(variance) * z, None), shocks[0], shocks)[0].sum()

    assert cwise.jit(jax.grad(loss))(0.0, EVENTS - 0.01) == np.inf


@pytest.mark.parametrize("narrow", ["int32", "float16"])
def test_a_narrowing_cast_needs_the_whole_sum(narrow):
    def f(xs):
        return lax.map(lambda x: x.sum().astype(narrow), xs)

    xs = np.tile(np.float32([70_000.25, -70_000]), (5, 32))
    np.testing.assert_array_equal(cwise.jit(f)(xs), 8)


def test_a_sum_of_bytes_wraps_before_it_is_widened():
    def f(xs):
        return lax.map(lambda x: x.sum(dtype="i1").astype("i4"), xs)

    xs = integers(5, ROWS, low=50, high=99).astype("i1")
    np.testing.assert_array_equal(cwise.jit(f)(xs), xs.sum(1, dtype="i1"))
