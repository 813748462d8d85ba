"""Loops beside kernels that were written for them, in CUDA and in Numba."""

import functools
import pathlib
from collections.abc import Callable
from typing import Any

import cupy
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numba import cuda
from programs import simulations, solvers
from programs.parts import normal
from programs.variants import Call, Variant

from peers import in_numba, tableau
from peers.runners import Runner, in_jax, repeating

BY_HAND, NUMBA = "hand-written CUDA", "Numba"
_BLOCKS = 32, 64, 128, 256


def _by_hand(name: str) -> Any:
    def initialiser(numbers: Any) -> str:
        return str(numbers.tolist()).replace("[", "{").replace("]", "}")

    source = (
        f"#define TSIT5_STAGES {initialiser(tableau.STAGES)}\n"
        f"#define TSIT5_ERROR {initialiser(tableau.ERROR)}\n"
    ) + pathlib.Path(__file__).with_name("by_hand.cu").read_text()
    return cupy.RawKernel(source, name, options=("--use_fast_math",))


def _beside_kernels(name: str, call: Call, rows: int) -> dict[str, Runner]:
    """Each kernel runs with several sizes of block, of which the best counts."""
    arrays = [cupy.asarray(np.asarray(x)) for x in call.arguments]
    shape = tuple(n for n in jax.eval_shape(call.function, *call.arguments).shape if n > 1)
    by_hand, runners = _by_hand(name), in_jax(call)

    def runner(launch: Callable[[], Any], result: Any) -> Runner:
        return Runner(repeating(launch, cupy.cuda.Device().synchronize), result.get)

    for threads in _BLOCKS:
        blocks, results = -(-rows // threads), [cupy.zeros(shape, np.float32) for _ in range(2)]
        launch = functools.partial(
            by_hand, (blocks,), (threads,), (*arrays, results[0], np.int32(rows))
        )
        runners[f"{BY_HAND}/{threads}"] = runner(launch, results[0])
        views = [cuda.as_cuda_array(x, sync=False) for x in (*arrays, results[1])]
        launch = functools.partial(getattr(in_numba, name)[blocks, threads], *views, rows)
        runners[f"{NUMBA}/{threads}"] = runner(launch, results[1])
    return runners


def ensemble() -> dict[str, Runner]:
    call = simulations.ensemble(Variant())
    return _beside_kernels("ensemble", call, len(call.arguments[0]))


def adaptive_ensemble() -> dict[str, Runner]:
    call = solvers.adaptive_ensemble(Variant())
    return _beside_kernels("adaptive_ensemble", call, len(call.arguments[0]))


def gated_scan() -> dict[str, Runner]:
    """The forward scan of a layer of `gated-recurrence`."""

    def states(kept: Array, added: Array) -> Array:
        def advance(state: Array, item: Any) -> tuple[Array, Array]:
            return (item[0] * state + item[1],) * 2

        return lax.scan(advance, jnp.zeros(512), (kept, added))[1]

    arguments = [jax.nn.sigmoid(normal(16, 1024, 512)), normal(16, 1024, 512)]
    return _beside_kernels("gated_scan", Call(jax.vmap(states), arguments), 16 * 512)
