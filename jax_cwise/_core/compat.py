"""What differs between the supported versions of JAX."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

F = TypeVar("F", bound=Callable[..., Any])

# Since JAX 0.11, `inline=True` leaves the `jit` equation in the jaxpr.
_INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


def inline_jit(*static_argnames: str) -> Callable[[F], F]:
    """A `jit` that makes eager calls cheap, and leaves no trace inside another `jit`."""
    return cast(Any, functools.partial(jax.jit, static_argnames=static_argnames, inline=_INLINE))
