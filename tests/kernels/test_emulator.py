"""Every path through the kernels: its values, and in the emulator under AddressSanitizer."""

import os
import subprocess
import sys

import pytest
import workload
from emulator import build


@pytest.mark.cuda
def test_the_workload_agrees_with_xla():
    arrays = workload.arrays(0)
    workload.check(workload.compiled("cuda")(arrays), workload.compiled("xla")(arrays))


@pytest.mark.kernels
@pytest.mark.for_any_jax
def test_clean_under_address_sanitizer():
    def library(name):
        return subprocess.check_output([build.COMPILER, f"-print-file-name={name}"], text=True)

    # Python is not C++, so the sanitizer has to be shown where exceptions are thrown.
    preloaded = f"{library('libasan.so').strip()} {library('libstdc++.so').strip()}"
    env = {"LD_PRELOAD": preloaded, "ASAN_OPTIONS": "detect_leaks=0", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, workload.__file__, "--emulated"]
    run = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert run.returncode == 0 and "workload ran" in run.stdout, run.stderr
