"""The dtypes that ops take, and the ones they compute in."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core.primitives import convert_element_type_p


class Dtypes(NamedTuple):
    """A set of dtypes, and its name in error messages."""

    members: frozenset[np.dtype]
    description: str

    def __or__(self, other: "Dtypes") -> "Dtypes":
        return Dtypes(self.members | other.members, f"{self.description}, or {other.description}")

    def require(self, function: str, argument: str, dtype: Any) -> None:
        if dtype not in self.members:
            raise TypeError(f"{function}: {argument} must be {self.description}; got {dtype}")


def _named(description: str, *members: Any) -> Dtypes:
    return Dtypes(frozenset(map(np.dtype, members)), description)


BOOL = _named("bool", bool)
FLOAT = _named("float16, bfloat16, float32 or float64", "f2", jnp.bfloat16, "f4", "f8")
COMPLEX = _named("complex", "c8", "c16")
SIGNED = _named("a signed integer of 8 to 64 bits", "i1", "i2", "i4", "i8")
INTEGER = _named("an integer of 8 to 64 bits", *SIGNED.members, "u1", "u2", "u4", "u8")
INEXACT = FLOAT | COMPLEX


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_packed(dtype: Any) -> bool:
    """Whether several elements share a byte of memory."""
    return jax.dtypes.itemsize_bits(dtype) < 8


def for_moving(dtype: np.dtype) -> np.dtype:
    """One that keeps the bits. XLA may move a narrow float as a wider one, which changes a NaN."""
    is_narrow_float = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(f"u{dtype.itemsize}") if is_narrow_float and not is_packed(dtype) else dtype


def wide(dtype: np.dtype) -> np.dtype:
    """The dtype that arithmetic on `dtype` is done in."""
    return np.dtype(np.float32) if dtype in FLOAT.members and dtype.itemsize < 4 else dtype


def wide_real(dtype: np.dtype) -> np.dtype:
    return np.finfo(wide(dtype)).dtype


def convert(x: Array, dtype: np.dtype, *, weak: bool = False) -> Array:
    """`x` as `dtype`. Unlike `astype`, this can give a weakly typed result."""
    if not weak:
        return lax.convert_element_type(x, dtype)
    if x.dtype == dtype and jax.typeof(x).weak_type:
        return x
    return convert_element_type_p.bind(x, new_dtype=dtype, weak_type=True, sharding=None)


def widen(x: Array) -> Array:
    return x if wide(x.dtype) == x.dtype else convert(x, wide(x.dtype))
