"""jax.export, and the persistent compilation cache."""

import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from helpers import Bound, assert_trees_close, kernels_in, random
from jax import export
from jax.sharding import PartitionSpec as P
from meshes import make_mesh, put

PLATFORMS = ["cpu", "cuda", "rocm", "tpu"]


def program(implementation):
    ops = Bound(implementation)

    @jax.jit
    def f(x, w):
        y = ops.select(x[:, 0] > 0, ops.clip(x, -1, w), ops.sigmoid_grad(ops.reciprocal(x), x))
        (y, w), norm = ops.tree.clip_by_global_norm([y, w], 2.0)
        rows = jax.vmap(ops.l2_loss)(y)
        return ops.select(ops.tree.all_finite(y), norm * rows.sum() + w.sum(), 0)

    return f


def symbolic_arguments():
    rows, cols = export.symbolic_shape("rows, cols")
    return jax.ShapeDtypeStruct((rows, cols), "f4"), jax.ShapeDtypeStruct((cols,), "f4")


def check_reloaded(blob, rng):
    loaded = export.deserialize(blob)
    for rows, cols in (5, 3), (1, 1), (2, 40_001):
        args = random(rng, (rows, cols), "f4"), random(rng, cols, "f4")
        actual, expected = (
            jax.value_and_grad(f, (0, 1))(*args) for f in (loaded.call, program("xla"))
        )
        assert_trees_close(actual, expected, 1e-3, 1e-3)


def python(code, *args):
    command, tests = [sys.executable, "-c", code, *args], pathlib.Path(__file__).parents[1]
    run = subprocess.run(command, cwd=tests, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_symbolic_shapes_and_gradients_on_every_platform(rng):
    exported = export.export(program(None), platforms=PLATFORMS)(*symbolic_arguments())
    assert "jax_cwise_" not in exported.mlir_module() + exported.vjp().mlir_module()
    check_reloaded(exported.serialize(vjp_order=1), rng)


def test_the_artifact_does_not_need_the_package(tmp_path):
    path = tmp_path / "program"
    path.write_bytes(export.export(program(None))(*symbolic_arguments()).serialize())
    code = """
import sys, jax, numpy as np
sys.modules["jax_cwise"] = None
loaded = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
print(loaded.call(np.full((2, 3), 2, "f4"), np.ones(3, "f4")))
"""
    assert float(python(code, path)) == pytest.approx(
        program(None)(jnp.full((2, 3), 2.0), jnp.ones(3))
    )


def export_kernels():
    names = (
        "select clip clip_tangent sigmoid_grad reciprocal reciprocal_grad product l2_loss scale dot"
    )
    checks = [
        export.DisabledSafetyCheck.custom_call(f"jax_cwise_{name}_v1")
        for name in [*names.split(), "all_finite"]
    ]
    exporter = export.export(program("cuda"), platforms=["cuda"], disabled_checks=checks)
    return exporter(*symbolic_arguments())


@pytest.mark.kernels
def test_cuda_keeps_the_custom_calls():
    loaded = export.deserialize(export_kernels().serialize(vjp_order=1))
    assert {"select", "clip", "l2_loss", "scale"} <= set(kernels_in(loaded.mlir_module()))
    assert "clip_tangent" in kernels_in(loaded.vjp().mlir_module())


@pytest.mark.gpu
def test_exported_kernels_run(rng):
    check_reloaded(export_kernels().serialize(vjp_order=1), rng)


def test_sharded_program(rng):
    mesh = make_mesh("explicit")
    arrays = random(rng, (8, 6), "f4"), random(rng, 6, "f4")
    args = put(mesh, arrays, (P("a", None), P()))
    with jax.set_mesh(mesh):
        blob = export.export(program(None), platforms=PLATFORMS)(*args).serialize()
        actual = jax.jit(export.deserialize(blob).call)(*args)
    assert_trees_close(actual, program("xla")(*arrays))


CACHED = """
import contextlib, sys, jax, jax_cwise as cwise, numpy as np
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda event, **_: print(event))
stack = contextlib.ExitStack()
if sys.argv[2] == "cuda" and jax.default_backend() != "gpu":
    import emulator
    stack.enter_context(emulator.cpu_as_gpu())
halve = cwise.fuse(lambda t: [x / 2 for x in t], implementation=sys.argv[2])
f = jax.jit(lambda t: cwise.tree.clip_by_global_norm(halve(t), 5.0, implementation=sys.argv[2]))
print(*[x.item() for x in f([np.float32([12]), np.float32([16])])[0]])
"""


def test_a_second_process_hits_the_compilation_cache(tmp_path, implementation):
    first, second = (python(CACHED, tmp_path, implementation) for _ in range(2))
    assert "cache_misses" in first and "cache_hits" not in first
    assert "cache_hits" in second and "cache_misses" not in second
    assert first.endswith("3.0 4.0\n") and second.endswith("3.0 4.0\n")
