"""Bringing clip's bounds to the dtype of the values, without wrapping around."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cwise._core import arguments, dtypes


def from_host(function: str, subject: str, dtype: Any, low: Any, high: Any) -> tuple[Any, Any]:
    """Saturates Python and NumPy integers, which `jit` would cut to 32 bits.

    `subject` names the values in messages. Their `dtype` is None if it is not known yet.
    """
    if dtype is None:
        return low, high
    dtype = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
    return (
        _from_host(function, subject, dtype, "min", low),
        _from_host(function, subject, dtype, "max", high),
    )


def _from_host(function: str, subject: str, dtype: Any, name: str, bound: Any) -> Any:
    if isinstance(bound, int):
        return _from_python(function, subject, dtype, name, bound)
    if isinstance(bound, np.ndarray | np.generic) and bound.dtype.kind in "iu":
        if dtype in dtypes.INTEGER.members:
            return np.clip(bound, *_common_range(bound.dtype, dtype)).astype(dtype)
        return bound.astype(np.float64)
    return bound


@functools.lru_cache(maxsize=256)
def _from_python(function: str, subject: str, dtype: np.dtype, name: str, bound: int) -> Any:
    if dtype not in dtypes.INTEGER.members:
        return float(bound)
    limits = np.iinfo(dtype)
    if bound > limits.max if name == "min" else bound < limits.min:
        raise ValueError(
            f"{function}: {name} must leave some of [{limits.min}, {limits.max}], "
            f"the range of {subject}'s dtype {dtype}; got {bound}"
        )
    return dtype.type(min(max(bound, limits.min), limits.max))


def as_dtype(
    function: str, subject: str, dtype: np.dtype, low: Any, high: Any
) -> tuple[Array, Array]:
    """The bounds as arrays of `dtype`. A missing one becomes the end of the dtype's range."""
    is_float = dtype in dtypes.FLOAT.members
    ends = (-np.inf, np.inf) if is_float else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    allowed = dtypes.INTEGER | dtypes.BOOL
    allowed = dtypes.FLOAT | allowed if is_float else allowed

    def convert(name: str, bound: Any, end: float) -> Array:
        if bound is None:
            return jnp.asarray(dtype.type(end))
        bound = arguments.as_array(function, name, bound)
        allowed.require(function, f"{name}, for {subject} of dtype {dtype},", bound.dtype)
        return dtypes.convert(saturate(bound, dtype), dtype)

    return convert("min", low, ends[0]), convert("max", high, ends[1])


def saturate(x: Array, dtype: np.dtype) -> Array:
    """Integers limited to what `dtype` can hold, if that is an integer dtype too."""
    if not {x.dtype, dtype} <= dtypes.INTEGER.members or np.can_cast(x.dtype, dtype):
        return x
    return jnp.clip(x, *_common_range(x.dtype, dtype))


def _common_range(source: np.dtype, target: np.dtype) -> tuple[Any, Any]:
    own, other = np.iinfo(source), np.iinfo(target)
    return source.type(max(own.min, other.min)), source.type(min(own.max, other.max))
