"""How compile time grows with the leaves. It compiles for an H100, which need not be there."""

import argparse
import functools
import os
import pathlib
import sys
from collections.abc import Callable
from typing import Any

import jax
import timing
from models import ADAM, adam, moving_average, packed_adam
from pages import table
from workers import Crew

import jax_cwise as cwise

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests"))  # For `gpu_compiler`.
os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")


def _steps(leaves: int) -> dict[str, tuple[Any, ...]]:
    """Each has its `jit`, its function, and the types of that function's arguments."""
    tree = [jax.ShapeDtypeStruct((64 + i % 64,), "f4") for i in range(leaves)]
    state = tree, jax.eval_shape(ADAM.init, tree)
    packs = [jax.eval_shape(cwise.pack, x) for x in (state, tree)]
    return {
        "A moving average": (cwise.jit, moving_average, tree, tree),
        "Adam": (cwise.jit, adam, state, tree),
        "Adam, packed": (cwise.jit, packed_adam, *packs),
        "`jax.jit`, only returning Adam's state": (jax.jit, lambda state: state, state),
    }


def _prepare(name: str, leaves: int) -> Callable[[], float]:
    from gpu_compiler import placed

    jit, step, *types = _steps(leaves)[name]
    arguments = placed(types)
    return lambda: timing.first_call(jit(step, donate_argnums=0), arguments)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("leaves", nargs="*", type=int, default=[1000, 10_000])
    counts = parser.parse_args().leaves
    names, crew = list(_steps(1)), Crew()
    jobs = {f"{x}/{n}": functools.partial(_prepare, x, n) for x in names for n in counts}
    seconds = dict(crew.run(jobs))
    crew.exit_if_any_failed()
    rows = ([x, *(f"{seconds[f'{x}/{n}']:.1f}" for n in counts)] for x in names)
    print(table(["Step", *(f"{count:,} leaves, s" for count in counts)], rows))


if __name__ == "__main__":
    main()
