"""A few wide rows, each with a cluster of blocks."""

import emulator
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from loop_helpers import assert_agree, integers, normal, teams_of

import jax_cwise as cwise
from jax_cwise._compiler.cuda import clusters, nvrtc, prices
from jax_cwise._core import native, routes

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("kernels_for_short_loops")]
SHARED = "such teams share out"


@pytest.fixture
def an_h100(monkeypatch):
    monkeypatch.setattr(routes, "targets", lambda _: (90,))


@pytest.fixture
def free_exchanges(monkeypatch):
    """Every sum that can be split is."""
    monkeypatch.setattr(prices, "_CYCLES_OF_A_CLUSTERS_BARRIER", -1e6)
    monkeypatch.setattr(clusters, "_CLEARLY_QUICKER", 1)


def regressions(rows, length):
    x, y, group = normal(length), normal(length + 1)[1:], integers(length, low=0, high=23)

    def loss(weights):
        return jnp.logaddexp(0, y * (weights[group] + weights[-1] * x)).mean()

    def descend(weights):
        return lax.fori_loop(0, 5, lambda _, w: w - jax.grad(loss)(w) * loss(w), weights)

    return jax.vmap(descend), [normal(rows, 24)]


def rows_that_stop(rows, length):
    def has_far_points(state):
        return jnp.abs(normal(length) - state[0]).max() > 5.5

    def halve(state):
        return state[0] / 2, state[1] + (normal(length) > state[0]).sum() % 7

    return jax.vmap(lambda x: lax.while_loop(has_far_points, halve, (x, 0))), [50 * normal(rows)]


def sums_in_branches(rows, length):
    table = normal(3, length)

    def step(x, item):
        def mean():
            return jnp.sin(table * x).mean()

        return lax.cond(item > 0, mean, lambda: jnp.cos(table + x).min()) + item, x

    return lambda x: jax.vmap(lambda x: lax.scan(step, x, normal(9)))(x), [normal(rows)]


def a_wide_state(rows, length):
    def step(x, _):
        return jnp.roll(x, 1) - jnp.tanh(x).mean(), (x > 0).all() | (x > 1).any()

    return jax.vmap(lambda x: lax.scan(step, x, length=4)), [normal(rows, length)]


PROGRAMS = regressions, rows_that_stop, sums_in_branches, a_wide_state


@pytest.fixture
def a_card_with_clusters(monkeypatch):
    if jax.default_backend() != "gpu":
        monkeypatch.setattr(routes, "targets", lambda _: emulator.CAPABILITIES)
        monkeypatch.setattr(clusters, "CAPABILITIES", frozenset(emulator.CAPABILITIES))
    elif not clusters.CAPABILITIES.issuperset(native.capabilities(jax.devices())):
        pytest.skip("this GPU has no clusters")


@pytest.mark.cuda
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize(("rows", "length", "team"), [(1, 9001, 64), (15, 10_240, 128)])
def test_values_agree_and_repeat(a_card_with_clusters, free_exchanges, program, rows, length, team):
    f, args = program(rows, length)
    repeats = 20 if jax.default_backend() == "gpu" else 1  # Only a real race is left to chance.
    with teams_of(team):
        jitted = cwise.jit(f, donate_argnums=0)
        assert SHARED in jitted.explain(*args)
        first, *others = (jitted(*map(jnp.array, args)) for _ in range(1 + repeats))
    assert_agree(first, jax.jit(f)(*args), 1e-4)
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, other, first)


@pytest.mark.cuda
@pytest.mark.parametrize(("program", "spills"), [(regressions, False), (a_wide_state, True)])
def test_a_cluster_can_spill_to_scratch(a_card_with_clusters, free_exchanges, program, spills):
    f, args = program(2, 9001)
    with teams_of(128):
        jitted = cwise.jit(f)
        report, actual = jitted.explain(*args), jitted(*args)
    assert SHARED in report and ("arrays in scratch memory" in report) == spills
    assert_agree(actual, jax.jit(f)(*args), 1e-4)


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_source_compiles(an_h100, free_exchanges, program):
    f, args = program(3, 9001)
    with teams_of(64):
        source = cwise.jit(f).generated_source(*args)
    assert "__cluster_dims__(8, 1, 1)" in source and "WaitForTheCluster" in source
    assert nvrtc.compile_source(source, 90).code


@pytest.mark.parametrize(
    ("rows", "length", "blocks"), [(4, 40_000, 8), (20, 40_000, 4), (200, 40_000, 0), (4, 500, 0)]
)
def test_only_a_few_wide_rows_get_clusters(an_h100, rows, length, blocks):
    f, args = regressions(rows, length)
    report = cwise.jit(f).explain(*args)
    assert f"{blocks} {SHARED}" in report if blocks else SHARED not in report


@pytest.mark.parametrize("cards", [(80,), (90, 80), (None, 90)])
def test_code_that_may_run_on_another_card_has_no_clusters(monkeypatch, cards):
    monkeypatch.setattr(routes, "targets", lambda _: cards)
    f, args = regressions(4, 40_000)
    assert "cluster" not in cwise.jit(f).generated_source(*args).lower()
