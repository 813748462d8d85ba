"""The dtypes that kernels compute in, as C++."""

from typing import Any

import jax.numpy as jnp
import numpy as np

C_TYPES = {
    jnp.dtype(dtype): name
    for dtype, name in [
        ("bool", "bool"),
        ("i1", "signed char"),
        ("i2", "short"),
        ("i4", "int"),
        ("i8", "long long"),
        ("u1", "unsigned char"),
        ("u2", "unsigned short"),
        ("u4", "unsigned"),
        ("u8", "unsigned long long"),
        ("f2", "Half"),
        ("bfloat16", "BFloat16"),
        ("f4", "float"),
        ("f8", "double"),
    ]
}

# Loops have these too.
ALL_C_TYPES = C_TYPES | {np.dtype("c8"): "Complex<float>", np.dtype("c16"): "Complex<double>"}


def has_a_c_type(aval: Any) -> bool:
    return getattr(aval, "dtype", None) in C_TYPES  # A token has no dtype.


def bits_of(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.dtype.itemsize}")


def literal_text(value: np.ndarray) -> str:
    """Returns a C++ expression with exactly the value's bits."""
    if value.dtype.kind == "c":
        parts = (literal_text(np.asarray(part)) for part in (value.real, value.imag))
        return f"{ALL_C_TYPES[value.dtype]}({', '.join(parts)})"
    bits = bits_of(np.asarray(value))
    as_bits = f"static_cast<{C_TYPES[bits.dtype]}>({int(bits):#x}ull)"
    return f"BitCast<{C_TYPES[value.dtype]}>({as_bits})"
