"""Checks and conversions for the arguments of public functions."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cwise._core import dtypes

Implementation = Literal["cuda", "xla"] | None
FusedImplementation = Implementation | Literal["llvm"]  # Only loops have kernels on a CPU.
ARRAY_LIKE = (Array, np.ndarray, np.generic, int, float, complex)


def check_implementation(function: str, implementation: object, has_llvm: bool = False) -> None:
    if implementation not in (None, "cuda", "xla") and not (has_llvm and implementation == "llvm"):
        choices = "None, 'cuda', 'llvm' or 'xla'" if has_llvm else "None, 'cuda' or 'xla'"
        raise ValueError(f"{function}: implementation must be {choices}; got {implementation!r}")


def reused_position(function: str, reuse: str | None, **positions: int) -> int | None:
    """The position, among a primitive's operands, of the parameter that `reuse` names."""
    if reuse is not None and reuse not in positions:
        choices = " or ".join(map(repr, [None, *positions]))
        raise ValueError(f"{function}: reuse must be {choices}; got {reuse!r}")
    return None if reuse is None else positions[reuse]


def as_array(function: str, argument: str, value: Any) -> Array:
    if not isinstance(value, ARRAY_LIKE):
        raise TypeError(
            f"{function}: {argument} must be an array or a scalar; got {type(value).__name__}"
        )
    return value if isinstance(value, Array) else jnp.asarray(value)


def promote(function: str, **arguments: Any) -> list[Array]:
    """The arguments as arrays of one dtype, by JAX's rules."""
    arrays = [as_array(function, name, value) for name, value in arguments.items()]
    if len({(x.dtype, jax.typeof(x).weak_type) for x in arrays}) == 1:
        return arrays
    try:
        dtype, weak = jax.dtypes.result_type(*arrays, return_weak_type_flag=True)
    except (TypeError, ValueError) as error:
        got = " and ".join(str(array.dtype) for array in arrays)
        raise TypeError(
            f"{function}: {' and '.join(arguments)} must have a common dtype; got {got}. {error}"
        ) from None
    return [dtypes.convert(array, dtype, weak=weak) for array in arrays]


def exact_text(constant: Any) -> str:
    """In a cache's key, this tells apart scalars that compare equal, such as 0, 0.0 and -0.0."""
    return repr(constant) if np.isscalar(constant) else ""


def check_fits(function: str, argument: str, value: int, dtype: np.dtype) -> None:
    """Rejects a Python int that JAX would silently wrap around."""
    limits = jnp.iinfo(dtype)
    if not limits.min <= value <= limits.max:
        raise ValueError(
            f"{function}: {argument} must be within [{limits.min}, {limits.max}], "
            f"the range of {dtype}; got {value}"
        )
