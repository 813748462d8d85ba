"""Kernels in CUDA graphs, on several threads, and under compute-sanitizer."""

import concurrent.futures
import contextlib
import os
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import workload

import jax_cwise as cwise

pytestmark = pytest.mark.gpu


def test_cuda_graph_follows_new_buffers(tmp_path):
    options = {"xla_gpu_graph_min_graph_size": 1, "xla_dump_to": str(tmp_path)}
    captured, plain = workload.compiled("cuda", compiler_options=options), workload.compiled("xla")
    inputs = [jax.device_put(workload.arrays(seed)) for seed in range(3)]
    for arrays in inputs * 2:
        workload.check(captured(arrays), plain(arrays))

    (thunks,) = tmp_path.glob("*thunk_sequence_after*")
    top_level = [line for line in thunks.read_text().splitlines() if line[:1].strip()]
    assert any("kCommandBuffer" in line for line in top_level)
    assert not any("kCustomCall" in line for line in top_level)


def test_several_threads():
    @jax.jit
    def f(x, limit):
        clipped = cwise.clip(x, 0, limit, implementation="cuda")
        return cwise.l2_loss(clipped, implementation="cuda")

    def run(limit):
        x = jnp.full(2**16 * limit, 100.0)
        return {f(x, float(limit)).item() for _ in range(100)}

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run, range(1, 7))) == [{2**15 * n**3} for n in range(1, 7)]


@pytest.mark.parametrize("name", ["reciprocal", "clip", "l2_loss"])
def test_needs_next_to_no_memory(name):
    x = jax.ShapeDtypeStruct((2**26 + 1,), np.float32)
    memory = jax.jit(getattr(cwise, name)).lower(x).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= (4 * x.size // 1000 if name == "l2_loss" else 0)


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck"])
def test_clean_under_compute_sanitizer(tool, tmp_path):
    # XLA's pool would hide a stray access inside one large allocation.
    env = {**os.environ, "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    env["XLA_FLAGS"] = "--xla_gpu_enable_command_buffer= --xla_gpu_autotune_level=0"
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    if tool != "initcheck":  # That one has to see what XLA's kernels write.
        command += ["--kernel-name", "kns=cwise"]
    command += ["--target-processes", "application-only"]  # Not the compilers that XLA starts.
    command += ["--report-api-errors", "no", sys.executable, workload.__file__]
    for attempt in range(6):  # The tool itself sometimes dies of a signal, having reported nothing.
        log = tmp_path / f"{attempt}.log"
        if (status := run_and_leave_nothing_behind(command, env, log)) >= 0:
            break
    assert status == 0 and "workload ran" in log.read_text(), log.read_text()


def run_and_leave_nothing_behind(command, env, log):
    """A workload whose sanitizer has died would wait for it for ever."""
    with log.open("w") as output:
        tool = subprocess.Popen(command, env=env, stdout=output, stderr=output, process_group=0)
    try:
        return tool.wait(timeout=600)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(tool.pid, signal.SIGKILL)
