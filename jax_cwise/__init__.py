"""Coefficient-wise JAX primitives, with CUDA kernels and full derivative rules."""

import importlib
from typing import TYPE_CHECKING, Any

import jax

from jax_cwise._core import native

__version__ = "0.4.0"

# A program from an export or the compilation cache must find its targets without being lowered.
native.why_not_registered()

if TYPE_CHECKING:
    from jax_cwise._exports import *  # noqa: F403
else:
    # Primitives need `jax.extend`, which takes longer to import than all of this package.
    def __getattr__(name: str) -> Any:
        try:
            exports = importlib.import_module("jax_cwise._exports")
        except (AttributeError, ImportError) as error:
            # Python would take an AttributeError from here to mean that `name` does not exist.
            raise ImportError(
                f"jax_cwise does not work with JAX {jax.__version__}: {error}. "
                "Upgrade jax_cwise, or use an older JAX."
            ) from error
        if name != "__all__" and name not in getattr(exports, "__all__", ()):
            raise AttributeError(f"module 'jax_cwise' has no attribute {name!r}")
        globals()[name] = getattr(exports, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __getattr__("__all__")
