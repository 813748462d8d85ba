"""A residual network of dense layers, in Flax NNX and in Equinox."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from programs import parts
from programs.parts import Function, Program, Wrap


def _sizes(tiny: bool) -> tuple[int, int, Any]:
    width, depth, rows = (8, 2, 4) if tiny else (512, 12, 256)
    return width, depth, (parts.normal(rows, width), parts.labels(width, rows))


def _cross_entropy(logits: Array, wanted: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, wanted).mean()


def flax_nnx(tiny: bool) -> Program:
    from flax import nnx  # It often cannot be imported on the newest JAX.

    class Block(nnx.Module):
        def __init__(self, width: int, rngs: nnx.Rngs) -> None:
            self.dense = nnx.Linear(width, width, rngs=rngs)
            self.norm = nnx.BatchNorm(width, rngs=rngs)
            self.dropout = nnx.Dropout(0.1, rngs=rngs)

        def __call__(self, x: Array) -> Array:
            return x + self.dropout(nnx.relu(self.norm(self.dense(x))))

    """The step passes NNX's state and not its objects, which is how Flax advises to be fast."""
    width, depth, batch = _sizes(tiny)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(Block(width, rngs) for _ in range(depth)))
    graph, state = nnx.split((model, nnx.Optimizer(model, parts.clipped_adamw(), wrt=nnx.Param)))

    def update(model: Any, optimizer: Any, grads: Any) -> None:
        optimizer.update(model, grads)

    def train(update: Function, objects: Any, batch: Any) -> Array:
        model, optimizer = objects
        loss, grads = nnx.value_and_grad(lambda m: _cross_entropy(m(batch[0]), batch[1]))(model)
        update(model, optimizer, grads)
        return loss

    def make_step(wrap: Wrap) -> Function:
        wrapped = wrap(update)

        def step(state: Any, batch: Any) -> tuple[Any, Array]:
            objects = nnx.merge(graph, state)
            loss = train(wrapped, objects, batch)
            return nnx.state(objects), loss

        return step

    def with_objects() -> tuple[Function, Any]:
        jitted = nnx.jit(lambda objects, batch: train(update, objects, batch), donate_argnums=0)
        objects = nnx.merge(graph, jax.tree.map(jnp.copy, state))
        return lambda objects, batch: (objects, jitted(objects, batch)), objects

    return Program(make_step, state, batch, in_its_framework=with_objects)


def equinox(tiny: bool) -> Program:
    width, depth, batch = _sizes(tiny)
    blocks = [
        eqx.nn.Sequential([eqx.nn.LayerNorm(width), eqx.nn.MLP(width, width, width, 1, key=key)])
        for key in jax.random.split(jax.random.key(0), depth)
    ]
    params, rest = eqx.partition(blocks, eqx.is_array)

    def loss(params: Any, batch: Any) -> Array:
        x, wanted = batch
        for block in eqx.combine(params, rest):
            x = x + jax.vmap(block)(x)
        return _cross_entropy(x, wanted)

    return parts.minimising(loss, params, parts.clipped_adamw(), batch)
