"""`jax.random` in a body gives XLA's very bits."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax, random
from loop_helpers import ROWS, check, integers, normal

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("kernels_for_short_loops")]


@pytest.mark.x64
def test_one_key_draws_for_all_rows():
    def step(key, i):
        key, *own = random.split(random.fold_in(key, i), 5)
        widths = [random.bits(k, (ROWS,), f"u{2**n}") for n, k in enumerate(own)]
        return key, (widths, random.bits(key, (2, ROWS))[::-1], random.split(key, ROWS))

    check(lambda key: lax.scan(step, key, jnp.arange(3)), random.key(2**40 + 7))


def test_several_row_axes():
    def f(key):
        return lax.map(lambda key: random.bits(key, (3, ROWS, 2)), random.split(key, 2))

    check(f, random.key(1), rows=[(3, ROWS, 2)])


@pytest.mark.parametrize("make_key", [random.key, random.PRNGKey])
def test_each_row_has_a_key(make_key):
    def row(seed):
        def step(key, i):
            key, own = random.split(key)
            other = jax.tree.map(
                lambda *pair: lax.select(i % 2 == 0, *pair), key, make_key(seed + i)
            )
            return key, (
                random.key_data(random.fold_in(other, seed)),
                random.randint(own, (), -5, 99),
            )

        return lax.scan(step, make_key(seed), jnp.arange(4))

    check(jax.vmap(row), integers(ROWS))


def test_samplers():
    def draw(key, logits):
        return [
            *(
                own(key)
                for own in (random.uniform, random.normal, random.exponential, random.gumbel)
            ),
            *(own(key) for own in (random.bernoulli, random.laplace, random.logistic)),
            random.truncated_normal(key, -1, 2),
            random.categorical(key, logits),
            random.choice(key, 3, p=jax.nn.softmax(logits)),
        ]

    def f(keys, logits):
        return lax.map(lambda keys: jax.vmap(draw)(keys, logits), keys)

    check(f, random.split(random.key(0), (2, ROWS)), normal(ROWS, 3))


@pytest.mark.parametrize("impl, is_partitionable", [("rbg", True), ("threefry2x32", False)])
def test_other_generators_stay_with_xla(impl, is_partitionable):
    def f(keys):
        return lax.map(lambda key: random.bits(key, (ROWS,)), keys)

    with jax.threefry_partitionable(is_partitionable):
        report = check(f, random.split(random.key(0, impl=impl), 3), rows=[])
    assert "does not use JAX's default generator" in report
