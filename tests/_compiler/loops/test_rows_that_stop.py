"""Loops that go on while any row is active, loops with checks, and branches under `vmap`."""

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from loop_helpers import ROWS, assert_agree, at_each_step, check, integers, loops_in, normal

import jax_cwise as cwise

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("kernels_for_short_loops")]

STARTS = integers(ROWS, low=1, high=99)


def collatz(x):
    return jnp.where(x % 2 == 0, x // 2, 3 * x + 1)


def while_any(step, test=lambda x, count: (x > 1).any() & (count < 60), result=lambda x, _: x):
    def f(x):
        return result(*lax.while_loop(lambda s: test(*s), lambda s: (step(*s), s[1] + 1), (x, 0)))

    return f


def masked(x, _):
    return jnp.where(x > 1, collatz(x), x)


def test_a_row_that_no_longer_changes_stops_by_itself():
    check(while_any(masked), STARTS)
    check(while_any(masked), STARTS[:36].reshape(4, 9), rows=[(4, 9)])


def test_a_loop_whose_count_is_read_has_its_steps_counted_first():
    check(while_any(masked, result=lambda *both: both), STARTS // 9, rows=[(ROWS,)] * 2)


@pytest.mark.parametrize(
    "f",
    [
        pytest.param(while_any(lambda x, _: x - 3), id="finished rows go on changing"),
        pytest.param(while_any(lambda x, n: masked(x, n) + (n == 9)), id="a row wakes again"),
        pytest.param(while_any(lambda x, _: jnp.where(x > 0, x - 2, x)), id="another mask"),
        pytest.param(
            while_any(lambda x, _: jnp.where((x > 1)[::-1], x - 7, x)), id="another row's"
        ),
        pytest.param(
            while_any(masked, lambda x, n: ~(x > 1).any() & (n < 3)), id="an inverted vote"
        ),
        pytest.param(
            while_any(masked, lambda x, n: (x > 1).any() & (x == 1).any()), id="two votes"
        ),
    ],
)
def test_near_misses_keep_their_rows_together(f):
    x = np.maximum(STARTS, 8)
    assert (ROWS,) not in loops_in(cwise.jit(f).explain(x))
    assert_agree(cwise.jit(f)(x), jax.jit(f)(x))


def test_carried_flags_must_start_as_the_vote_does():
    def f(x, active):
        def step(state):
            x, active = state
            following = jnp.where(active, x - 4, x)
            return following, active & (x - 4 > 50)

        return lax.while_loop(lambda state: (state[0] > 50).any(), step, (x, active(x)))[0]

    check(lambda x: f(x, lambda x: x > 50), STARTS)
    check(lambda x: f(x, lambda x: x > 0), STARTS, rows=[()])


def trajectory(x, kind="lax", wrote=lambda x: x):
    def step(state):
        x, count, seen = state
        return collatz(x), count + 1, seen.at[count].set(wrote(x))

    start = x, 0, jnp.zeros((20, *wrote(x).shape), int)
    options = dict(max_steps=25, buffers=lambda state: state[2], kind=kind)
    return eqxi.while_loop(lambda state: state[0] > 1, step, start, **options)


@pytest.mark.parametrize("kind", ["lax", "checkpointed"])
def test_equinoxs_loop_with_a_buffer(kind):
    check(jax.vmap(lambda x: trajectory(x, kind)), STARTS)


def test_equinoxs_loop_under_two_vmaps_and_in_a_scan():
    solve = jax.vmap(lambda x: trajectory(x, wrote=lambda x: jnp.full((2, 2), x).at[0, 1].set(7)))
    check(at_each_step(solve), integers(2, ROWS, 3, low=1, high=50), rows=[(ROWS, 3)])


def relaxed(rate, x):
    def step(x):
        return x - rate * jnp.tanh(x)

    return eqxi.while_loop(lambda x: x > 1, step, x, max_steps=16, kind="checkpointed")


def test_gradients_through_checkpoints():
    def loss(rate, x):
        return (jax.vmap(relaxed, (None, 0))(rate, x) ** 2).sum()

    check(jax.grad(loss, (0, 1)), 0.4, 2 + normal(ROWS), rows=[(ROWS,)] * 3)


def test_checkpoints_that_leave_an_outer_loop_are_those_of_all_rows():
    def loss(rate, x):
        def step(x, _):
            return 1.5 + jax.vmap(relaxed, (None, 0))(rate, x), None

        return lax.scan(step, x, length=3)[0].sum()

    f, x = jax.grad(loss, (0, 1)), 2 + normal(ROWS)
    assert_agree(cwise.jit(f)(0.4, x), jax.jit(f)(0.4, x))


def halvings(x, limit):
    def step(state):
        x, count = state
        return eqx.error_if(x, count >= limit, "It did not converge.") // 2, count + 1

    return lax.while_loop(lambda state: state[0] != 0, step, (x, 0))


def test_a_check_that_passes_costs_no_kernel():
    assert "XLA runs the loop again" in check(jax.vmap(lambda x: halvings(x, 9)), STARTS)


def test_a_check_that_fails_raises_its_error_and_ends_the_loop():
    never_zero = STARTS.copy()
    never_zero[20] = -1
    with pytest.raises(Exception, match="It did not converge"):
        jax.block_until_ready(cwise.jit(jax.vmap(lambda x: halvings(x, 9)))(never_zero))


def test_a_costly_side_of_a_select_is_a_branch():
    def walk(key):
        def step(x, key):
            return lax.cond(x.sum() > 2, lambda: random.uniform(key, (2,)) - 1, lambda: x + 0.3), x

        return lax.scan(step, jnp.zeros(2), random.split(key, 12))

    keys = random.split(random.key(0), ROWS)
    check(jax.vmap(walk), keys)
    step = cwise.jit(jax.vmap(walk)).generated_source(keys)
    assert step.index("else {") < step.index("RandomBits")


@pytest.mark.parametrize("sampler", ["gamma", "loggamma", "beta", "poisson"])
def test_rejection_samplers(sampler):
    def draw(key, size):
        return getattr(random, sampler)(key, size, *[2.0] * (sampler == "beta"))

    keys, sizes = random.split(random.key(0), (2, ROWS)), 12 * np.abs(normal(2, ROWS))
    check(at_each_step(draw), keys, sizes, tolerance=1e-4)
