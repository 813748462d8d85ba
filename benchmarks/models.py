"""The pytrees that the benchmark runs on."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_cwise as cwise

Shapes = list[tuple[int, ...]]

ADAM = optax.adam(1e-3)
CLIP_ADAM = optax.chain(optax.clip_by_global_norm(1.0), ADAM)


def _gpt2_small(d: int = 768) -> Shapes:
    block = [(d, 3 * d), (d, d), (d, 4 * d), (4 * d, d), (3 * d,), (4 * d,), *[(d,)] * 6]
    return [(50257, d), (1024, d), (d,), (d,), *block * 12]


def _resnet50() -> Shapes:
    def conv_and_norm(size: int, before: int, after: int) -> Shapes:
        return [(size, size, before, after), (after,), (after,)]

    shapes, channels = conv_and_norm(7, 3, 64), 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        shapes += conv_and_norm(1, channels, 4 * width)  # The stage's projection.
        for _ in range(blocks):
            shapes += conv_and_norm(1, channels, width) + conv_and_norm(3, width, width)
            shapes += conv_and_norm(1, width, 4 * width)
            channels = 4 * width
    return [*shapes, (2048, 1000), (1000,)]


MODELS: dict[str, Shapes] = {
    "GPT-2": _gpt2_small(),
    "ResNet-50": _resnet50(),
    "LoRA": [(4096, 16), (16, 4096), (16, 1024), (11008, 16)] * 112,
}
OTHERS: dict[str, Shapes] = {
    "four huge leaves": [(8192, 4096), (4096, 8192), (32000, 1024), (2**25,)]
}


def _draw(rng: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    values: Any = rng.standard_normal(min(math.prod(shape), 2**16 + 1), np.float32)
    values = values > 0 if dtype == "bool" else abs(20 * values) if "int" in dtype else values
    return np.resize(values.astype(jnp.dtype(dtype)), shape)


@functools.lru_cache(maxsize=8)
def parameters(model: str, dtype: str = "float32", seed: int = 0) -> list[jax.Array]:
    rng = np.random.default_rng(seed)
    return jax.device_put([_draw(rng, shape, dtype) for shape in (MODELS | OTHERS)[model]])


@functools.lru_cache(maxsize=4)
def environment(rows: tuple[int, ...], seed: int) -> list[jax.Array]:
    """80 leaves: four maps, two keys, and vectors of 1 to 200 values in mixed dtypes."""
    rng = np.random.default_rng(seed)
    kinds = [((9, 48, 48), dtype) for dtype in ("int32", "int32", "uint8", "bool")]
    sizes = np.geomspace(1, 200, 74).round().astype(int).tolist()
    dtypes = ["float32", "int32", "bool", "uint8"]
    vectors = [((size,), dtypes[i % 4]) for i, size in enumerate(sizes)]
    arrays = [_draw(rng, rows + shape, dtype) for shape, dtype in [*kinds, *vectors]]
    keys = [jax.random.split(jax.random.key(2 * seed + i), rows) for i in range(2)]
    return [*jax.device_put(arrays), *keys]


def update_by(optimizer: Any) -> Callable[..., tuple[Any, Any]]:
    def update(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return update


def moving_average(average: Any, params: Any) -> tuple[Any]:
    return (optax.incremental_update(params, average, 0.01),)


def adam(state: Any, grads: Any) -> Any:
    return update_by(ADAM)(*state, grads)


def packed_adam(state: cwise.Packed, grads: cwise.Packed) -> cwise.Packed:
    return cwise.pack(adam(state.unpack(), grads.unpack()))
