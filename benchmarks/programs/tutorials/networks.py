"""Small networks in training, by optax, Flax's Linen and Equinox."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from flax import linen
from jax import Array, lax, random

from programs import parts
from programs.parts import Program, minimising, normal, repeated


def meta_learning(tiny: bool) -> Program:
    """MAML on sine waves: the loss is that of each task after a step on its own points."""
    tasks, width = (2, 4) if tiny else (32, 40)

    def misfit(layers: Any, x: Array, phase: Array) -> Array:
        return ((parts.mlp(layers, x) - jnp.sin(x + phase)) ** 2).mean()

    def adapted_misfit(layers: Any, x: Array, phase: Array) -> Array:
        slopes = jax.grad(misfit)(layers, x[:10], phase)
        return misfit(jax.tree.map(lambda p, g: p - 0.01 * g, layers, slopes), x[10:], phase)

    def loss(layers: Any, batch: Any) -> Array:
        return jax.vmap(adapted_misfit, (None, 0, 0))(layers, *batch).mean()

    batch = normal(tasks, 20, 1), normal(tasks)
    program = minimising(loss, parts.new_mlp(1, width, width, 1), optax.adam(1e-3), batch)
    return repeated(program, 2 if tiny else 20)


class _Autoencoder(linen.Module):
    width: int

    @linen.compact
    def __call__(self, pixels: Array, noise: Array) -> Array:
        hidden = linen.relu(linen.Dense(self.width)(pixels))
        mean, log_variance = (linen.Dense(noise.shape[-1])(hidden) for _ in range(2))
        code = mean + jnp.exp(log_variance / 2) * noise
        logits = linen.Dense(pixels.shape[-1])(linen.relu(linen.Dense(self.width)(code)))
        divergence = (jnp.exp(log_variance) + mean**2 - 1 - log_variance).sum(-1) / 2
        return (optax.sigmoid_binary_cross_entropy(logits, pixels).sum(-1) + divergence).mean()


def autoencoder(tiny: bool) -> Program:
    """A variational autoencoder for images of 784 pixels, a step for each call."""
    rows, model = 4 if tiny else 128, _Autoencoder(8 if tiny else 500)
    batch = (normal(rows, 784) > 0).astype(jnp.float32), normal(rows, 20)
    params = jax.jit(model.init)(random.key(0), *batch)
    return minimising(lambda p, batch: model.apply(p, *batch), params, optax.adam(1e-3), batch)


class _Classifier(linen.Module):
    width: int

    @linen.compact
    def __call__(self, x: Array) -> Array:
        for features in self.width, 2 * self.width:
            x = linen.avg_pool(linen.relu(linen.Conv(features, (3, 3))(x)), (2, 2), (2, 2))
        return linen.Dense(10)(linen.relu(linen.Dense(8 * self.width)(x.reshape(len(x), -1))))


def classifier(tiny: bool) -> Program:
    """Two convolutions and two dense layers on images of digits, a step for each call."""
    rows, model = 2 if tiny else 128, _Classifier(2 if tiny else 32)
    batch = normal(rows, 28, 28, 1), parts.labels(10, rows)

    def loss(params: Any, batch: Any) -> Array:
        logits = model.apply(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    params = jax.jit(model.init)(random.key(0), batch[0])
    return minimising(loss, params, optax.sgd(0.005, momentum=0.9), batch)


def wide_recurrence(tiny: bool) -> Program:
    """An LSTM too wide for a kernel, which predicts a sequence's mean."""
    rows, length, width = (2, 3, 8) if tiny else (64, 64, 512)
    keys = random.split(random.key(0))
    model = eqx.nn.LSTMCell(32, width, key=keys[0]), eqx.nn.Linear(width, 32, key=keys[1])

    def loss(model: Any, sequences: Array) -> Array:
        def predict(sequence: Array) -> Array:
            start = jnp.zeros(width), jnp.zeros(width)
            (last, _), _ = lax.scan(lambda state, x: (model[0](x, state), None), start, sequence)
            return model[1](last)

        return ((jax.vmap(predict)(sequences) - sequences.mean(1)) ** 2).mean()

    return minimising(loss, model, optax.adam(1e-4), normal(rows, length, 32))
