"""Inner `while_loop`s that count through a few numbers, and are written out for each."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from loop_helpers import ROWS, at_each_step, check, normal

import jax_cwise as cwise

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("kernels_for_short_loops")]


def staged(first=lambda x: jnp.where(x[0] > 0, 1, 0), goes_on=lambda i, x: i < 5, stride=1):
    def row(x):
        def stage(state):
            i, x = state
            return i + stride, x.at[i].set(jnp.sin(x @ jnp.arange(5.0)) + i)

        return lax.while_loop(lambda state: goes_on(*state), stage, (first(x), x))

    return at_each_step(row)


WRITTEN_OUT = {
    "from 0 or 1": staged(),
    "from 2": staged(first=lambda x: 2),
    "from past the end": staged(first=lambda x: jnp.where(x[0] > 0, 7, 3)),
    "that may end early": staged(goes_on=lambda i, x: (x.sum() < 2) & (i < 5)),
    "past the array": staged(goes_on=lambda i, x: i < 7),
}
LEFT_AS_LOOPS = {
    "from -1": staged(first=lambda x: jnp.where(x[0] > 0, -1, 0)),
    "from any number": staged(first=lambda x: (3 * x[0]).astype("i4")),
    "by twos": staged(stride=2),
    "that may end late": staged(goes_on=lambda i, x: (i < 3) | ((i < 5) & (x[0] > 0))),
    "of many stages": staged(goes_on=lambda i, x: (i < 1000) & (i * i < 20)),
}


@pytest.mark.parametrize("name", WRITTEN_OUT | LEFT_AS_LOOPS)
def test_stages(name):
    f, xs = (WRITTEN_OUT | LEFT_AS_LOOPS)[name], normal(3, ROWS, 5)
    check(f, xs, tolerance=1e-3)
    assert ("++stage" in cwise.jit(f).generated_source(xs)) == (name in WRITTEN_OUT)


@pytest.mark.parametrize("odd_one", [1, np.inf, np.nan])
def test_a_tableaus_zero_is_skipped_only_where_it_meets_a_zero(odd_one):
    tableau, xs = np.tril(normal(5, 5), -1), normal(3, ROWS, 5)
    xs[:, ::2, 1:], xs[:, 1, 4] = 0, odd_one

    def row(x):
        def stage(state):
            i, x = state
            return i + 1, x.at[i].add(jnp.asarray(tableau)[i] @ x)

        return lax.while_loop(lambda state: state[0] < 5, stage, (jnp.where(x[0] > 0, 1, 0), x))

    check(at_each_step(row), xs)
    assert "== 0 ?" in cwise.jit(at_each_step(row)).generated_source(xs)


@pytest.mark.parametrize("shift", [0, 3])
def test_a_roll_that_leaves_an_empty_part(shift):
    check(at_each_step(lambda x: x * jnp.roll(x, shift) + x.sum()), normal(9, ROWS, 3))
