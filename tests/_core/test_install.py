"""Each kind of broken install gives one message with its fix, and leaves JAX working."""

import pathlib
import subprocess
import sys
import tomllib
import types

import pytest

import jax_cwise as cwise
from jax_cwise import __main__ as command
from jax_cwise._compiler.cuda import nvrtc_library
from jax_cwise._core import native, routes

FAKE = '''
import ctypes, sys, types, jax

@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
def handler(frame):
    """Answers XLA's first call to a handler, which asks for the version of its FFI."""
    def follow(pointer, words):
        return ctypes.c_void_p.from_address(pointer + 8 * words).value
    metadata = follow(follow(frame, 1), 3)
    (ctypes.c_int * 2).from_address(metadata + 24)[:] = module.ffi_version

sys.modules["jax_cwise._kernels"] = module = types.SimpleNamespace(**{{
    "handlers": {{"reciprocal": {{"execute": jax.ffi.pycapsule(handler)}}}},
    "ffi_version": (0, 1), "cuda_version": 13000, "architectures": "80-real 90",
    "driver_version": lambda: 13000, {}
}})
'''
BROKEN_LIBRARY = """
import sys
class Finder:
    def find_spec(name, *_):
        if name == "jax_cwise._kernels":
            raise ImportError("GLIBC_9.9 not found")
sys.meta_path.insert(0, Finder)
"""
USE = """
import jax, jax_cwise as cwise
from jax_cwise._core import native
native.capability = lambda device: globals().get("GPU", 86)

def lower(f, **options):
    return jax.jit(lambda x: f(x, **options)).trace(1.0).lower(lowering_platforms=("cuda",))

assert "custom_call" not in lower(cwise.reciprocal).as_text() + lower(cwise.l2_loss).as_text()
assert jax.numpy.add(1, 1) == 2 and cwise.reciprocal(4.0) == 0.25
print(cwise.info())
lower(cwise.reciprocal, implementation="cuda")
"""


def python(*args):
    return subprocess.run([sys.executable, *args], capture_output=True, text=True)


@pytest.mark.parametrize(
    "setup, cause, fix",
    [
        ("import sys; sys.modules['jax_cwise._kernels'] = None", "without its compiled", "C++"),
        (BROKEN_LIBRARY, "failed to load (GLIBC_9.9 not found)", "from source"),
        (FAKE.format("'ffi_version': (0, 99), 'handlers': None"), "version 0.99", "Upgrade JAX"),
        (FAKE.format("'ffi_version': (0, 0)"), "no longer takes", "Upgrade jax_cwise"),
        (FAKE.format("'cuda_version': 12010, 'driver_version': lambda: 12000"), "only 12.0", "530"),
        (FAKE.format("'driver_version': lambda: 12040"), "only 12.4", "JAX_CWISE_CUDA=system"),
        (FAKE.format("'architectures': '75-real 90'"), "not cover this GPU's 86", "CUDAARCHS=86"),
        (FAKE.format("'architectures': '75', 'cuda_version': 13020"), "only PTX", "CUDAARCHS=86"),
        (FAKE.format("") + "GPU = 70", "need architecture 75 or later", "implementation='xla'"),
    ],
    ids=[
        "no-module",
        "no-load",
        "new-FFI",
        "old-FFI",
        "driver-525",
        "driver",
        "build",
        "PTX",
        "old-GPU",
    ],
)
def test_one_message_with_its_fix(setup, cause, fix):
    run = python("-c", setup + USE)
    (warning,) = (line for line in run.stderr.splitlines() if "UserWarning" in line)
    (error,) = (line for line in run.stderr.splitlines() if line.startswith("RuntimeError"))
    for message in warning, error, run.stdout.splitlines()[-1]:
        assert cause in message and fix in message


@pytest.mark.parametrize(
    "architecture, covered",
    [
        ("80-real", [80, 86]),
        ("86", [86, 90, 120]),
        ("90-virtual", [90, 120]),
        ("90a", [90]),
        ("native", [75, 80, 86, 90, 120]),
    ],
)
def test_which_gpus_an_architecture_covers(architecture, covered):
    assert [
        gpu for gpu in (75, 80, 86, 90, 120) if native._covers(architecture, gpu, True)
    ] == covered


@pytest.mark.parametrize(
    "architecture, covered", [("80", [80, 86]), ("86-real", [86]), ("80-virtual", [])]
)
def test_ptx_covers_nothing_where_the_driver_is_older_than_the_toolkit(architecture, covered):
    gpus = 75, 80, 86, 90, 120
    assert [gpu for gpu in gpus if native._covers(architecture, gpu, takes_ptx=False)] == covered


def test_every_card_must_be_covered(monkeypatch):
    module = types.SimpleNamespace(
        cuda_version=13000, driver_version=lambda: 13000, architectures="90"
    )
    monkeypatch.setattr(native, "kernels", lambda: module)
    monkeypatch.setattr(native, "why_not_registered", lambda: None)
    assert "this GPU's 86" in native.why_unavailable.__wrapped__((86, 90))


@pytest.mark.parametrize(
    "change, cause",
    [
        ("del jax.interpreters.ad.primitive_transposes", "primitive_transposes"),
        ("import jax.extend.core; del jax.extend.core.Literal", "'Literal'"),
    ],
)
def test_a_jax_that_has_dropped_something_is_named(change, cause):
    run = python("-c", f"import jax; {change}; from jax_cwise import clip")
    error = run.stderr.splitlines()[-1]
    assert error.startswith("ImportError: jax_cwise does not work with JAX") and cause in error


def test_an_unknown_lowering_context_costs_only_the_kernels():
    assert routes.choose("clip", object(), None, on_gpu=False) is routes.Route.JNP
    with pytest.warns(UserWarning, match="lowering context .*module_context"):
        assert routes.choose("clip", object(), None, on_gpu=True) is routes.Route.JNP
    with pytest.raises(RuntimeError, match="lowering context"):
        routes.choose("clip", object(), "cuda", on_gpu=True)


@pytest.mark.kernels
def test_nvrtc_is_no_newer_than_the_driver(tmp_path, monkeypatch):
    older = tmp_path / "nvidia" / "cuda_nvrtc" / "lib" / "libnvrtc.so.12"
    older.parent.mkdir(parents=True)
    source = "int nvrtcVersion(int* major, int* minor) { *major = 12; *minor = 99; return 0; }"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", older], input=source, text=True, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)

    def chosen_for(driver):
        monkeypatch.setattr(native.kernels(), "driver_version", lambda: driver)
        return nvrtc_library.version(nvrtc_library.load.__wrapped__())[0]

    newest = nvrtc_library.version(nvrtc_library.load())[0]
    assert [chosen_for(driver) for driver in (12040, 13000, 0)] == [12, newest, newest]


def test_import_is_silent_and_starts_no_backend():
    # This option can be set only before a backend starts.
    run = python("-c", "import jax, jax_cwise; jax.config.update('jax_num_cpu_devices', 3)")
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")


def test_the_version_is_the_projects():
    project = pathlib.Path(__file__).parents[2] / "pyproject.toml"
    assert cwise.__version__ == tomllib.loads(project.read_text())["project"]["version"]


def test_the_first_use_may_be_inside_a_trace():
    code = """
import sys, jax, jax_cwise as cwise
assert "jax_cwise._exports" not in sys.modules
assert jax.jit(jax.grad(lambda x: cwise.tree.norm([cwise.clip(x, 0, 9)])))(2.0) == 1
from jax_cwise import *
assert reciprocal(4.0) == 0.25 and "fuse" in dir(cwise) and not hasattr(cwise, "absent")
"""
    run = python("-c", code)
    assert run.returncode == 0, run.stderr


def test_sparsify_may_be_imported_after_a_function_was_traced():
    code = """
import sys, jax.numpy as jnp, jax_cwise as cwise
times = cwise.jit(lambda m, v: m @ v)
times(jnp.eye(2), jnp.ones(2))
assert "jax.experimental.sparse" not in sys.modules
from jax.experimental import sparse
matrix = sparse.BCOO.fromdense(2 * jnp.eye(2))
assert sparse.sparsify(times)(matrix, jnp.ones(2)).tolist() == [2, 2]
"""
    run = python("-c", code)
    assert run.returncode == 0, run.stderr


@pytest.mark.kernels
def test_python_plans_with_the_sizes_that_the_kernels_have():
    module = native.kernels()
    assert module.reduce_threads == native.REDUCE_THREADS
    assert module.argument_bytes == native.ARGUMENT_BYTES


@pytest.mark.kernels
def test_the_command_reports_and_checks():
    run = python("-m", "jax_cwise")
    assert run.returncode == 0 and run.stdout.endswith("self-check: 6 of 6 passed\n")
    labels = [line.split()[0] for line in run.stdout.splitlines()]
    assert {"jax", "devices", "CPU", "GPU", "FFI", "NVRTC", "ops"} <= set(labels)


def test_the_command_fails_on_a_wrong_answer(monkeypatch, capsys):
    monkeypatch.setattr(command, "CHECKS", {"reciprocal": (cwise.reciprocal, command.X)})
    assert command.main() == 1
    assert "reciprocal FAILED" in capsys.readouterr().out


@pytest.mark.gpu
def test_info_on_a_gpu():
    assert cwise.info().implementation == "cuda"
