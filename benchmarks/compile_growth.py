"""How compile time grows with the leaves. It compiles for an H100, which need not be there."""

import argparse
import concurrent.futures
import multiprocessing
import os
import pathlib
import sys
import time
from typing import Any

import jax
import optax
from models import update_by
from pages import table

import jax_cwise as cwise

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests"))  # For `gpu_compiler`.
os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
os.environ["CUDA_CACHE_DISABLE"] = "1"
jax.config.update("jax_enable_compilation_cache", False)

ADAM = optax.adam(1e-3)


def _average(average: Any, params: Any) -> Any:
    return optax.incremental_update(params, average, 0.01)


def _adam(state: Any, grads: Any) -> Any:
    return update_by(ADAM)(*state, grads)


def _packed_adam(state: cwise.Packed, grads: cwise.Packed) -> cwise.Packed:
    return cwise.pack(_adam(state.unpack(), grads.unpack()))


def _steps(leaves: int) -> dict[str, tuple[Any, ...]]:
    """Each has its `jit`, its function, and the types of that function's arguments."""
    tree = [jax.ShapeDtypeStruct((64 + i % 64,), "f4") for i in range(leaves)]
    state = tree, jax.eval_shape(ADAM.init, tree)
    packs = [jax.eval_shape(cwise.pack, x) for x in (state, tree)]
    return {
        "A moving average": (cwise.jit, _average, tree, tree),
        "Adam": (cwise.jit, _adam, state, tree),
        "Adam, packed": (cwise.jit, _packed_adam, *packs),
        "`jax.jit`, only returning Adam's state": (jax.jit, lambda state: state, state),
    }


def _seconds(name: str, leaves: int) -> float:
    from gpu_compiler import placed

    jit, step, *types = _steps(leaves)[name]
    arguments = placed(types)
    start = time.perf_counter()
    jit(step, donate_argnums=0).lower(*arguments).compile()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("leaves", nargs="*", type=int, default=[1000, 10_000])
    counts = parser.parse_args().leaves
    spawn = multiprocessing.get_context("spawn")
    # One at a time, each in a new process.
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        rows = [
            [name, *(f"{pool.submit(_seconds, name, count).result():.1f}" for count in counts)]
            for name in _steps(1)
        ]
    print(table(["Step", *(f"{count:,} leaves, s" for count in counts)], rows))


if __name__ == "__main__":
    main()
