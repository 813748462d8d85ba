"""Programs that between them call every released FFI target, and their stored exports.

Run as a script, with a released package installed, this writes that release's archive.
"""

import itertools
import pathlib
import re
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
from helpers import GRAD_OPS, Bound, random
from jax import export, lax

import jax_cwise as cwise

DATA = pathlib.Path(__file__).parent / "data"
STATIC_SHAPE = (12, 3001)


def arrays(ops, x, y):
    results = [ops.reciprocal(x), *(getattr(ops, name)(x, y) for name in GRAD_OPS)]
    results += [ops.clip(x, y[:, :1], y[0]), ops.select(x > y, x, 0), jax.vmap(ops.l2_loss)(x)]
    return [*results, ops.select(x[:, 0] > 0, x[0], 2 * y, reuse="y")]


def trees(ops, x, y):
    tree = [x, y[0], y.astype("bfloat16")]
    results = [ops.tree.norm(tree, per_leaf=True), ops.tree.all_finite(tree)]
    return [*results, ops.tree.clip(tree, -1, 1), ops.tree.clip_by_global_norm(tree, 2.0)]


def gradients(ops, x, y):
    def loss(tree, bound):
        scaled, _ = ops.tree.clip_by_global_norm(ops.tree.clip(tree, -1, bound), 2.0)
        return sum(ops.tree.norm([ops.tanh_grad(z, z + 1) for z in scaled], per_leaf=True))

    return jax.grad(loss, (0, 1))([x, y], jnp.float32(1.5))


def fused(ops, x, y):
    def f(tree, gain):
        scaled = [z * gain / abs(z).max() + i for i, z in enumerate(tree)]
        return scaled, [(z > 0).sum() for z in tree], [z.astype("bfloat16") for z in scaled]

    return ops.fuse(f, reuse="tree")([x + 1, y[0], y.T], y[0, 0])


def patterned(ops, x, y):
    """Broadcasts, totals over some axes, rows of a history, and a kernel for scalars."""

    def f(tree, row):
        norm = jnp.sqrt(sum(jnp.sum(z * z) for z in tree))
        centred = [z / norm - z.mean(0) * z.max(1, keepdims=True) for z in tree]
        return centred, [z.at[row].set(2 * z[row - 1]) for z in tree]

    return ops.fuse(f)([x, y, x[:5, :7]], (y[0, 0] > 0).astype("i4") + 1)


def packed(ops, x, y):
    def f(state):
        return cwise.pack([z / 2 + z.max() for z in state.unpack()])

    leaves = [z[i, : 3 + 100 * i] for z in (x, y) for i in range(4)]
    return ops.fuse(f, reuse="state")(cwise.pack(leaves)).unpack()


def looped(ops, x, y):
    """Loops with a thread or a team for each row, sums over rows, draws, and rows that stop."""

    def smoothed(rate, xs):
        return lax.scan(lambda level, x: (jnp.tanh(rate * level + x),) * 2, xs[0], xs)[1].sum()

    def layers(state, weights):
        return lax.fori_loop(0, 5, lambda _, state: jnp.tanh(state @ weights), state)

    def doublings(start):
        def step(state):
            size, count = state
            return jnp.where(size < 50, 2 * size, size), count + 1

        return lax.while_loop(lambda state: (state[0] < 50).any(), step, (start, 0))

    def walk(key, start):
        def step(place, key):
            return place + jax.random.uniform(key, start.shape), None

        return lax.scan(step, start, jax.random.split(key, 4))[0]

    def f(x, y):
        gradients = jax.grad(smoothed, (0, 1))(y[0, 0], x)
        wide = layers(x[:, :48], y.ravel()[: 48 * 48].reshape(48, 48) / 8)
        return gradients, wide, doublings(abs(y[0]) + 1), walk(jax.random.key(0), x[0])

    with jax.default_matmul_precision("highest"):
        return ops.fuse(f)(x, y)


OF_ANY_SHAPE = {f.__name__: f for f in (arrays, trees, gradients, fused)}
WITHOUT_LOOPS = OF_ANY_SHAPE | {f.__name__: f for f in (patterned, packed)}
PROGRAMS = WITHOUT_LOOPS | {"looped": looped}


def program(name, implementation):
    return jax.jit(lambda x, y: jax.tree.leaves(PROGRAMS[name](Bound(implementation), x, y)))


def shapes_for(name):
    return [(5, 3), (3, 40_001)] if name in OF_ANY_SHAPE else [STATIC_SHAPE]


def arguments(shape):
    return random(np.random.default_rng(0), (2, *shape), "f4")


def targets_in(exported):
    return set(re.findall(r"custom_call @(jax_cwise_\w+)", exported.mlir_module()))


def write_archive():
    from jax_cwise._compiler.cuda import nvrtc
    from jax_cwise._core import cost, native

    jax.config.update("jax_traceback_in_locations_limit", 0)  # Or it holds this machine's paths.
    files = {f"headers/{name}": text for name, text in native.kernels().headers.items()}
    compile_source, numbers = nvrtc.compile_source, itertools.count()

    def keep(source, capability):
        image, number = compile_source(source, capability), next(numbers)
        files.update({f"generated/{number}.cu": source, f"generated/{number}.ptx": image.code})
        return image

    nvrtc.compile_source = keep
    cost.most_bytes_to_pack = lambda: cost.MOST_PACKED_BYTES
    allow = export.DisabledSafetyCheck
    checks = [allow.custom_call(native.target_name(op)) for op in native.kernels().handlers]
    for name in PROGRAMS:
        shape = export.symbolic_shape("rows, cols") if name in OF_ANY_SHAPE else STATIC_SHAPE
        x = jax.ShapeDtypeStruct(shape, "f4")
        exporter = export.export(program(name, "cuda"), platforms=["cuda"], disabled_checks=checks)
        files[f"{name}.jaxexport"] = bytes(exporter(x, x).serialize())
    path = DATA / f"exports_{cwise.__version__}.zip"
    with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)


if __name__ == "__main__":
    write_archive()
