"""GPT-2 in Flax NNX, from a Hugging Face checkpoint, with a LoRA adapter on each dense layer."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

Weights = Mapping[str, np.ndarray]

RANK = 8


def _under(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}


class Affine(nnx.Module):
    def __init__(self, weights: Weights) -> None:
        self.weight = nnx.Param(jnp.asarray(weights["weight"]))
        self.bias = nnx.Param(jnp.asarray(weights["bias"]))


class LayerNorm(Affine):
    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x, epsilon=1e-5) * self.weight[...] + self.bias[...]


class Dense(Affine):
    def __init__(self, weights: Weights, rngs: nnx.Rngs) -> None:
        super().__init__(weights)
        inputs, outputs = self.weight.shape
        self.adapter = nnx.LoRA(inputs, RANK, outputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x @ self.weight[...] + self.bias[...] + self.adapter(x)


class Block(nnx.Module):
    def __init__(self, heads: int, weights: Weights, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.norm1, self.norm2 = (LayerNorm(_under(f"ln_{i}.", weights)) for i in (1, 2))
        names = "attn.c_attn.", "attn.c_proj.", "mlp.c_fc.", "mlp.c_proj."
        self.qkv, self.out, self.up, self.down = (Dense(_under(x, weights), rngs) for x in names)

    def __call__(self, x: jax.Array) -> jax.Array:
        parts = jnp.split(self.qkv(self.norm1(x)), 3, axis=-1)
        q, k, v = (part.reshape(*x.shape[:2], self.heads, -1) for part in parts)
        x += self.out(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.norm2(x))))


class GPT2(nnx.Module):
    def __init__(self, config: Mapping[str, Any], weights: Weights, rngs: nnx.Rngs) -> None:
        weights = _under("transformer.", weights) or weights
        self.tokens = nnx.Param(jnp.asarray(weights["wte.weight"]))
        self.positions = nnx.Param(jnp.asarray(weights["wpe.weight"]))
        layers = (_under(f"h.{i}.", weights) for i in range(config["n_layer"]))
        self.blocks = nnx.Sequential(*(Block(config["n_head"], own, rngs) for own in layers))
        self.norm = LayerNorm(_under("ln_f.", weights))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.tokens[...][tokens] + self.positions[...][: tokens.shape[1]]
        return self.norm(self.blocks(x)) @ self.tokens[...].T
