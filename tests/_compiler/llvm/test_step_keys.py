"""On a CPU, a scan over split keys makes them in its steps, with the bits that XLA would give."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax, random
from loop_helpers import assert_agree, normal

import jax_cwise as cwise

pytestmark = [pytest.mark.llvm, pytest.mark.usefixtures("standard_promotion")]
STEPS = 20


def bits_of(keys, reverse=False):
    def step(total, key):
        return 3 * total + random.bits(key), total

    return lax.scan(step, jnp.uint32(0), keys, reverse=reverse)


def xla_splits_keys(f, *args):
    """Checks the values too."""
    jitted = cwise.jit(f, implementation="llvm")
    assert_agree(jitted(*args), jax.jit(f)(*args))
    text = jitted.lower(*args).as_text()
    assert "jax_cwise" in text
    return "threefry" in text


@pytest.mark.parametrize("make_key", [random.key, random.PRNGKey])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(STEPS,), (5, 7)])
def test_each_step_makes_its_keys(make_key, reverse, shape):
    def f(key):
        return bits_of(random.split(key, STEPS), reverse)

    for _ in shape:
        f = jax.vmap(f)
    assert not xla_splits_keys(f, random.split(make_key(2**31 - 5), shape))


@pytest.mark.parametrize(
    "f",
    [
        lambda keys: jax.vmap(bits_of, 1)(jax.vmap(lambda x: random.split(x, STEPS))(keys)),
        jax.vmap(lambda key: bits_of(random.split(key, STEPS + 1)[1:])),
        jax.vmap(lambda key: jax.vmap(bits_of)(random.split(key, (3, STEPS)))),
        jax.vmap(lambda key: jax.vmap(bits_of, 1)(random.split(key, (STEPS, 3)))),
    ],
    ids=["over the parents", "a slice", "the last of two axes", "the first of two axes"],
)
def test_other_streams_of_keys_are_left_to_xla(f):
    assert xla_splits_keys(f, random.split(random.key(0), STEPS))


def test_a_backward_pass_and_a_loop_in_two_halves_get_the_same_keys():
    def total(scale, keys):
        def step(state, keys):
            paths = state[0] + jax.checkpoint(lambda x: x * jax.vmap(random.normal)(keys))(scale)
            return (paths, jnp.tanh(state[1] + paths.sum())), None

        all_keys = jax.vmap(lambda key: random.split(key, STEPS), out_axes=1)(keys)
        paths, level = lax.scan(step, (normal(40), 0.0), all_keys)[0]
        return (paths**2).sum() + level

    keys = random.split(random.key(0), 40)
    assert not xla_splits_keys(total, 0.01, keys)
    xla_splits_keys(jax.value_and_grad(total), 0.01, keys)
