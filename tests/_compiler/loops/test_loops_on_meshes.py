"""Each device runs its own rows, and nothing is gathered."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from loop_helpers import assert_agree, loops_in, normal, teams_of
from meshes import KINDS, collectives, make_mesh, put

import jax_cwise as cwise

pytestmark = pytest.mark.usefixtures("kernel_calls", "kernels_for_short_loops")


def simulate(rate, start, key):
    def step(x, key):
        x = jnp.sin(rate * x) + jax.random.uniform(key, x.shape)
        return x, x

    return lax.scan(step, start, jax.random.split(key, 4))[1]


def check(f, kind, specs, *args, rows):
    mesh = make_mesh(kind)
    args = put(mesh, args, specs)
    with contextlib.nullcontext() if kind == "auto" else jax.set_mesh(mesh):
        report = cwise.jit(f).explain(*args)
        assert loops_in(report) == rows, report
        ours, xlas = (jit(f).lower(*args).compile() for jit in (cwise.jit, jax.jit))
        assert_agree(ours(*args), xlas(*args))
    assert collectives(ours).keys() <= collectives(xlas).keys()
    return report


@pytest.mark.parametrize("kind", KINDS)
def test_random_bits_depend_on_the_row_and_not_on_the_shard(kind):
    args = 0.7, normal(40, 6), jax.random.key(0)
    assert "on each shard" in check(simulate, kind, (P(), P("a", "b"), P()), *args, rows=[(10, 3)])


@pytest.mark.parametrize("kind", KINDS)
def test_a_shared_parameters_gradient_is_summed_over_the_shards(kind):
    def f(rate, start):
        def step(state, _):
            return (jnp.sin(rate * state[0]), state[1] + state[0].sum() + rate), None

        return lax.scan(step, (2 * start, rate), length=3)[0][1]

    check(
        jax.value_and_grad(f), kind, (P(), P("a")), jnp.float32(0.7), normal(160), rows=[(40,)] * 2
    )


def test_the_gradient_of_a_cast():
    def f(x):
        return lax.fori_loop(0, 3, lambda _, x: 2 * x.astype("bfloat16").astype("f4"), x).sum()

    check(jax.grad(f), "explicit", (P("a"),), normal(40), rows=[(10,)])


def test_in_a_shard_map_that_leaves_an_axis():
    def in_a_shard(start):
        return lax.scan(lambda x, _: (jnp.sin(x) + 1, x), start, length=9)[1]

    def f(start):
        specs = dict(in_specs=P("a"), out_specs=P(None, "a"))
        return jax.shard_map(in_a_shard, axis_names={"a"}, **specs)(start)

    check(f, "explicit", (P("a", "b"),), normal(40, 6), rows=[(10, 3)])


def test_keys_under_vmap():
    def f(keys):
        return jax.vmap(lambda key: simulate(0.5, jnp.float32(1), key))(keys)

    check(f, "auto", (P("a"),), jax.random.split(jax.random.key(0), 40), rows=[(10,)])


def test_inside_shard_map():
    def f(start):
        own = jax.shard_map(
            lambda x: simulate(0.5, x, jax.random.key(0)), in_specs=P("a"), out_specs=P(None, "a")
        )
        return own(start)

    check(f, "explicit", (P("a"),), normal(40), rows=[(10,)])


def test_a_result_whose_type_has_no_sharding_is_not_gathered():
    def f(x):
        return lax.fori_loop(0, 3, lambda _, pair: (pair[0] - pair[1], pair[0]), (x, jnp.ones(40)))

    x = put(make_mesh("explicit"), normal(40), P("a"))
    ours, xlas = (jit(f).lower(x).compile() for jit in (cwise.jit, jax.jit))
    assert_agree(ours(x), xlas(x))
    assert collectives(ours) == collectives(xlas)


def test_a_row_that_spans_devices_stays_with_xla():
    def f(x):
        return lax.fori_loop(0, 3, lambda _, x: x + x[::-1] / 2, x)

    assert "sharded unevenly, or along an axis within a row" in check(
        f, "auto", (P("a"),), normal(8), rows=[]
    )


@pytest.mark.parametrize("kind", KINDS)
def test_teams_that_solve_until_no_row_is_active(kind):
    def f(matrices, x):
        def is_active(x):
            return jnp.abs(x).max(1) > 0.01

        def step(x):
            solved = jnp.linalg.solve(matrices, x[..., None])[..., 0]
            return jnp.where(is_active(x)[:, None], solved, x)

        return lax.while_loop(lambda x: is_active(x).any(), step, x)

    def solving(matrices, x):
        return jax.vmap(
            lambda a, x: lax.fori_loop(0, 3, lambda _, x: jnp.linalg.solve(a + x, x), x)
        )(matrices, x)

    args = normal(40, 4, 4) + 9 * jnp.eye(4), normal(40, 4)
    with teams_of(8):
        for function in f, solving:
            check(function, kind, (P("a"), P("a")), *args, rows=[(10,)])
