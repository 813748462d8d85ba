"""What differs between the supported versions of JAX."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax.interpreters import partial_eval

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

# Since JAX 0.11, `inline=True` leaves the `jit` equation in the jaxpr.
_INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


def inline_jit(*static_argnames: str) -> Callable[[F], F]:
    """A `jit` that makes eager calls cheap, and leaves no trace inside another `jit`."""
    return cast(Any, functools.partial(jax.jit, static_argnames=static_argnames, inline=_INLINE))


def dce_rule(rule: Callable[[list[bool], Any], T]) -> Callable[..., T]:
    """A `rule(used, eqn)`, for JAX 0.12 too, which passes one more argument between them."""
    return lambda used, *rest: rule(used, rest[-1])


def is_annotated(eqn: Any) -> bool:
    """Whether an equation carries instructions for XLA. From 0.12, placement is a primitive."""
    return bool(getattr(eqn.ctx, "compute_type", None) or eqn.ctx.xla_metadata)


def without_hijax(jaxpr: Any) -> Any | None:
    """A jaxpr with JAX's high-level primitives expanded. None if this JAX has no public way."""
    lower = getattr(partial_eval, "lower_jaxpr2", None)
    return lower and lower(jaxpr)
