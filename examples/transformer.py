"""Teaches a small transformer to count, with and without `fuse` around the optimiser's update."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from comparison import time_both
from jax import lax

import jax_cwise as cwise

STEPS, BATCH, LENGTH, TOKENS, WIDTH, LAYERS = 60, 8, 16, 32, 64, 4


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(TOKENS, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(jnp.arange(LENGTH)[None])
        for _ in range(LAYERS):
            attention = nn.MultiHeadAttention(num_heads=4)
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(TOKENS)(nn.LayerNorm()(x))


optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))


def apply(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state


fused_apply = cwise.fuse(apply, reuse=("params", "state"))


def loss(params: Any, tokens: jax.Array) -> jax.Array:
    logits: Any = Transformer().apply(params, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@functools.partial(jax.jit, static_argnums=0)
def train(apply: Callable[..., Any], params: Any, batches: jax.Array) -> jax.Array:
    def step(carry: Any, tokens: jax.Array) -> Any:
        value, grads = jax.value_and_grad(loss)(carry[0], tokens)
        return apply(*carry, grads), value

    return lax.scan(step, (params, optimizer.init(params)), batches)[1]


def main() -> None:
    starts = np.random.default_rng(0).integers(TOKENS, size=(STEPS, BATCH, 1))
    batches = jnp.asarray((starts + np.arange(LENGTH + 1)) % TOKENS)
    params = jax.jit(Transformer().init)(jax.random.key(0), batches[0, :, :-1])
    print(fused_apply.explain(params, jax.eval_shape(optimizer.init, params), params))

    programs: dict[str, Any] = {"fuse": fused_apply, "plain JAX": apply}
    losses, plain_losses = time_both(
        {name: functools.partial(train, f, params, batches) for name, f in programs.items()}, STEPS
    )
    print(f"Loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    assert losses[-1] < losses[0] / 10
    np.testing.assert_allclose(losses, plain_losses, atol=0.01)
    print("The losses match plain JAX's")


if __name__ == "__main__":
    main()
