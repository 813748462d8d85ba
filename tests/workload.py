"""Every path through the kernels, at small sizes. The sanitizers run this file."""

import contextlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
from helpers import Bound, assert_trees_close, random

import jax_cwise as cwise


def arrays(seed):
    rng = np.random.default_rng(seed)
    kinds = [((333, 3), "u1"), ((37, 131), "u1"), ((37, 131), "f2"), ((3, 70_001), "f4")]
    return [tuple(random(rng, (2, *shape), dtype)) for shape, dtype in kinds]


def simulate(start):
    """A loop with streams, a history, arrays of a thread's own, random bits and a sum over rows."""

    def row(x, key):
        def step(state, item):
            (x, history), (i, key) = state, item
            noise = jax.random.uniform(key, (20,))
            x = x / 2 + noise[i + 9] + noise[:3].at[i - 1].add(x)[i % 4] + history[i - 2]
            return (x, history.at[i].set(x)), x

        return jax.lax.scan(step, (x, jnp.ones(17)), (jnp.arange(19), jax.random.split(key, 19)))

    (last, history), path = jax.vmap(row)(start, jax.random.split(jax.random.key(0), len(start)))
    return last, history, jax.lax.scan(lambda c, x: (c + x.sum(), c), 0.0, path.T)


def blur(x):
    """Loops for a block and for part of a warp, which stop at different times."""

    def row(x):
        def step(state):
            x, history, count = state
            x = (
                x + jnp.roll(x, 1) + history[count - 1, ::-1] + x[:12].reshape(3, 4).sum(0).max()
            ) / 4
            return x, history.at[count].set(x), count + 1

        start = x, jnp.zeros((4, len(x))), 0
        return jax.lax.while_loop(lambda state: state[2] < jnp.where(x[0] > 0, 3, 2), step, start)

    return jax.vmap(row)(x), jax.vmap(row)(jnp.tile(x, (500, 1))[:, :30])


def program(ops, arrays):
    results = []
    for x, y in arrays:
        rows = x[:, 0] > y[:, 0]
        results += [ops.select(x > y, x, y), ops.select(rows, y[0], x + x, reuse="y")]
        results += [ops.clip(x, y[:, :1], y[0]), ops.clip(x, 1, y)]
        x16, y16 = (z.ravel()[:960].reshape(15, 64) for z in (x, y))
        results += [ops.clip(x16, y16[0], y16[1]), ops.clip(x16, y16[:, :1], y16[:, 1:2])]
        if x.dtype != "u1":
            loss = jax.vmap(
                jax.value_and_grad(lambda x: ops.l2_loss(ops.clip(x, -1, 1), dtype="f4"))
            )
            results += [ops.reciprocal(x), ops.rsqrt_grad(x, y), loss(x)]

    xs, ys = ([x[:3] for x in column] for column in zip(*arrays, strict=True))
    floats = [x for x in xs if x.dtype != "u1"]
    results += [ops.tree.select(np.array([True, False, True]), xs, ys, reuse="y")]
    results += [ops.tree.clip(xs, 0, 1), ops.tree.clip_by_global_norm(floats, 100.0, reuse="tree")]
    results += [jax.vmap(ops.tree.all_finite)(floats), ops.tree.norm(floats, per_leaf=True)]

    def normalise(tree):
        return [x / (1 + abs(x).max()) for x in tree], [(x > 0).sum() for x in tree]

    def factored(tree, histories, i):
        tree = [x * x.max(0, keepdims=True) + x.min(1, keepdims=True) for x in tree]
        top = jnp.stack([x.max() for x in tree]).max()
        return [h.at[i].set(h[i - 1] + x / top) for h, x in zip(histories, tree, strict=True)]

    matrices = [x.astype("f4") for x in (*floats, floats[1][:, :4000].T, floats[1][:, 1:])]
    histories = [jnp.stack([x, -x]) for x in matrices]
    fused = cwise.fuse(factored, implementation=ops.implementation)
    results += [fused(matrices, histories, jnp.int32(1))]

    def on_packed(packed):
        a, b = packed.unpack()
        return cwise.pack(([x - y / 8 for x, y in zip(a, b, strict=True)], [x[::-1] for x in b]))

    small = [x[0, : 3 + i] for i, x in enumerate(xs * 2)]
    fused = cwise.fuse(on_packed, implementation=ops.implementation)
    floating = [x for x in small if x.dtype != "u1"] + [floats[1][0, :size] for size in (8, 4, 7)]
    results += [cwise.pack(small * 2).unpack(), fused(cwise.pack((floating, floating))).unpack()]

    results += [cwise.fuse(simulate, implementation=ops.implementation)(floats[0].astype("f4")[0])]
    results += [cwise.fuse(blur, implementation=ops.implementation)(floats[0].astype("f4"))]

    twins = [x[i].astype("f4") for x in floats for i in range(3)]
    return [*results, cwise.fuse(normalise, reuse="tree", implementation=ops.implementation)(twins)]


def compiled(implementation, **options):
    return jax.jit(lambda arrays: program(Bound(implementation), arrays), **options)


def check(actual, expected):
    assert_trees_close(actual, expected, rtol=2e-3)


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        if "--emulated" in sys.argv:
            import emulator

            stack.enter_context(emulator.cpu_as_gpu())
        jax.block_until_ready(compiled("cuda")(arrays(0)))
    print("workload ran")
