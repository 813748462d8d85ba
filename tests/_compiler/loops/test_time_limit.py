"""Loops on a GPU that drives a display, and so kills a launch after some seconds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from loop_helpers import ROWS, check, integers, loops_in

import jax_cwise as cwise
from jax_cwise._compiler.frontend import loops
from jax_cwise._compiler.loops.stopping import time_limit
from jax_cwise._core import native

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("kernels_for_short_loops")]


@pytest.fixture
def display(monkeypatch):
    monkeypatch.setattr(native.kernels(), "has_time_limit", lambda: True)


def report_of(steps):
    def f(x):
        return lax.scan(lambda x, _: (jnp.sin(x), None), x, length=steps)[0]

    return cwise.jit(f).explain(jax.ShapeDtypeStruct((4096,), "f4"))


def test_without_a_display_a_scan_may_be_of_any_length():
    assert loops_in(report_of(10**8))


def test_a_long_scan_stays_with_xla(display):
    assert "drives a display" in report_of(10**8) and not loops_in(report_of(10**8))
    assert loops_in(report_of(10**4)) and "again" not in report_of(10**4)


def countdown(x):
    def step(state):
        x, total, steps = state
        inner = jax.vmap(lambda n: lax.fori_loop(0, n % 3, lambda i, y: y + i, n))(x)
        return jnp.where(x > 0, x - 1, x), jnp.where(x > 0, total + inner, total), steps + 1

    return lax.while_loop(lambda state: (state[0] > 0).any(), step, (x, x, 0))


@pytest.mark.parametrize(("slowdown", "runs_again"), [(1, False), (500_000, True)])
def test_a_while_loop_gives_up_in_time_and_xla_runs_it(display, monkeypatch, slowdown, runs_again):
    # Only the budget is small, and not the estimate that lets a loop have a kernel.
    with_a_budget = time_limit.with_a_budget
    monkeypatch.setattr(
        time_limit,
        "with_a_budget",
        lambda loop, share_of: with_a_budget(loop, lambda x: slowdown * share_of(x)),
    )
    starts = integers(ROWS, low=1, high=99)
    assert "time limit" in check(lambda x: countdown(x), starts, rows=[(ROWS,)] * 2)

    evaluate = loops.evaluate
    monkeypatch.setattr(loops, "evaluate", lambda *args: [0 * x for x in evaluate(*args)])
    _, totals, _ = cwise.jit(lambda x: countdown(x))(starts)
    assert (not np.any(totals)) == runs_again
