"""Half the sum of squares."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_cwise._core import arguments, dtypes
from jax_cwise._core.arguments import Implementation
from jax_cwise._core.compat import inline_jit
from jax_cwise._core.reduction import Reduction
from jax_cwise._ops.bilinear import dot

# Halving first keeps a square in range whenever its half is.
l2_loss_op = Reduction("l2_loss", lambda x, axis: jnp.sum((0.5 * x) * x, axis))
l2_loss_op.tangent_rules[0] = lambda tangents, operands, **params: dot(
    *operands, tangents, **params
)


@inline_jit("dtype", "implementation")
def l2_loss(
    x: ArrayLike, *, dtype: DTypeLike | None = None, implementation: Implementation = None
) -> Array:
    """Computes the scalar `sum(x**2) / 2`. (`optax.l2_loss` does not sum.)

    The sum is taken in float32 or wider and rounded once. On one device it has the same bits on
    every run.

    Args:
      x: Floats.
      dtype: The result's float dtype; by default `x`'s.
      implementation: `"cuda"` for the kernel, `"xla"` for jnp, or None to let the library choose.

    Examples:
      >>> cwise.l2_loss(jnp.array([3.0, 4.0])).item()
      12.5
      >>> cwise.l2_loss(jnp.full(8, 300, jnp.float16), dtype=jnp.float32).item()
      360000.0
    """
    arguments.check_implementation("l2_loss", implementation)
    x = arguments.as_array("l2_loss", "x", x)
    dtypes.FLOAT.require("l2_loss", "x", x.dtype)
    try:
        result: Any = jax.dtypes.canonicalize_dtype(x.dtype if dtype is None else dtype)
    except TypeError:
        result = dtype
    dtypes.FLOAT.require("l2_loss", "dtype", result)
    return l2_loss_op([x], dtype=result, implementation=implementation)[0]
