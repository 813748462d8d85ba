"""The compiled kernels: registering them with XLA, and saying why they cannot run."""

import functools
import importlib
import pathlib
import re
from collections.abc import Iterable
from typing import Any

import jax

from jax_cwise._core import compat

MODULE = "jax_cwise._kernels"

# Tables of leaves are kernel arguments of over 4 KB, which came with CUDA 12.1 and driver 530.
_OLDEST_DRIVER = 12010
OLDEST_CAPABILITY = 75
# What kernels move at once, and so need aligned. `pack` lays leaves out by it, even without them.
VECTOR_BYTES = 16
# These too are in kernels/device, and here since `explain` plans without the compiled module.
REDUCE_THREADS, ARGUMENT_BYTES = 256, 32764


def target_name(op: str) -> str:
    """The op's FFI target. Exported programs store it, so what a name means never changes."""
    return f"jax_cwise_{op}_v1"


def lone_target_name(op: str) -> str:
    """The same without the initialize stage, for which XLA gathers a call's buffers in every run.

    Only a program with collectives needs its kernels loaded before it starts. No export has this.
    """
    return f"{target_name(op)}_alone"


def kernels() -> Any:
    """The compiled module: see kernels/module.cc."""
    return importlib.import_module(MODULE)


def capability(device: Any) -> int | None:
    """An NVIDIA GPU's compute capability, such as 90."""
    major, dot, minor = getattr(device, "compute_capability", "").partition(".")
    return 10 * int(major) + int(minor) if dot else None


def capabilities(devices: Iterable[Any]) -> tuple[int, ...]:
    """Those of each kind of NVIDIA GPU among the devices, oldest first."""
    return tuple(sorted(set(filter(None, map(capability, devices)))))


def jaxlib_ffi_version() -> tuple[int, ...]:
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def cuda_release(number: int) -> str:
    """CUDA's 12010 as 12.1."""
    return dotted((number // 1000, number % 1000 // 10))


@functools.cache
def why_not_registered() -> str | None:
    """Registers the kernels. Returns None, or the obstacle and what to do about it."""
    try:
        module = kernels()
    except ModuleNotFoundError:
        return (
            "it was installed without its compiled kernels. Reinstall it on Linux, with a C++ "
            "compiler and without JAX_CWISE_CUDA=none. In a source checkout, the jax_cwise folder "
            "hides an installed package: work from elsewhere, or install with `pip install -e`."
        )
    except ImportError as error:
        return f"its compiled kernels failed to load ({error}). Reinstall it from source here."
    # A handler of the wrong version would not just fail: it would stop XLA's backend from starting.
    if module.ffi_version > jaxlib_ffi_version():
        return (
            f"its kernels were built for version {dotted(module.ffi_version)} of XLA's FFI, and "
            f"this jaxlib has {dotted(jaxlib_ffi_version())}. Upgrade JAX, or reinstall jax_cwise "
            "with build isolation on."
        )
    if refusal := compat.why_xla_refuses(module.handlers["reciprocal"]):
        return (
            f"its kernels were built for version {dotted(module.ffi_version)} of XLA's FFI, which "
            f"this jaxlib no longer takes ({refusal}). Upgrade jax_cwise, or use an older JAX."
        )
    for op, handler in module.handlers.items():
        jax.ffi.register_ffi_target(target_name(op), handler, platform="CUDA")
        jax.ffi.register_ffi_target(lone_target_name(op), handler["execute"], platform="CUDA")
    return None


@functools.cache
def why_unavailable(gpus: tuple[int, ...]) -> str | None:
    """Why kernels cannot run on GPUs of these capabilities, and the fix."""
    if (reason := why_not_registered()) or not gpus:
        return reason
    return _why_driver_is_too_old() or next(filter(None, map(_why_not_built_for, gpus)), None)


def _why_driver_is_too_old() -> str | None:
    built, driver = kernels().cuda_version, kernels().driver_version()
    if driver == 0:
        return None  # This machine only compiles, for the GPUs of another.
    if driver < _OLDEST_DRIVER:
        return (
            f"its kernels need CUDA {cuda_release(_OLDEST_DRIVER)}, and the driver supports only "
            f"{cuda_release(driver)}. Update the driver: CUDA 12 needs 530, and CUDA 13 needs 580."
        )
    if driver // 1000 < built // 1000:
        return (
            f"its kernels were built with CUDA {cuda_release(built)}, and the driver supports only "
            f"{cuda_release(driver)}. Update the driver (CUDA 13 needs 580), or reinstall "
            "jax_cwise with JAX_CWISE_CUDA=system and a CUDA 12 toolkit."
        )
    return None


def _why_not_built_for(gpu: int) -> str | None:
    architectures = kernels().architectures
    built, driver = kernels().cuda_version, kernels().driver_version()
    takes_ptx = driver == 0 or driver >= built  # A driver rejects the PTX of a newer toolkit.
    if any(_covers(entry, gpu, takes_ptx) for entry in architectures.split()):
        return None
    if any(_covers(entry, gpu, takes_ptx=True) for entry in architectures.split()):
        return (
            f"its kernels have only PTX for this GPU's architecture {gpu}, from CUDA "
            f"{cuda_release(built)}, and the driver supports only {cuda_release(driver)}. Update "
            f"the driver, or reinstall jax_cwise with CUDAARCHS={gpu}."
        )
    if gpu < OLDEST_CAPABILITY:
        return (
            f"its kernels need architecture {OLDEST_CAPABILITY} or later, and this GPU's is {gpu}. "
            "Pass implementation='xla' to do without them."
        )
    return (
        f"its kernels were built for architectures {architectures}, which do not cover this "
        f"GPU's {gpu}. Reinstall jax_cwise with CUDAARCHS={gpu}."
    )


def _covers(architecture: str, gpu: int, takes_ptx: bool) -> bool:
    """Whether code for an entry of CMAKE_CUDA_ARCHITECTURES runs on a GPU."""
    if not (match := re.fullmatch(r"(\d+)([af]?)(-real|-virtual)?", architecture)):
        return True  # "native" or "all", which we cannot judge.
    built, suffix, kind = int(match[1]), match[2], match[3]
    is_of_its_family = gpu == built if suffix == "a" else built <= gpu and gpu // 10 == built // 10
    by_machine_code = kind != "-virtual" and is_of_its_family
    by_ptx = kind != "-real" and takes_ptx and (is_of_its_family if suffix else built <= gpu)
    return by_machine_code or by_ptx
