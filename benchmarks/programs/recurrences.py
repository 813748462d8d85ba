"""Programs that run along sequences, most of them with their gradients."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from programs.parts import normal
from programs.variants import Call, Variant, adam_step


def advantages(variant: Variant) -> Call:
    """Generalised advantage estimates for a rollout, standardised."""
    shape = variant.steps(128), variant.rows(4096)

    def look_back(later: Any, now: Any) -> tuple[Any, Array]:
        (estimate, next_value), (reward, value, has_ended) = later, now
        error = reward + 0.99 * next_value * (1 - has_ended) - value
        estimate = error + 0.99 * 0.95 * (1 - has_ended) * estimate
        return (estimate, value), estimate

    def standardised(rewards: Array, values: Array, ends: Array) -> Array:
        last = jnp.zeros(shape[1]), values[-1]
        _, estimates = variant.scan(look_back, last, (rewards, values, ends), reverse=True)
        return (estimates - estimates.mean()) / (estimates.std() + 1e-8)

    return Call(standardised, [normal(*shape), normal(*shape), normal(*shape) > 2])


@jax.custom_jvp
def _spike(excess: Array) -> Array:
    return (excess > 0).astype(excess.dtype)


@_spike.defjvp
def _fast_sigmoid_slope(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (excess,), (change,) = primals, tangents
    return _spike(excess), change / (1 + 10 * jnp.abs(excess)) ** 2


def spiking(variant: Variant) -> Call:
    """A training step of three layers of leaky integrate-and-fire neurons."""
    batch, width = variant.rows(64), variant.width(256)

    def layer(weights: Array, decay: Array, spikes: Array) -> Array:
        def integrate(voltage: Array, current: Array) -> tuple[Array, Array]:
            voltage = decay * voltage + current
            fired = _spike(voltage - 1)
            return voltage - fired, fired

        return variant.scan(integrate, jnp.zeros((batch, width)), spikes @ weights)[1]

    def loss(layers: Any, spikes: Array, classes: Array) -> Array:
        for weights, decay_logits in layers:
            spikes = layer(weights, jax.nn.sigmoid(decay_logits), spikes)
        return optax.softmax_cross_entropy_with_integer_labels(spikes.mean(0), classes).mean()

    layers = [
        (normal(width, width, scale=2 * width**-0.5), 2 + normal(width, scale=0.1))
        for _ in range(3)
    ]
    spikes = (normal(variant.steps(256), batch, width) > 1).astype(jnp.float32)
    return adam_step(loss, layers, spikes, jnp.arange(batch) % width)


def gated_recurrence(variant: Variant) -> Call:
    """A training step of four residual minGRU layers, which predict the next item."""
    width = variant.width(512)

    def compose(earlier: Any, later: Any) -> tuple[Array, Array]:
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    def advance(state: Array, item: Any) -> tuple[Array, Array]:
        state = item[0] * state + item[1]
        return state, state

    def states(kept: Array, added: Array) -> Array:
        if variant.is_associative:
            return lax.associative_scan(compose, (kept, added))[1]
        return variant.scan(advance, jnp.zeros(width), (kept, added))[1]

    def loss(layers: Any, sequences: Array) -> Array:
        stream = sequences
        for to_gate, to_candidate in layers:
            gate = jax.nn.sigmoid(stream @ to_gate)
            stream += jax.vmap(states)(1 - gate, gate * (stream @ to_candidate))
        return ((stream[:, :-1] - sequences[:, 1:]) ** 2).mean()

    layers = [[normal(width, width, scale=width**-0.5) for _ in range(2)] for _ in range(4)]
    return adam_step(loss, layers, normal(variant.rows(16), variant.steps(1024), width))


def small_rnn(variant: Variant) -> Call:
    """A training step of a GRU of width 32, which predicts the next item."""
    batch, width = variant.rows(256), variant.width(32)

    def loss(weights: Any, sequences: Array) -> Array:
        def cell(state: Array, drive: Array) -> tuple[Array, Array]:
            given, recalled = jnp.split(drive, 3, -1), jnp.split(state @ weights[1], 3, -1)
            reset, kept = (jax.nn.sigmoid(given[i] + recalled[i]) for i in range(2))
            state = kept * state + (1 - kept) * jnp.tanh(given[2] + reset * recalled[2])
            return state, state

        _, states = variant.scan(cell, jnp.zeros((batch, width)), sequences @ weights[0])
        return ((states[:-1] - sequences[1:]) ** 2).mean()

    weights = [normal(width, 3 * width, scale=width**-0.5) for _ in range(2)]
    return adam_step(loss, weights, normal(variant.steps(256), batch, width))


def one_series(variant: Variant) -> Call:
    """The GARCH(1, 1) likelihood of a single series, and its gradient."""

    def misfit(coefficients: Array, returns: Array) -> Array:
        def forecast(variance: Array, today: Array) -> tuple[Array, Array]:
            tomorrow = coefficients[0] + coefficients[1] * today**2 + coefficients[2] * variance
            return tomorrow, jnp.log(variance) + today**2 / variance

        return variant.scan(forecast, jnp.float32(1), returns)[1].mean()

    return Call(
        jax.value_and_grad(misfit), [jnp.array([0.1, 0.1, 0.8]), normal(variant.steps(5000))]
    )
