"""Finds an NVRTC whose output the driver can load."""

import ctypes
import functools
import importlib.util
import pathlib

from jax_cwise._core import native

# The folder under `nvidia` that each major version's wheel installs.
_WHEELS = {12: "cuda_nvrtc", 13: "cu13"}


@functools.cache
def load() -> ctypes.CDLL:
    from cuda import pathfinder

    newest = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    driver = native.kernels().driver_version() // 1000
    if driver == 0 or version(newest)[0] <= driver:
        return newest
    # Another package, such as PyTorch, has brought a newer NVRTC than JAX's.
    name = f"libnvrtc.so.{driver}"
    wheels = importlib.util.find_spec("nvidia")
    folders = (wheels and wheels.submodule_search_locations) or ()
    paths = (pathlib.Path(folder, _WHEELS.get(driver, ""), "lib", name) for folder in folders)
    return ctypes.CDLL(str(next(filter(pathlib.Path.exists, paths), name)))


def version(library: ctypes.CDLL) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value
