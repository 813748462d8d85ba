"""Every path through the loops, at small sizes. compute-sanitizer runs this file."""

import jax
import numpy as np
from helpers import Bound, assert_trees_close, random


def arrays(seed):
    rng = np.random.default_rng(seed)
    shapes = [(1, 1), (333, 3), (37, 131), (3, 70_001)]
    return [random(rng, (2, *s), dtype) for s in shapes for dtype in ("u1", "f2", "f4")]


def program(ops, arrays):
    results = []
    for x, y in arrays:
        rows = x[:, 0] > y[:, 0]
        results += [ops.select(x > y, x, y), ops.select(rows, y[0], x + x, reuse="y")]
        results += [ops.clip(x, y[:, :1], y[0]), ops.clip(x, 1, y)]
        if x.dtype != "u1":
            loss = jax.vmap(
                jax.value_and_grad(lambda x: ops.l2_loss(ops.clip(x, -1, 1), dtype="f4"))
            )
            results += [ops.reciprocal(x), ops.rsqrt_grad(x, y), loss(x)]
    large = jax.numpy.resize(arrays[0][0], (2100, 8200))  # Several chunks to a block.
    results.append(ops.select(np.arange(2100) % 50 == 0, 7, large, reuse="y")[:, ::1000])
    return results


def compiled(implementation, **options):
    return jax.jit(lambda arrays: program(Bound(implementation), arrays), **options)


def check(actual, expected):
    assert_trees_close(actual, expected, rtol=2e-3)


if __name__ == "__main__":
    on_cpu = jax.device_put(arrays(0), jax.devices("cpu")[0])
    check(compiled("cuda")(arrays(0)), compiled("xla")(on_cpu))
    print("workload passed")
