"""Trains a Flax model in float16 with an L2 penalty, global-norm clipping and loss scaling.

The loss scale starts too high on purpose. A step whose gradient overflows is skipped, and halves
the scale.
"""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from comparison import time_both
from jax import lax

import jax_cwise as cwise

STEPS, BATCH, FEATURES, CLASSES = 100, 128, 32, 4


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Dense(64, dtype=jnp.float16)(x)
        for _ in range(12):
            x += nn.Dense(64, dtype=jnp.float16)(nn.gelu(nn.LayerNorm(dtype=jnp.float16)(x))) / 4
        return nn.Dense(CLASSES, dtype=jnp.float16)(x).astype(jnp.float32)


class TreeOps(NamedTuple):
    l2_loss: Any
    all_finite: Any
    select: Any
    clip_by_global_norm: Any


OURS = TreeOps(
    cwise.tree.l2_loss,
    cwise.tree.all_finite,
    functools.partial(cwise.tree.select, reuse="y"),
    cwise.optax.clip_by_global_norm,
)
PLAIN = TreeOps(
    lambda tree: optax.tree.norm(tree, squared=True) / 2,
    lambda tree: jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all(),
    optax.tree.where,
    optax.clip_by_global_norm,
)


@functools.partial(jax.jit, static_argnums=0)
def train(ops: TreeOps, params: Any, inputs: jax.Array, labels: jax.Array) -> Any:
    """Returns each step's loss, and whether the step was taken."""
    optimizer = optax.chain(ops.clip_by_global_norm(1.0), optax.adam(1e-3))

    def scaled_loss(params: Any, scale: jax.Array, x: jax.Array, y: jax.Array) -> Any:
        errors = optax.softmax_cross_entropy_with_integer_labels(Classifier().apply(params, x), y)
        loss = errors.mean() + 1e-4 * ops.l2_loss(params)
        return scale * loss, loss

    def step(carry: Any, batch: Any) -> Any:
        params, state, scale = carry
        grads, loss = jax.grad(scaled_loss, has_aux=True)(params, scale, *batch)
        grads = jax.tree.map(lambda g: g / scale, grads)
        finite = ops.all_finite(grads)
        updates, new_state = optimizer.update(grads, state)
        new = optax.apply_updates(params, updates), new_state
        params, state = ops.select(finite, new, (params, state))
        return (params, state, jnp.where(finite, scale, scale / 2)), (loss, finite)

    return lax.scan(step, (params, optimizer.init(params), 2.0**22), (inputs, labels))[1]


def main() -> None:
    keys = jax.random.split(jax.random.key(0), 3)
    inputs = jax.random.normal(keys[0], (STEPS, BATCH, FEATURES))
    labels = (inputs @ jax.random.normal(keys[1], (FEATURES, CLASSES))).argmax(-1)
    params = jax.jit(Classifier().init)(keys[2], inputs[0])

    programs = {"jax_cwise": OURS, "plain JAX": PLAIN}
    (losses, taken), (plain_losses, plain_taken) = time_both(
        {
            name: functools.partial(train, ops, params, inputs, labels)
            for name, ops in programs.items()
        },
        STEPS,
    )
    print(f"Loss {losses[0]:.3f} -> {losses[-1]:.3f}, with {(~taken).sum()} steps skipped")
    assert losses[-1] < losses[0] / 2 and not taken.all()
    np.testing.assert_array_equal(taken, plain_taken)
    np.testing.assert_allclose(losses, plain_losses, atol=0.01)
    print("The losses match plain JAX's")


if __name__ == "__main__":
    main()
