"""A step that unpacks its state, scans over it, and packs it again."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import training
from gpu_compiler import Optimised, placed
from helpers import assert_trees_close
from jax import lax

import jax_cwise as cwise
from jax_cwise._compiler.leaves import packed_scans
from jax_cwise._core import cost

pytestmark = pytest.mark.usefixtures("standard_promotion", "packing_as_on_a_gpu")

ADAM = optax.adam(1e-2)


def train(state, x):
    def loss(weights):
        y = x
        for w in weights:
            y = jnp.tanh(jnp.dot(y, w, precision="highest"))
        return (y**2).mean()

    value, grads = jax.value_and_grad(loss)(state[0])
    return training.update_with(ADAM)(*state, grads), value


def plain(state, xs):
    return lax.scan(train, state, xs)


def backwards(state, xs):
    return lax.scan(train, state, xs, reverse=True, unroll=2)


def read_before_and_after(state, xs):
    new, values = plain(state, xs)
    return new, (values, new[0][1] - state[0][1], new[0][2])


def with_a_frozen_layer(state, xs):
    (frozen, *weights), moments = state

    def step(carry, x):
        ((_, *weights), moments), value = train(([frozen, *carry[0]], carry[1]), x)
        return (weights, moments, carry[2] + value), None

    (weights, moments, total), _ = lax.scan(step, (weights, moments, 0.0), xs)
    return ([frozen, *weights], moments), total


def twice(state, xs):
    return plain(plain(state, xs)[0], xs)


def swapped(state, xs):
    (weights, moments), values = plain(state, xs)
    return (weights[::-1], moments), values


def packed(f):
    def step(state, xs):
        state, rest = f(state.unpack(), xs)
        return cwise.pack(state), rest

    return step


IS_CARRIED = dict.fromkeys([plain, backwards, read_before_and_after, with_a_frozen_layer], True)
IS_CARRIED |= dict.fromkeys([twice, swapped], False)


@pytest.mark.cuda
@pytest.mark.parametrize("f", IS_CARRIED)
def test_values(f, rng, monkeypatch, loops_stay_with_xla):
    rewritten, carried = [], packed_scans._carried
    monkeypatch.setattr(cost, "MOST_HELD_BYTES", 1000)
    monkeypatch.setattr(packed_scans, "_carried", lambda *x: rewritten.append(x) or carried(*x))
    weights = [jnp.asarray(rng.standard_normal((8, 8), np.float32) / 2) for _ in range(9)]
    state, xs = (weights, ADAM.init(weights)), rng.standard_normal((3, 4, 8), np.float32)
    new, rest = cwise.jit(packed(f), donate_argnums=0)(cwise.pack(state), xs)
    assert_trees_close((new.unpack(), rest), jax.jit(f)(state, xs), rtol=1e-3, atol=1e-5)
    assert bool(rewritten) == IS_CARRIED[f]


@pytest.mark.gpu_compiler
def test_a_large_state_is_not_held_twice():
    weights = [jax.ShapeDtypeStruct((496, 496), "f4")] * 30
    state, xs = (weights, jax.eval_shape(ADAM.init, weights)), np.zeros((3, 4, 496), "f4")

    def temporary_bytes(f, state):
        return Optimised(cwise.jit(f, donate_argnums=0), *placed((state, xs))).temporary_bytes

    more = temporary_bytes(packed(plain), jax.eval_shape(cwise.pack, state))
    assert more - temporary_bytes(plain, state) < 30 * 496**2 * 4
