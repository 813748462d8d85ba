"""The compiled kernels: loading them, and registering them with XLA."""

import functools
import importlib
from typing import Any

import jax


def target_name(op: str) -> str:
    """The op's FFI target. Exported programs store it, so what a name means never changes."""
    return f"jax_cwise_{op}_v1"


def kernels() -> Any:
    """The compiled module: see kernels/module.cc."""
    return importlib.import_module("jax_cwise._kernels")


def capability(device: Any) -> int | None:
    """An NVIDIA GPU's compute capability, such as 90."""
    major, dot, minor = getattr(device, "compute_capability", "").partition(".")
    return 10 * int(major) + int(minor) if dot else None


@functools.cache
def load() -> str | None:
    """Registers the kernels. Returns None, or why they cannot run and what to do about it."""
    try:
        handlers = kernels().handlers
    except ImportError as error:
        return (
            f"its compiled kernels did not load ({error}). "
            "Reinstall jax_cwise with nvcc on the PATH."
        )
    for op, handler in handlers.items():
        jax.ffi.register_ffi_target(target_name(op), handler, platform="CUDA")
    return None


# A program from an export or the compilation cache finds its targets without being lowered.
load()
