"""The compiled kernels: loading them, and registering them with XLA."""

import functools
import importlib

import jax


def target_name(op: str) -> str:
    """The op's FFI target. Exported programs store it, so what a name means never changes."""
    return f"jax_cwise_{op}_v1"


@functools.cache
def load() -> str | None:
    """Registers the kernels. Returns None, or why they cannot run and what to do about it."""
    try:
        kernels = importlib.import_module("jax_cwise._kernels")
    except ImportError as error:
        return (
            f"its compiled kernels did not load ({error}). "
            "Reinstall jax_cwise with nvcc on the PATH."
        )
    for op, handler in kernels.handlers.items():
        jax.ffi.register_ffi_target(target_name(op), handler, platform="CUDA")
    return None


# A program from an export or the compilation cache finds its targets without being lowered.
load()
