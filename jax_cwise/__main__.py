"""Prints `info()`, and checks that each kind of kernel gives the right answer."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jax_cwise as cwise

X = np.linspace(1, 4, 300_003, dtype=np.float32).reshape(3, -1)
ROWS = np.array([True, False, True])
NORM = np.linalg.norm(X.astype(np.float64))

# What we compute from X, and what NumPy does.
CHECKS: dict[str, tuple[Callable[[jax.Array], Any], Any]] = {
    "reciprocal": (cwise.reciprocal, 1 / X),
    "clip's gradient": (jax.grad(lambda x: cwise.clip(x, max=2).sum()), X <= 2),
    "select": (lambda x: cwise.select(ROWS, x, 0), X * ROWS[:, None]),
    "tree.norm": (lambda x: cwise.tree.norm(list(x.reshape(33, -1))), NORM),
    "fuse": (
        lambda x: cwise.fuse(lambda rows: [r / r.max() for r in rows])(list(x)),
        X / X[:, -1:],
    ),
    "a loop": (cwise.fuse(lambda x: jax.lax.fori_loop(0, 200, lambda _, y: (x + y) / 2, 0 * x)), X),
}


def main() -> int:
    print(cwise.info())
    failures = 0
    for name, (compute, expected) in CHECKS.items():
        try:
            np.testing.assert_allclose(jax.jit(compute)(X), expected, rtol=1e-4)
        except Exception as error:
            print(f"self-check: {name} FAILED: {error}")
            failures += 1
    print(f"self-check: {len(CHECKS) - failures} of {len(CHECKS)} passed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
