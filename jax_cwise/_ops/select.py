"""A choice between two arrays, by a condition on their leading axes."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_cwise._core import arguments, columns, dtypes, shapes
from jax_cwise._core.arguments import Implementation
from jax_cwise._core.compat import inline_jit
from jax_cwise._core.cost import Policy
from jax_cwise._core.elementwise import Elementwise

ReusedBranch = Literal["x", "y"] | None


def _definition(cond: Array, x: Array, y: Array) -> Array:
    if (moved := dtypes.for_moving(x.dtype)) == x.dtype:
        return jnp.where(cond, x, y)
    x_bits, y_bits = (lax.bitcast_convert_type(z, moved) for z in (x, y))
    return lax.bitcast_convert_type(jnp.where(cond, x_bits, y_bits), x.dtype)


select_op = Elementwise("select", _definition, like=(1, 2), widen=False)
select_op.def_linear(1, 2)


def select(
    cond: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    implementation: Implementation = None,
    reuse: ReusedBranch = None,
) -> Array:
    """Copies bits from `x` where `cond` holds, and otherwise from `y`.

    `cond` lines up with the *leading* axes of the result, so a vector picks rows, where
    `jnp.where` would pick columns. The branch not taken gets a gradient of exactly 0.

    Args:
      cond: Booleans: a scalar, one for each row, or one for each element. Its axes of size 1
        broadcast. If both branches are scalars, the result has its shape.
      x: An array of any dtype, PRNG keys too.
      y: An array that broadcasts with `x`, as in NumPy.
      implementation: `"cuda"` for the kernel, `"xla"` for jnp, or None to let the library choose.
      reuse: `"x"` or `"y"` lets the result take over the buffer of a loop carry or a donated
        argument. The kernel then moves only the rows that change.

    Examples:
      >>> cwise.select(jnp.array([False, True]), jnp.ones((2, 2)), 0).tolist()
      [[0.0, 0.0], [1.0, 1.0]]
    """
    if type(x) is int or type(y) is int:
        x, y = typed_int("select", "x", x, y), typed_int("select", "y", y, x)
    return _select(cond, x, y, implementation, reuse)


@inline_jit("implementation", "reuse")
def _select(
    cond: Any, x: Any, y: Any, implementation: Implementation, reuse: ReusedBranch
) -> Array:
    arguments.check_implementation("select", implementation)
    return select_leaves("select", cond, [("", x, y)], implementation, reuse)[0]


def typed_int(function: str, argument: str, value: Any, other: Any) -> Any:
    """Checks a Python int against the other branch's dtype, before `jit` makes it an int32."""
    dtype = getattr(other, "dtype", None)
    if type(value) is not int or dtype is None:
        return value
    if jnp.issubdtype(dtype, jnp.inexact):
        return float(value)
    if jnp.issubdtype(dtype, jnp.integer) and not getattr(other, "weak_type", False):
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        arguments.check_fits(function, argument, value, dtype)
        return np.asarray(value, dtype)
    return value


def select_leaves(
    function: str,
    cond: Any,
    branches: Sequence[tuple[str, Any, Any]],
    implementation: Policy,
    reuse: ReusedBranch,
) -> list[Array]:
    """Selects from each `(path, x, y)` by one condition."""
    reused = arguments.reused_position(function, reuse, x=1, y=2)
    cond = arguments.as_array(function, "cond", cond)
    dtypes.BOOL.require(function, "cond", cond.dtype)
    pairs = [_line_up(function, cond, *branch) for branch in branches]

    def select_group(kind: str, indices: list[int]) -> list[Array]:
        if kind == "no data":
            return [pairs[i][0] for i in indices]
        x, y = zip(*(_as_bits(cond, *pairs[i]) for i in indices), strict=True)
        return select_op.map([cond], x, y, implementation=implementation, reuse=reused)

    kinds = [_kind(x.dtype) for x, _ in pairs]
    return [
        jax.random.wrap_key_data(bits, impl=jax.random.key_impl(x))
        if dtypes.is_key(x.dtype)
        else bits
        for bits, (x, _) in zip(columns.by_group(kinds, select_group), pairs, strict=True)
    ]


def _kind(dtype: Any) -> str:
    """Packed dtypes have no kernel, and should not cost the other leaves theirs."""
    if dtype == jax.dtypes.float0:
        return "no data"
    return "packed" if not dtypes.is_key(dtype) and dtypes.is_packed(dtype) else "bytes"


def _line_up(function: str, cond: Array, path: str, x: Any, y: Any) -> tuple[Array, Array]:
    """The branches with one dtype, and with leading axes that line up with `cond`."""
    x, y = arguments.promote(function, **{f"x{path}": x, f"y{path}": y})
    try:
        shape = jnp.broadcast_shapes(x.shape, y.shape)
    except (TypeError, ValueError):
        raise ValueError(
            f"{function}: x{path} and y{path} must broadcast together; "
            f"got shapes {x.shape} and {y.shape}"
        ) from None
    if shape and not shapes.fits(cond.shape, shape):
        raise ValueError(
            f"{function}: cond must match the leading axes of x{path} and y{path}, "
            f"whose shape is {shape}; got shape {cond.shape}"
        )
    return shapes.pad_leading(x, len(shape)), shapes.pad_leading(y, len(shape))


def _as_bits(cond: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """Keys as their data, whose extra axes come last and so leave `cond` lined up."""
    if not dtypes.is_key(x.dtype):
        return x, y
    rank = max(cond.ndim, x.ndim, y.ndim)
    x, y = (jax.random.key_data(key.reshape(shapes.padded(key.shape, rank))) for key in (x, y))
    return x, y
