"""JAX's elementwise primitives and reductions as C++, with XLA's semantics.

In a template, `{0}` is an operand, widened if it has half precision. `lax::` is
kernels/device/lax.cuh.
"""

from collections.abc import Mapping, Sequence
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

_COMPARISONS = dict(eq="==", ne="!=", lt="<", le="<=", gt=">", ge=">=")
_ANY = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _COMPARISONS.items()},
    "copy": "{0}",
    "max": "lax::Max({0}, {1})",
    "min": "lax::Min({0}, {1})",
    "clamp": "lax::Min(lax::Max({0}, {1}), {2})",
}
_BITWISE = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}"}
_BOOL = {**_ANY, **_BITWISE, "not": "!{0}"}
_INTEGER = {
    **_ANY,
    **_BITWISE,
    "not": "~{0}",
    "add": "lax::Wrapping({0}) + {1}",
    "add_any": "lax::Wrapping({0}) + {1}",
    "sub": "lax::Wrapping({0}) - {1}",
    "mul": "lax::Wrapping({0}) * {1}",
    "square": "lax::Wrapping({0}) * {0}",
    "one_minus_square": "1 - lax::Wrapping({0}) * {0}",
    "neg": "0 - lax::Wrapping({0})",
    "abs": "lax::Wrapping({0}) * lax::Sign({0})",
    "sign": "lax::Sign({0})",
    "div": "lax::Quotient({0}, {1})",
    "rem": "lax::Remainder({0}, {1})",
    "shift_left": "lax::ShiftLeft({0}, {1})",
    "shift_right_logical": "lax::ShiftRightLogical({0}, {1})",
    "shift_right_arithmetic": "lax::ShiftRightArithmetic({0}, {1})",
    "population_count": "__popcll(lax::Unsigned({0}))",
    "clz": "__clzll(lax::Unsigned({0})) - (64 - 8 * sizeof({0}))",
}
_SAME_NAME = (
    "floor ceil sqrt rsqrt cbrt exp exp2 expm1 log log2 log1p erf erfc "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
)
_FLOAT = {
    **_ANY,
    **{name: f"{name}({{0}})" for name in _SAME_NAME.split()},
    "add": "{0} + {1}",
    "add_any": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "rem": "fmod({0}, {1})",
    "square": "{0} * {0}",
    "one_minus_square": "(1 + {0}) * (1 - {0})",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "sign": "lax::Sign({0})",
    "pow": "pow({0}, decltype(+{0})({1}))",
    "atan2": "atan2({0}, {1})",
    "logistic": "1 / (1 + exp(-{0}))",
    "erf_inv": "erfinv({0})",
    "is_finite": "isfinite({0})",
}

# Each reduction, by the elementwise primitive that it repeats.
REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_and": "and",
    "reduce_or": "or",
}
REDUCTION_OF = {repeated: reduction for reduction, repeated in REDUCTIONS.items()}

# Any other parameter, such as a requested accuracy, must be None.
_KNOWN_PARAMS = {"new_dtype", "weak_type", "y", "rounding_method", "axes"}


def has_a_c_type(aval: Any) -> bool:
    return getattr(aval, "dtype", None) in C_TYPES  # A token has no dtype.


def knows_all(params: Mapping[str, Any]) -> bool:
    return all(value is None or key in _KNOWN_PARAMS for key, value in params.items())


def template(
    name: str, params: Mapping[str, Any], operands: Sequence[np.dtype], result: np.dtype
) -> str | None:
    """The expression for a primitive, or None if kernels lack it. It is cast to `result`."""
    if not all(dtype in C_TYPES for dtype in (*operands, result)) or not operands:
        return None
    if not knows_all(params):
        return None
    kind = _kind(operands[0])
    match name:
        case "select_n":
            cases = [f"{{0}} <= {k} ? {{{k + 1}}} : " for k in range(len(operands) - 2)]
            return "".join(cases) + f"{{{len(operands) - 1}}}"
        case "convert_element_type":
            return _conversion(kind, result)
        case "bitcast_convert_type" if operands[0].itemsize == result.itemsize:
            return f"BitCast<{C_TYPES[result]}>({{raw}})"
        case "integer_pow":
            base = "{0}" if kind == "f" else "lax::Wrapping({0})"
            return f"lax::Power<{int(params['y'])}>({base})"
        case "round":  # The methods are away from zero, and to nearest even.
            return "rint({0})" if params["rounding_method"] else "round({0})"
    return {"b": _BOOL, "i": _INTEGER, "f": _FLOAT}[kind].get(name)


def code_size(name: str) -> int:
    """Roughly how long NVRTC takes over one use of a primitive, in additions."""
    if name in ("sin", "cos", "tan", "pow", "rem", "atan2"):
        return 50
    return 10 if name in (*_SAME_NAME.split(), "div", "logistic", "erf_inv") else 1


def identity(reduction: str, dtype: np.dtype) -> np.ndarray:
    """The result of a reduction over no elements."""
    low: Any
    high: Any
    match _kind(dtype):
        case "f":
            low, high = -np.inf, np.inf
        case "i":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        case _:
            low, high = False, True
    zero = np.zeros((), dtype)
    if reduction == "reduce_and":
        return ~zero
    return np.asarray({"reduce_max": low, "reduce_min": high}.get(reduction, zero), dtype)


def _kind(dtype: np.dtype) -> str:
    return {"b": "b", "i": "i", "u": "i"}.get(dtype.kind, "f")


def _conversion(source: str, result: np.dtype) -> str:
    if _kind(result) == "b":
        return "{0} != 0"
    if source == "f":
        return "{0}" if _kind(result) == "f" else f"lax::ToInteger<{C_TYPES[result]}>({{0}})"
    return "double({0})" if _kind(result) == "f" and result.itemsize == 2 else "{0}"
