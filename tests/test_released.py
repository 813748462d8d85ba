"""What users wrote and stored with a released version keeps working."""

import dataclasses
import inspect
import operator
import zipfile

import jax
import pytest
import released
from helpers import assert_trees_close
from jax import export

import jax_cwise as cwise

TARGETS = (
    "all_finite clip clip_tangent dot fuse l2_loss norm over_norm product reciprocal "
    "reciprocal_grad rsqrt_grad scale select sigmoid_grad sqrt_grad sum tanh_grad"
)
EXPORTED = {
    "0.1.0": released.OF_ANY_SHAPE,
    "0.2.0": released.WITHOUT_LOOPS,
    "0.3.0": released.PROGRAMS,
}


def archive_of(version):
    return zipfile.Path(released.DATA / f"exports_{version}.zip")


def load(version, name):
    stored = (archive_of(version) / f"{name}.jaxexport").read_bytes()
    return export.deserialize(bytearray(stored))


def in_the_emulator(exported, archive):
    import emulator

    headers = {file.name: file.read_text() for file in (archive / "headers").iterdir()}
    for file in (archive / "generated").iterdir():
        if file.suffix == ".ptx":
            source = (file.parent / f"{file.stem}.cu").read_text()
            emulator.substitute_image(file.read_bytes(), source, headers)
    return dataclasses.replace(exported, platforms=("cpu",))


@pytest.mark.parametrize("version", EXPORTED)
def test_the_stored_programs_cover_every_released_target(version):
    found = set().union(*(released.targets_in(load(version, name)) for name in EXPORTED[version]))
    assert found == {f"jax_cwise_{name}_v1" for name in TARGETS.split()}


def test_the_stored_loops_are_kernels():
    text = load("0.3.0", "looped").mlir_module()
    assert text.count("custom_call @jax_cwise_fuse_v1") >= 6 and "stablehlo.while" not in text


@pytest.mark.cuda
@pytest.mark.parametrize(
    "version, name, shape",
    [
        (version, name, shape)
        for version, names in EXPORTED.items()
        for name in names
        for shape in released.shapes_for(name)
    ],
    ids=str,
)
def test_a_stored_program_runs(standard_promotion, version, name, shape):
    exported = load(version, name)
    if jax.default_backend() != "gpu":
        exported = in_the_emulator(exported, archive_of(version))
    args = released.arguments(shape)
    actual, expected = exported.call(*args), released.program(name, "xla")(*args)
    for a, b in zip(actual, expected, strict=True):
        assert_trees_close(a, b, rtol=1e-2 if a.dtype == "bfloat16" else 1e-3, atol=1e-5)


REUSING = "implementation=None, reuse=None"
REDUCING = "(tree, *, per_leaf=False, axis_name=None, implementation=None)"
SIGNATURES = {
    "info": "()",
    "fuse": "(fn=None, *, reuse=(), implementation=None)",
    "l2_loss": "(x, *, dtype=None, implementation=None)",
    "clip": f"(x, min=None, max=None, *, {REUSING})",
    "tree.clip": f"(tree, min=None, max=None, *, {REUSING})",
    "tree.clip_by_global_norm": f"(tree, max_norm, *, axis_name=None, {REUSING})",
    "optax.clip_by_global_norm": "(max_norm, *, axis_name=None, implementation=None)",
    **dict.fromkeys(["reciprocal", "inv"], f"(x, *, {REUSING})"),
    **dict.fromkeys([*released.GRAD_OPS, "inv_grad"], f"(y, dy, *, {REUSING})"),
    **dict.fromkeys(["select", "tree.select"], f"(cond, x, y, *, {REUSING})"),
    **dict.fromkeys(["tree.l2_loss", "tree.norm", "tree.all_finite"], REDUCING),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_released_function_keeps_its_signature(name):
    parameters = inspect.signature(operator.attrgetter(name)(cwise)).parameters.values()
    plain = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(plain) == SIGNATURES[name]


def test_released_names_stay_public():
    names = {name for name in cwise.__all__ if name not in ("tree", "optax")}
    names |= {f"{m}.{name}" for m in ("tree", "optax") for name in getattr(cwise, m).__all__}
    assert names >= set(SIGNATURES)


def test_released_results_keep_their_attributes():
    assert {"implementation", "reason", "details"} <= set(vars(cwise.info()))
    assert isinstance(cwise.fuse(abs).explain(1.0), str)
