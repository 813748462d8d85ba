"""Values held between two bounds."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_cwise._core import arguments, dtypes, shapes
from jax_cwise._core.arguments import Implementation
from jax_cwise._core.columns import Column
from jax_cwise._core.compat import inline_jit
from jax_cwise._core.elementwise import Elementwise
from jax_cwise._ops import bounds
from jax_cwise._ops.sum import sum_op


def _route(x: Array, low: Array, high: Array, *payloads: Array) -> Array:
    """The payload of whichever of `x`, `low` and `high` the clipped value is."""
    for_x, for_low, for_high = payloads
    above = (high < x) | jnp.isnan(high)
    below = (jnp.where(above, high, x) < low) | jnp.isnan(low)
    return jnp.where(below, for_low, jnp.where(above, for_high, for_x))


def _definition(x: Array, low: Array, high: Array) -> Array:
    if jnp.issubdtype(x.dtype, jnp.integer):
        return jnp.maximum(jnp.minimum(x, high), low)
    return _route(x, low, high, x, low, high)


clip_op = Elementwise("clip", _definition)
clip_tangent_op = Elementwise("clip_tangent", _route, like=(3, 4, 5))
clip_tangent_op.def_linear(3, 4, 5)


@clip_op.def_tangent(0, 1, 2)
def _tangent(tangents: list[Column], _: Column, operands: list[Column], how: Any) -> Column:
    return clip_tangent_op.map(*operands, *tangents, implementation=how)


def _bound_cotangents(position: int, cotangents: Column, operands: list[Any], how: Any) -> Column:
    """Where a tree shares the bound, its leaves' cotangents are added up in one call."""
    zeros = [jnp.zeros((), cotangents[0].dtype)]
    payloads = [cotangents if k == position else zeros for k in (3, 4, 5)]
    routed = clip_tangent_op.map(*operands[:3], *payloads, implementation=how)
    if len(operands[position]) == len(routed):
        return routed
    bound = operands[position][0].aval
    return sum_op(routed, dtype=bound.dtype, kept=bound.ndim, implementation=how)


for _position in (4, 5):
    clip_tangent_op.def_transpose(_position)(functools.partial(_bound_cotangents, _position))


def clip(
    x: ArrayLike,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    *,
    implementation: Implementation = None,
    reuse: Literal["x"] | None = None,
) -> Array:
    """Limits `x` to `[min, max]`, keeping its shape and dtype.

    `min` wins where the bounds cross, -0.0 survives, and a NaN in `x` or in a bound gives NaN.
    At a bound the whole gradient goes to `x`. (`jnp.clip` lets `max` win, and halves it.)

    Args:
      x: Floats or integers. A Python scalar is first promoted with the bounds.
      min: The lower bound, which broadcasts to `x`'s shape, or None. It is converted to `x`'s
        dtype, and an integer saturates.
      max: The upper bound, likewise.
      implementation: `"cuda"` for the kernel, `"xla"` for jnp, or None to let the library choose.
      reuse: `"x"` lets the result take over the buffer of a loop carry or a donated argument.

    Examples:
      >>> cwise.clip(jnp.array([-2.0, 0.5, 2.0]), -1, 1).tolist()
      [-1.0, 0.5, 1.0]
      >>> cwise.clip(jnp.array([0, 100, 255], jnp.uint8), -1, 300).tolist()
      [0, 100, 255]
    """
    if type(x) is int:
        x = _typed_scalar(x, min, max)
    dtype = float if type(x) is float else None if _is_weak_scalar(x) else getattr(x, "dtype", None)
    low, high = bounds.from_host("clip", "x", dtype, min, max)
    return _clip(x, low, high, implementation, reuse)


def _is_weak_scalar(x: Any) -> bool:
    """Whether `x` is a Python scalar, perhaps one that `jit` has traced."""
    return getattr(x, "weak_type", False) and x.ndim == 0


def _typed_scalar(x: int, *limits: Any) -> Any:
    """A Python int in the dtype of its bounds, before `jit` makes it an int32."""
    given = [
        bound for bound in limits if isinstance(bound, Array | np.ndarray | np.generic | float)
    ]
    dtype = jnp.result_type(x, *given)
    if not jnp.issubdtype(dtype, jnp.integer):
        return float(x)
    arguments.check_fits("clip", "x", x, dtype)
    return x if dtype == jnp.result_type(int) else np.asarray(x, dtype)


@inline_jit("implementation", "reuse")
def _clip(x: Any, low: Any, high: Any, implementation: Implementation, reuse: str | None) -> Array:
    arguments.check_implementation("clip", implementation)
    reused = arguments.reused_position("clip", reuse, x=0)
    x = arguments.as_array("clip", "x", x)
    if _is_weak_scalar(x):
        given = {name: b for name, b in (("min", low), ("max", high)) if b is not None}
        promoted = jax.typeof(arguments.promote("clip", x=x, **given)[0])
        x = dtypes.convert(
            bounds.saturate(x, promoted.dtype), promoted.dtype, weak=promoted.weak_type
        )
    (dtypes.FLOAT | dtypes.INTEGER).require("clip", "x", x.dtype)
    low, high = bounds.as_dtype("clip", "x", x.dtype, low, high)
    limits = [_line_up(name, bound, x) for name, bound in (("min", low), ("max", high))]
    return clip_op(x, *limits, implementation=implementation, reuse=reused)


def _line_up(name: str, bound: Array, x: Array) -> Array:
    lined_up = shapes.pad_leading(bound, x.ndim)
    if not shapes.fits(lined_up.shape, x.shape):
        raise ValueError(
            f"clip: {name} must broadcast to {x.shape}, the shape of x; got shape {bound.shape}"
        )
    return lined_up
