"""What a body can do within a row, in single steps against XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import COMPLEX, FLOATS, INTEGERS, assert_bits, random
from jax import lax
from loop_helpers import ROWS, at_each_step, check, integers, normal

import jax_cwise as cwise

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("kernels_for_short_loops")]


def test_moves():
    f = at_each_step(
        lambda x: x.T[1:, ::2],
        lambda x: x.reshape(2, 6)[::-1, None],
        lambda x: jnp.concatenate([x, 2 * x[:1]]),
        lambda x: jnp.stack(jnp.unstack(x)[::-1], axis=1),
        lambda x: jnp.split(x, [1, 3], axis=1),
        lambda x: jnp.tile(x, (2, 1)),
        lambda x: jnp.roll(x, 5),
        lambda x: lax.pad(x, 7, [(1, -1, 1), (-1, 2, 0)]),
        lambda x: jnp.triu(x) + jnp.eye(3, 4, dtype=int),
    )
    check(f, integers(2, ROWS, 3, 4))


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS[::3], "uint64", *FLOATS])
def test_reductions_and_running_totals(rng, dtype):
    names = "max min argmax argmin" + (
        " any all" if dtype == "bool" else " sum prod cumsum cumprod"
    )
    functions = [functools.partial(getattr(jnp, name), axis=1) for name in names.split()]
    if dtype != "bool":
        functions += [functools.partial(lax.cummax, axis=0, reverse=True), lambda x: x @ x.T]
    x = random(rng, (2, ROWS, 2, 3), dtype)
    x[0, 0, 0] = x[0, 0, 0, 0]  # A tie.
    tolerance = 4 * float(jnp.finfo(dtype).eps) if dtype in FLOATS else 0
    check(at_each_step(*functions), x, tolerance=tolerance)


def test_nan_infinities_and_signed_zeros_as_in_xla():
    values = np.array([0, -0.0, 1, np.inf, -np.inf, np.nan], "f4")
    x = np.stack(np.meshgrid(values, values), -1).reshape(1, 36, 2)
    f = at_each_step(
        *(jnp.argmax, jnp.argmin, jnp.max),
        lambda x: x[0] * 0,
        lambda x: x[0] - x[0],
        lambda x: x[0] / x[1],
        lambda x: x[0] ** -2,
        lambda x: x[0] * x[1] - x[1],
        lambda x: jnp.sqrt(x[0]),
        lambda x: jax.nn.sigmoid(x[0] * 200),
    )
    check(f, x, rows=[(36,)])
    for ours, xlas in zip(cwise.jit(f)(x), jax.jit(f)(x), strict=True):
        np.testing.assert_array_equal(
            np.signbit(ours) & (ours == 0), np.signbit(xlas) & (xlas == 0)
        )


def test_a_product_with_two_uses_is_rounded_once():
    def gap(x):
        product = x[0] * x[1]
        return product - jnp.maximum(product, -100)

    assert_bits(cwise.jit(at_each_step(gap))(normal(2, ROWS, 2))[0], np.zeros((2, ROWS), "f4"))


def test_products():
    shared = normal(4, 20)
    f = at_each_step(
        lambda x: jnp.einsum("bij,bkj->bik", x, x),
        lambda x: jnp.outer(x[0, 0], x[1, 1]),
        lambda x: (x[0, 0] @ shared) @ shared.T,
        lambda x: jnp.matmul(
            x[0].astype("bfloat16"), x[1].T.astype("bfloat16"), preferred_element_type="f4"
        ),
    )
    check(f, normal(2, ROWS, 2, 3, 4), tolerance=1e-2)


@pytest.mark.parametrize("dtype", COMPLEX)
def test_complex_arithmetic(rng, dtype):
    f = at_each_step(
        lambda z: z[0] * z[1] - z[0] / z[1] + (-z[0]) ** 3 + z[1] ** -2 + jnp.square(z[0]) * 1j,
        lambda z: (jnp.abs(z), z.real, z.imag, z.conj(), lax.complex(z.imag, z.real)),
        lambda z: (jnp.exp(z), jnp.log(z), z @ z, z.sum(), z.cumsum()),
        lambda z: (z == z[0], z != z[0], jnp.where(z.real > 0, z, 0), z.astype("c8")),
    )
    check(f, random(rng, (2, ROWS, 2), dtype), tolerance=1e-6 if dtype == "complex64" else 1e-7)


def test_the_packages_own_ops():
    def step(x, g):
        x = cwise.select(x > 0, cwise.reciprocal(x + 3), cwise.tanh_grad(x, g))
        return cwise.clip(x, -1.0, 1.0), jax.vmap(cwise.l2_loss)(x)

    check(lambda xs: lax.scan(step, xs[0], xs), normal(4, ROWS, 3))


@pytest.mark.parametrize("size", [5, 40])
def test_indices_in_and_out_of_range(size):
    modes = "clip", "fill", "drop"
    f = at_each_step(
        lambda x, i: (x[i[0]], x[i], lax.dynamic_slice(x, [i[0]], [2]), x[2]),
        lambda x, i: [x.at[i].get(mode=mode) for mode in modes],
        lambda x, i: [x.at[i].add(x[:3], mode=mode) for mode in modes[::2]],
        lambda x, i: (x.at[i[0]].set(7), lax.dynamic_update_slice(x, i, [i[1]])),
    )
    check(f, integers(2, ROWS, size), integers(2, ROWS, 3, low=-size - 3, high=size + 3))


def test_scatters_of_every_kind_and_windows_of_a_matrix():
    f = at_each_step(
        lambda x, i: [getattr(x.at[i], name)(x[:2]) for name in ("subtract", "min", "max")],
        lambda x, i: (x.at[:, i[0]].multiply(3), x[i, i[::-1]], x[1:, i], x.at[1, 2].set(0)),
        lambda x, i: jnp.take_along_axis(x, i[:, None].T, axis=1),
    )
    check(f, integers(2, ROWS, 3, 4), integers(2, ROWS, 2, low=-5, high=6))


def test_a_long_table_that_all_rows_share_is_read_only_where_they_point():
    def walk(table, position):
        def step(position, _):
            grid = jnp.linspace(0, 1, len(table))
            height = jnp.interp((position + 0.5) / len(table), grid, table[:, 0].astype("f4"))
            return (position + table[position].sum()) % len(table), height

        return lax.scan(step, position, length=5)

    f, table = jax.vmap(walk, (None, 0)), integers(5000, 2, low=0)
    check(f, table, integers(ROWS, low=0), tolerance=1e-3)
    assert len(cwise.jit(f).generated_source(table, integers(ROWS)).splitlines()) < 300


def test_branches():
    def step(x, number):
        x = lax.switch(
            number,
            [jnp.sin, lambda x: lax.fori_loop(0, 3, lambda i, x: x / 2 + i, x), lambda x: x],
            x,
        )
        return lax.cond(number > 1, lambda: (x, 1), lambda: (jnp.ones(ROWS) - x, 2))

    check(lambda x: lax.scan(step, x, jnp.arange(-1, 4)), normal(ROWS))


def test_histories_are_updated_where_they_lie():
    def delayed(x, steps):
        def step(i, state):
            history, times = state
            new = history[i - 1] - history[jnp.maximum(i - 7, 0)] + x
            history = lax.cond(i % 3 > 0, lambda: history.at[i].set(new), lambda: history)
            history = lax.fori_loop(0, 2, lambda k, own: own.at[i - k].add(k + 1), history)
            return history, times.at[i].set(i)

        return lax.fori_loop(1, steps, step, (jnp.ones(steps, int), jnp.zeros(steps, int)))

    def f(steps):
        return jax.vmap(functools.partial(delayed, steps=steps), out_axes=(0, None))

    check(f(50), integers(ROWS))
    short, long = (cwise.jit(f(n)).generated_source(integers(ROWS)) for n in (50, 50_000))
    assert len(short.splitlines()) == len(long.splitlines())


USES_OF_A_HISTORY = {
    "the old one is read": lambda old, new, i: old[i],
    "a branch reads the old one": lambda old, new, i: lax.cond(
        i % 2, lambda: old[i], lambda: new[i]
    ),
    "it is a result of the step": lambda old, new, i: new,
}


@pytest.mark.parametrize("name", USES_OF_A_HISTORY)
def test_a_history_that_cannot_be_updated_where_it_lies(name):
    def f(x):
        def step(old, i):
            new = old.at[i].set(x + i)
            return new, USES_OF_A_HISTORY[name](old, new, i)

        return lax.scan(step, jnp.ones((20, ROWS), int), jnp.arange(20))

    check(f, integers(ROWS))


def test_threads_do_not_read_a_history_that_they_share():
    def step(i, state):
        counts = state[0].at[i % 3].add(1)
        return counts, state[1] + counts[i % 2]

    check(lambda x: lax.fori_loop(0, 9, step, (jnp.ones(20, int), x)), integers(ROWS))


def test_work_that_no_step_changes_may_be_of_any_kind():
    def f(x, matrix):
        return lax.fori_loop(0, 4, lambda _, x: x / 2 + jnp.sort(matrix).mean(1), x)

    check(f, normal(ROWS), normal(ROWS, 300))
