"""Each kind of broken install gives one message with its fix, and leaves JAX working."""

import subprocess
import sys

import pytest

import jax_cwise as cwise
from jax_cwise import __main__ as command
from jax_cwise._core import native

FAKE = """
import sys, types
sys.modules["jax_cwise._kernels"] = types.SimpleNamespace(**{{
    "handlers": {{}}, "ffi_version": (0, 1), "cuda_version": 13000, "architectures": "80-real 90",
    "driver_version": lambda: 13000, {}
}})
"""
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
native.capability = lambda device: 86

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
        (FAKE.format("'driver_version': lambda: 12040"), "only 12.4", "JAX_CWISE_CUDA=system"),
        (FAKE.format("'architectures': '75-real 90'"), "not cover this GPU's 86", "CUDAARCHS=86"),
    ],
    ids=["no module", "no load", "FFI", "driver", "architecture"],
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
    assert [gpu for gpu in (75, 80, 86, 90, 120) if native._covers(architecture, gpu)] == covered


def test_import_is_silent_and_starts_no_backend():
    # This option can be set only before a backend starts.
    run = python("-c", "import jax, jax_cwise; jax.config.update('jax_num_cpu_devices', 3)")
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")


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


@pytest.mark.kernels
def test_the_command_reports_and_checks():
    run = python("-m", "jax_cwise")
    assert run.returncode == 0 and run.stdout.endswith("self-check: 5 of 5 passed\n")
    labels = [line.split()[0] for line in run.stdout.splitlines()]
    assert {"jax", "devices", "kernels", "FFI", "NVRTC", "implementation"} <= set(labels)


def test_the_command_fails_on_a_wrong_answer(monkeypatch, capsys):
    monkeypatch.setattr(command, "CHECKS", {"reciprocal": (cwise.reciprocal, command.X)})
    assert command.main() == 1
    assert "reciprocal FAILED" in capsys.readouterr().out


@pytest.mark.gpu
def test_info_on_a_gpu():
    assert cwise.info().implementation == "cuda"
