"""Each of JAX's elementwise primitives as a C++ expression with XLA's meaning.

In an expression, `{0}` is the first operand, widened if it has half precision, and `{raw}` is that
operand as it is. The `lax::` functions are in kernels/device/lax.cuh.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jax_cwise._compiler.cuda.scalars import ALL_C_TYPES, C_TYPES
from jax_cwise._compiler.ir.primitives import draw_p, is_float

Params = Mapping[str, Any]
# The text, or a function that gives it from the parameters and the operands' and result's dtypes.
Expression = str | Callable[[Params, Sequence[np.dtype], np.dtype], str]


def of(name: str, params: Params, operands: Sequence[np.dtype], result: np.dtype) -> str:
    """Returns the expression for a supported primitive. The caller casts it to `result`."""
    special = dict(b=_ON_BOOLS, i=_ON_INTEGERS, u=_ON_INTEGERS, c=_ON_COMPLEX)
    found = special.get(operands[0].kind, {}).get(name) or _USUAL.get(name, f"{name}({{0}})")
    return found(params, operands, result) if callable(found) else found


def _selection(_: Params, operands: Sequence[np.dtype], __: np.dtype) -> str:
    cases = [f"{{0}} <= {k} ? {{{k + 1}}} : " for k in range(len(operands) - 2)]
    return "".join(cases) + f"{{{len(operands) - 1}}}"


def _conversion(_: Params, operands: Sequence[np.dtype], result: np.dtype) -> str:
    if operands[0].kind == "c":
        if result.kind == "c":
            return f"{ALL_C_TYPES[result]}({{0}}.re, {{0}}.im)"
        return "{0}.re"
    if result.kind == "b":
        return "{0} != 0"
    if is_float(operands[0]):
        return "{0}" if is_float(result) else f"lax::ToInteger<{C_TYPES[result]}>({{0}})"
    return "double({0})" if is_float(result) and result.itemsize == 2 else "{0}"


def _bitcast(_: Params, __: Sequence[np.dtype], result: np.dtype) -> str:
    return f"BitCast<{C_TYPES[result]}>({{raw}})"


def _power(params: Params, operands: Sequence[np.dtype], _: np.dtype) -> str:
    base = "{0}" if is_float(operands[0]) else "lax::Wrapping({0})"
    return f"lax::Power<{int(params['y'])}>({base})"


def _rounding(params: Params, *_: Any) -> str:
    """Method 0 rounds halves away from zero, and method 1 to the nearest even number."""
    return "rint({0})" if params["rounding_method"] else "round({0})"


def _draw(_: Params, __: Sequence[np.dtype], result: np.dtype) -> str:
    """`at` and `lane` are variables of the visitor that the expression stands in."""
    key = "lax::Threefry(lax::KeyOfWords({0}, {1}), {2})"
    return f"lax::RandomBits<{C_TYPES[result]}>({key}, at.index + lane)"


_OPERATORS = dict(add="+", add_any="+", sub="-", mul="*")
_COMPARISONS = dict(lt="<", le="<=", gt=">", ge=">=", eq="==", ne="!=")
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_TOTAL_ORDERS = dict(eq_to="==", lt_to="<", le_to="<=")

# A primitive that is not listed is the CUDA function of the same name.
_USUAL: dict[str, Expression] = {
    **{name: f"{{0}} {x} {{1}}" for name, x in (_OPERATORS | _COMPARISONS | _BITWISE).items()},
    **{
        name: f"lax::TotalOrder({{0}}) {x} lax::TotalOrder({{1}})"
        for name, x in _TOTAL_ORDERS.items()
    },
    "copy": "{0}",
    "max": "lax::Max({0}, {1})",
    "min": "lax::Min({0}, {1})",
    "clamp": "lax::Min(lax::Max({0}, {1}), {2})",
    "select_n": _selection,
    "convert_element_type": _conversion,
    "bitcast_convert_type": _bitcast,
    "div": "{0} / {1}",
    "rem": "fmod({0}, {1})",
    "square": "{0} * {0}",
    "one_minus_square": "(1 + {0}) * (1 - {0})",
    "integer_pow": _power,
    "neg": "-{0}",
    "abs": "fabs({0})",
    "sign": "lax::Sign({0})",
    "lgamma": "lax::LogGamma({0})",
    "digamma": "lax::Digamma({0})",
    "bessel_i0e": "lax::ScaledBessel<0>({0})",
    "bessel_i1e": "lax::ScaledBessel<1>({0})",
    "nextafter": "nextafter({0}, {1})",
    "pow": "pow({0}, decltype(+{0})({1}))",
    "atan2": "atan2({0}, {1})",
    "logistic": "1 / (1 + exp(-{0}))",
    "erf_inv": "erfinv({0})",
    "is_finite": "isfinite({0})",
    "round": _rounding,
    "complex": "lax::FromParts({0}, {1})",
}
_ON_BOOLS: dict[str, Expression] = {"not": "!{0}"}
_ON_INTEGERS: dict[str, Expression] = {
    **{name: f"lax::Wrapping({{0}}) {x} {{1}}" for name, x in _OPERATORS.items()},
    "not": "~{0}",
    "shift_left": "lax::ShiftLeft({0}, {1})",
    "shift_right_logical": "lax::ShiftRightLogical({0}, {1})",
    "shift_right_arithmetic": "lax::ShiftRightArithmetic({0}, {1})",
    "population_count": "__popcll(lax::Unsigned({0}))",
    "clz": "__clzll(lax::Unsigned({0})) - (64 - 8 * sizeof({0}))",
    "div": "lax::Quotient({0}, {1})",
    "rem": "lax::Remainder({0}, {1})",
    "square": "lax::Wrapping({0}) * {0}",
    "one_minus_square": "1 - lax::Wrapping({0}) * {0}",
    "neg": "0 - lax::Wrapping({0})",
    "abs": "lax::Wrapping({0}) * lax::Sign({0})",
    draw_p.name: _draw,
}
_ON_COMPLEX: dict[str, Expression] = {
    "ne": "!({0} == {1})",
    "div": "Divide({0}, {1})",
    "abs": "hypot({0}.re, {0}.im)",
    "exp": "lax::Exp({0})",
    "log": "lax::Log({0})",
    "real": "{0}.re",
    "imag": "{0}.im",
    "conj": "Conj({0})",
}
