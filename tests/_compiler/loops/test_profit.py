"""What the choice between a kernel and XLA takes into account."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from loop_helpers import assert_agree, integers, loops_in, normal

import jax_cwise as cwise

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.mark.kernels
def test_sorting_a_scatters_indices_must_be_repaid():
    def descend(weights, group, steps):
        gradient = jax.grad(lambda weights: jnp.tanh(weights[group]).sum())
        return lax.fori_loop(0, steps, lambda _, x: x - gradient(x) / x.sum(), weights)

    def has_a_kernel(f, *args):
        return bool(loops_in(cwise.jit(f).explain(*args)))

    weights, group = normal(50), integers(512, low=0, high=50)
    for constant in np.asarray(group), jnp.asarray(group):  # These are sorted as it compiles.
        assert has_a_kernel(functools.partial(descend, group=constant, steps=5), weights)
    assert not has_a_kernel(lambda x, group: descend(x, group, 5), weights, group)
    assert has_a_kernel(lambda x, group: descend(x, group, 100), weights, group)


@pytest.mark.llvm
@pytest.mark.parametrize(("implementation", "is_lowered"), [(None, False), ("llvm", True)])
def test_a_hopeless_loop_is_lowered_only_if_forced(caplog, implementation, is_lowered):
    def layers(x, weights):
        return lax.fori_loop(0, 10, lambda _, x: jnp.tanh(x @ weights), x)

    f = cwise.jit(layers, implementation=implementation)
    with caplog.at_level(logging.DEBUG, "jax_cwise.passes"):
        report = f.explain(normal(500, 1024), normal(1024, 1024))
    assert ("sure to be only" in report) != is_lowered
    assert any(x.args[0] == "lower" for x in caplog.records) == is_lowered


@pytest.mark.llvm
def test_a_loop_with_no_arithmetic_has_a_price():
    def f(x, y):
        return lax.scan(lambda pair, _: (pair[::-1], None), (x, y), length=3)[0]

    x, y = normal(35), normal(36)[1:]
    assert "bug" not in cwise.jit(f).explain(x, y)
    assert_agree(cwise.jit(f)(x, y), (y, x))
