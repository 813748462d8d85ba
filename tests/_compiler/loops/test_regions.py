"""Work on rows that is in no loop of its own."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax, random
from loop_helpers import ROWS, assert_agree, check, loops_in, normal

import jax_cwise as cwise

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("kernels_for_short_loops")]


def environment_step(key, state, scores):
    for_action, for_wind, for_reset = random.split(key, 3)
    push = random.categorical(for_action, scores) - 1 + 0.1 * random.normal(for_wind)
    state = lax.fori_loop(0, 3, lambda _, x: x + 0.1 * (jnp.roll(x, 1) + push), state)
    has_ended = (state**2).sum() > 2
    return jnp.where(has_ended, random.uniform(for_reset, (3,)) - 0.5, state), has_ended


def rollout(after_a_step=lambda x: x):
    """The network sees all rows, so the loop as a whole has none."""

    def f(weights, states, key):
        def act(states, key):
            scores = jnp.sort(jnp.tanh(states @ weights[0]), 0) @ weights[1]
            states, ends = jax.vmap(environment_step)(random.split(key, ROWS), states, scores)
            return after_a_step(states), ends

        return lax.scan(act, states, random.split(key, 6))

    return f


ARGUMENTS = (normal(3, 100), 0.1 * normal(100, 3)), 0.3 * normal(ROWS, 3), random.key(0)


def test_an_environments_step_is_one_kernel_in_a_loop_that_stays_with_xla():
    report = check(rollout(), *ARGUMENTS)
    assert "row work" in report and "not one kernel" in report and "random_bits" not in report


def test_work_that_joins_the_rows_stays_outside_it():
    check(rollout(lambda x: jnp.sin(x - x.mean(0) + x[::-1])), *ARGUMENTS)


def test_a_body_with_an_effect_keeps_its_order(capsys):
    def logged(x):
        jax.debug.print("{}", x.shape[0], ordered=True)
        return x

    f = rollout(logged)
    assert_agree(cwise.jit(f)(*ARGUMENTS), jax.jit(f)(*ARGUMENTS))
    jax.effects_barrier()
    assert capsys.readouterr().out.split() == [str(ROWS)] * 12


def test_a_few_draws_are_left_to_xla():
    def f(x, key):
        return lax.scan(
            lambda x, key: (jnp.sort(x) + random.normal(key, x.shape), None), x, random.split(key)
        )

    assert not loops_in(cwise.jit(f).explain(normal(ROWS), random.key(0)))


def test_gamma_and_its_kin_outside_any_loop():
    def f(key, shapes):
        return random.gamma(key, shapes), random.dirichlet(key, shapes).max(1)

    check(f, random.key(1), 3 * abs(normal(ROWS, 5)), rows=[(ROWS, 5)] * 2, tolerance=1e-4)
