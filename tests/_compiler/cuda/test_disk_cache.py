"""Compiled kernels in JAX's persistent cache. None of this needs a GPU."""

import concurrent.futures
import re
import subprocess
import sys
import threading

import jax
import pytest

from jax_cwise._compiler.cuda import disk_cache, nvrtc
from jax_cwise._core import compat, native

pytestmark = pytest.mark.kernels

SOURCE = 'extern "C" __global__ void nothing() {}'


@pytest.fixture
def configure():
    before = {}

    def update(name, value):
        before.setdefault(name, compat.option(name))
        jax.config.update(name, value)

    yield update
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.fixture
def folder(tmp_path, configure):
    nvrtc.full_version()  # It has an entry of its own.
    configure("jax_compilation_cache_dir", str(tmp_path))
    return tmp_path


def must_not_compile():
    raise AssertionError("compiled again")


LOWER = """
import hashlib, sys, jax, jax.numpy as jnp, jax_cwise as cwise
from jax_cwise._compiler.cuda import nvrtc
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
if sys.argv[2] == "second":
    nvrtc._compile = None

def f(tree):
    return [jax.lax.fori_loop(0, 100, lambda _, x: jnp.sin(x), tree[0]), *map(jnp.cos, tree)]

traced = cwise.jit(f, implementation="cuda").trace([jax.ShapeDtypeStruct((9,), "f4")] * 3)
print(hashlib.sha256(traced.lower(lowering_platforms=("cuda",)).as_text().encode()).hexdigest())
"""


def test_a_second_process_lowers_the_same_program_without_nvrtc(tmp_path):
    first, second = (
        subprocess.check_output([sys.executable, "-c", LOWER, tmp_path, turn])
        for turn in ("first", "second")
    )
    assert first == second and len(list(tmp_path.glob("jax_cwise-*"))) == 3  # With the version.


def test_whatever_changes_the_code_changes_the_entry(folder, monkeypatch):
    compile_source = nvrtc.compile_source.__wrapped__
    images = [compile_source(SOURCE, card) for card in (80, 90, None)]
    assert [compile_source(SOURCE, card) for card in (80, 90, None)] == images
    assert len({image.code for image in images}) == len(list(folder.iterdir())) == 3

    compile_source(SOURCE.replace("nothing", "other"), 90)
    monkeypatch.setattr(nvrtc, "full_version", lambda: b"V13.0.99")
    compile_source(SOURCE, 90)
    monkeypatch.setattr(nvrtc, "_OPTIONS", (*nvrtc._OPTIONS, "-DOTHER"))
    compile_source(SOURCE, 90)
    monkeypatch.setattr(native.kernels(), "headers", {"other.cuh": ""})
    compile_source(SOURCE, 90)
    assert len(list(folder.iterdir())) == 7


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:10], lambda x: x[:-1], lambda x: x[:-1] + b"?", lambda x: x * 2],
)
def test_a_damaged_entry_is_compiled_once_more(folder, damage):
    disk_cache.cached(lambda: b"code", "key")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk_cache.cached(lambda: b"code", "key") == b"code"
    assert disk_cache.cached(must_not_compile, "key") == b"code"


def test_writers_at_the_same_time_leave_a_whole_entry(folder):
    codes = [bytes([i]) * (1 << 20) for i in range(8)]
    all_have_missed = threading.Barrier(len(codes), timeout=60)

    def write(code):
        def compile_code():
            all_have_missed.wait()
            return code

        return disk_cache.cached(compile_code, "key")

    with concurrent.futures.ThreadPoolExecutor(len(codes)) as pool:
        assert list(pool.map(write, codes)) == codes
    assert disk_cache.cached(lambda: codes[0], "key") in codes


def test_the_version_has_the_number_of_the_build():
    major, minor = nvrtc.version()
    assert re.search(rf"V{major}\.{minor}\.\d+", nvrtc.full_version().decode())


def test_other_processes_than_the_first_only_read(folder, monkeypatch):
    disk_cache.cached(lambda: b"code", "shared")
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    assert disk_cache.cached(must_not_compile, "shared") == b"code"
    assert disk_cache.cached(lambda: b"own", "other") == b"own" and len(list(folder.iterdir())) == 1


def test_nothing_is_written_while_the_cache_is_off(folder, configure):
    configure("jax_enable_compilation_cache", False)
    assert disk_cache.cached(lambda: b"code", "key") == b"code" and not list(folder.iterdir())


def test_entries_stay_within_jaxs_limit(folder, configure):
    pytest.importorskip("filelock")
    configure("jax_compilation_cache_max_size", 2500)
    for key in range(5):
        disk_cache.cached(lambda: bytes(1000), key)
    assert len(list(folder.glob("*-cache"))) == 2


def test_a_folder_that_cannot_be_used_warns_or_raises_as_in_jax(tmp_path, configure):
    (tmp_path / "file").touch()
    configure("jax_compilation_cache_dir", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="cannot use JAX's persistent cache: .*file"):
        assert disk_cache.cached(lambda: b"code", "key") == b"code"
    configure("jax_raise_persistent_cache_errors", True)
    with pytest.raises(OSError):
        disk_cache.cached(lambda: b"code", "key")


def test_a_failure_to_compile_is_raised_and_not_kept(folder):
    with pytest.raises(RuntimeError, match="does not compile"):
        nvrtc.compile_source("not C++", 90)
    assert not list(folder.iterdir())
