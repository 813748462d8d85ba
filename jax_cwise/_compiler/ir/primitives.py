"""All that the compiler knows of each of JAX's primitives.

An expression is C++ with XLA's semantics. In it, `{0}` is an operand, widened if it has half
precision, and `lax::` is kernels/device/lax.cuh.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, primitives

from jax_cwise._compiler.cuda.scalars import ALL_C_TYPES, C_TYPES
from jax_cwise._compiler.ir import parameters
from jax_cwise._core import compat

# Its rules are in `frontend/primitive.py`.
fuse_p = Primitive("cwise_fuse")
# Its rules are in `leaves/simplify/draws.py`.
draw_p = Primitive("cwise_draw")
# The rules of these three are in `loops/rules/flags.py`.
own_vote_p, fail_if_p = Primitive("cwise_own_vote"), Primitive("cwise_fail_if")
spend_time_p = Primitive("cwise_spend_time")

Params = Mapping[str, Any]
# The text, or a function of the parameters, the operands' dtypes and the result's that gives it.
Expression = str | Callable[[Params, Sequence[np.dtype], np.dtype], str | None] | None


class Trait(enum.Flag):
    IDENTITY = enum.auto()  # Its result is its operand.
    RESHAPES = enum.auto()  # It may only give the operand's elements another shape.
    READ_THROUGH = enum.auto()  # A kernel may read its operand in place of its result.
    EXACT = enum.auto()  # It never rounds a float.
    LOOP = enum.auto()
    PRODUCT = enum.auto()
    # The rest say what XLA does with it, as it does with any elementwise primitive.
    CHEAP = enum.auto()  # It may run it in a branch that is not taken.
    ON_THE_FLY = enum.auto()  # It computes it inside the kernel that reads it.
    ABSORBS = enum.auto()  # It computes its operands on the fly.
    VIEW = enum.auto()  # It gives it its operand's buffer.


class Rule(NamedTuple):
    on_bools: Expression = None
    on_integers: Expression = None
    on_floats: Expression = None
    on_complex: Expression = None
    code_size: int = 1  # Roughly how long NVRTC takes over one use, in additions.
    repeats: str = ""  # For a reduction, the elementwise primitive.
    traits: Trait = Trait(0)

    @property
    def is_elementwise(self) -> bool:
        return any((self.on_bools, self.on_integers, self.on_floats, self.on_complex))


def _on_any(expression: Expression, **rest: Any) -> Rule:
    return Rule(expression, expression, expression, **rest)


def _on_numbers(integers: Expression, floats: Expression, **rest: Any) -> Rule:
    return Rule(None, integers, floats, **rest)


def _arithmetic(integers: Expression, inexact: Expression, **rest: Any) -> Rule:
    return Rule(None, integers, inexact, inexact, **rest)


def _wrapping(symbol: str) -> Rule:
    return _arithmetic(f"lax::Wrapping({{0}}) {symbol} {{1}}", f"{{0}} {symbol} {{1}}")


def _functions(names: str, code_size: int) -> dict[str, Rule]:
    return {name: Rule(on_floats=f"{name}({{0}})", code_size=code_size) for name in names.split()}


def _having(traits: Trait, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(traits=traits))


def _selection(_: Params, operands: Sequence[np.dtype], __: np.dtype) -> str:
    cases = [f"{{0}} <= {k} ? {{{k + 1}}} : " for k in range(len(operands) - 2)]
    return "".join(cases) + f"{{{len(operands) - 1}}}"


def _conversion(_: Params, operands: Sequence[np.dtype], result: np.dtype) -> str | None:
    if operands[0].kind == "c":
        if result.kind == "c":
            return f"{ALL_C_TYPES[result]}({{0}}.re, {{0}}.im)"
        return "{0}.re" if _is_float(result) else None
    if result.kind == "b":
        return "{0} != 0"
    if _is_float(operands[0]):
        return "{0}" if _is_float(result) else f"lax::ToInteger<{C_TYPES[result]}>({{0}})"
    return "double({0})" if _is_float(result) and result.itemsize == 2 else "{0}"


def _bitcast(_: Params, operands: Sequence[np.dtype], result: np.dtype) -> str | None:
    is_elementwise = operands[0].itemsize == result.itemsize and result in C_TYPES
    return f"BitCast<{C_TYPES[result]}>({{raw}})" if is_elementwise else None


def _power(params: Params, operands: Sequence[np.dtype], _: np.dtype) -> str:
    base = "{0}" if _is_float(operands[0]) else "lax::Wrapping({0})"
    return f"lax::Power<{int(params['y'])}>({base})"


def _rounding(params: Params, *_: Any) -> str:
    """The methods are away from zero, and to nearest even."""
    return "rint({0})" if params["rounding_method"] else "round({0})"


def _in_total_order(symbol: str) -> Rule:
    """Widening a float16 would lose the sign of a NaN."""
    text = f"lax::TotalOrder({{0}}) {symbol} lax::TotalOrder({{1}})"
    return _on_any(lambda _, operands, __: None if operands[0] == np.float16 else text)


def _next_after(_: Params, __: Sequence[np.dtype], result: np.dtype) -> str | None:
    return "nextafter({0}, {1})" if result.itemsize > 2 else None


def _draw(_: Params, __: Sequence[np.dtype], result: np.dtype) -> str:
    """`at` and `lane` are a visitor's."""
    key = "lax::Threefry(lax::KeyOfWords({0}, {1}), {2})"
    return f"lax::RandomBits<{C_TYPES[result]}>({key}, at.index + lane)"


THREEFRY_SIZE = 70
_ORDERS = dict(lt="<", le="<=", gt=">", ge=">=")
_TOTAL_ORDERS = dict(eq_to="==", lt_to="<", le_to="<=")
_BITWISE = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}"}
_REDUCTIONS = {"sum": "add", "max": "max", "min": "min", "and": "and", "or": "or"}
_REDUCING = Trait.RESHAPES | Trait.CHEAP | Trait.ABSORBS
_MOVING = Trait.CHEAP | Trait.ON_THE_FLY

RULES: dict[str, Rule] = {
    **{name: _on_any(f"{{0}} {symbol} {{1}}") for name, symbol in _ORDERS.items()},
    **{name: _in_total_order(symbol) for name, symbol in _TOTAL_ORDERS.items()},
    "eq": _on_any("{0} == {1}", on_complex="{0} == {1}"),
    "ne": _on_any("{0} != {1}", on_complex="!({0} == {1})"),
    "copy": _on_any("{0}", traits=Trait.IDENTITY),
    "max": _on_any("lax::Max({0}, {1})"),
    "min": _on_any("lax::Min({0}, {1})"),
    "clamp": _on_any("lax::Min(lax::Max({0}, {1}), {2})"),
    "select_n": _on_any(_selection),
    "convert_element_type": _on_any(_conversion, on_complex=_conversion),
    "bitcast_convert_type": _on_any(_bitcast),
    # Bits.
    **{name: Rule(text, text) for name, text in _BITWISE.items()},
    "not": Rule("!{0}", "~{0}"),
    "shift_left": Rule(on_integers="lax::ShiftLeft({0}, {1})"),
    "shift_right_logical": Rule(on_integers="lax::ShiftRightLogical({0}, {1})"),
    "shift_right_arithmetic": Rule(on_integers="lax::ShiftRightArithmetic({0}, {1})"),
    "population_count": Rule(on_integers="__popcll(lax::Unsigned({0}))"),
    "clz": Rule(on_integers="__clzll(lax::Unsigned({0})) - (64 - 8 * sizeof({0}))"),
    # Arithmetic.
    "add": _wrapping("+"),
    "add_any": _wrapping("+"),
    "sub": _wrapping("-"),
    "mul": _wrapping("*"),
    "div": Rule(None, "lax::Quotient({0}, {1})", "{0} / {1}", "Divide({0}, {1})", code_size=10),
    "rem": _on_numbers("lax::Remainder({0}, {1})", "fmod({0}, {1})", code_size=50),
    "square": _arithmetic("lax::Wrapping({0}) * {0}", "{0} * {0}"),
    "one_minus_square": _on_numbers("1 - lax::Wrapping({0}) * {0}", "(1 + {0}) * (1 - {0})"),
    "integer_pow": _arithmetic(_power, _power),
    "neg": _arithmetic("0 - lax::Wrapping({0})", "-{0}", traits=Trait.EXACT),
    "abs": _on_numbers(
        "lax::Wrapping({0}) * lax::Sign({0})",
        "fabs({0})",
        on_complex="hypot({0}.re, {0}.im)",
        traits=Trait.EXACT,
    ),
    "sign": _on_numbers("lax::Sign({0})", "lax::Sign({0})"),
    # Functions of floats.
    **_functions("floor ceil sqrt rsqrt cbrt exp2 expm1 log2 log1p erf erfc", 10),
    **_functions("asin acos atan sinh cosh tanh asinh acosh atanh", 10),
    **_functions("sin cos tan", 50),
    "lgamma": Rule(on_floats="lax::LogGamma({0})", code_size=100),
    "exp": Rule(on_floats="exp({0})", on_complex="lax::Exp({0})", code_size=10),
    "log": Rule(on_floats="log({0})", on_complex="lax::Log({0})", code_size=10),
    "digamma": Rule(on_floats="lax::Digamma({0})", code_size=150),
    "bessel_i0e": Rule(on_floats="lax::ScaledBessel<0>({0})", code_size=150),
    "bessel_i1e": Rule(on_floats="lax::ScaledBessel<1>({0})", code_size=150),
    "nextafter": Rule(on_floats=_next_after, code_size=10),
    "pow": Rule(on_floats="pow({0}, decltype(+{0})({1}))", code_size=50),
    "atan2": Rule(on_floats="atan2({0}, {1})", code_size=50),
    "logistic": Rule(on_floats="1 / (1 + exp(-{0}))", code_size=10),
    "erf_inv": Rule(on_floats="erfinv({0})", code_size=10),
    "is_finite": Rule(on_floats="isfinite({0})"),
    "round": Rule(on_floats=_rounding),
    draw_p.name: Rule(on_integers=_draw, code_size=THREEFRY_SIZE),
    # The parts of complex numbers.
    "complex": Rule(on_floats="lax::FromParts({0}, {1})"),
    "real": Rule(on_complex="{0}.re"),
    "imag": Rule(on_complex="{0}.im"),
    "conj": Rule(on_complex="Conj({0})"),
    # Those that are not elementwise.
    **{f"reduce_{x}": Rule(repeats=name, traits=_REDUCING) for x, name in _REDUCTIONS.items()},
    **_having(Trait.IDENTITY, "stop_gradient pvary name random_clone"),
    **_having(Trait.RESHAPES | Trait.CHEAP | Trait.VIEW, "reshape squeeze"),
    **_having(_MOVING | Trait.READ_THROUGH | Trait.RESHAPES, "broadcast_in_dim"),
    **_having(_MOVING | Trait.READ_THROUGH, "dynamic_slice"),
    **_having(_MOVING, "concatenate pad slice"),
    **_having(Trait.VIEW, "sharding_constraint"),
    **_having(Trait.ON_THE_FLY, "gather iota random_bits rev split stack tile transpose unstack"),
    **_having(Trait.ABSORBS, "argmax argmin dynamic_update_slice"),
    **_having(Trait.ABSORBS | Trait.PRODUCT, "conv_general_dilated dot_general"),
    **_having(Trait.LOOP, "scan while"),
}
REDUCTION_OF = {rule.repeats: name for name, rule in RULES.items() if rule.repeats}

_PUBLIC = [x for module in (lax, lax.linalg, primitives) for x in vars(module).values()]
_PRIVATE = [
    compat.private("jax._src.core", "pvary_p"),
    compat.private("jax._src.shard_map", "shard_map_p"),
    compat.private("jax._src.lax.lax", "empty_p"),
    compat.private("jax._src.lax.linalg", "geqrf_p"),
    compat.private("jax._src.random.prng", "random_wrap_p"),
    compat.private("jax._src.random.prng", "random_unwrap_p"),
    compat.private("jax._src.random.core", "random_clone_p"),
    compat.private("jax._src.random.core", "_random_poisson_p"),
]
_NAMES = {
    primitive: primitive.name
    for primitive in [*_PUBLIC, *_PRIVATE, draw_p, own_vote_p, fail_if_p, spend_time_p]
    if isinstance(primitive, Primitive)
}
_NAMES[primitives.closed_call_p] = "closed_call"  # JAX 0.11 renamed it.
UNKNOWN = Rule()


def name_of(primitive: Primitive) -> str:
    """The name of one of JAX's own, and "" for any other, since anyone may name one "add"."""
    return _NAMES.get(primitive, "")


def rule_of(primitive: Primitive) -> Rule:
    return RULES.get(name_of(primitive), UNKNOWN)


def unknown_parameter_in(eqn: JaxprEqn) -> str | None:
    rule = rule_of(eqn.primitive)
    is_plain = rule.is_elementwise or Trait.IDENTITY in rule.traits
    return parameters.first_unknown(name_of(eqn.primitive), eqn.params, is_plain)


def name_in(eqn: JaxprEqn) -> str:
    return "" if unknown_parameter_in(eqn) else name_of(eqn.primitive)


def states_no_sharding(params: Params) -> bool:
    return params.get("sharding") is None and params.get("out_sharding") is None


def expression(
    rule: Rule, params: Params, operands: Sequence[np.dtype], result: np.dtype
) -> str | None:
    """That of an elementwise primitive, or None if kernels lack it. It is cast to `result`."""
    if not (operands and states_no_sharding(params) and {*operands, result} <= ALL_C_TYPES.keys()):
        return None
    by_kind = dict(b=rule.on_bools, i=rule.on_integers, u=rule.on_integers, c=rule.on_complex)
    found = by_kind.get(operands[0].kind, rule.on_floats)
    return found(params, operands, result) if callable(found) else found


def identity(reduction: str, dtype: np.dtype) -> np.ndarray:
    """The result of a reduction over no elements."""
    zero = np.zeros((), dtype)
    if reduction == "reduce_and":
        return ~zero
    limits: tuple[Any, Any] = (-np.inf, np.inf) if _is_float(dtype) else (False, True)
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else limits
    return np.asarray({"reduce_max": low, "reduce_min": high}.get(reduction, zero), dtype)


def _is_float(dtype: np.dtype) -> bool:
    return dtype.kind not in "biu"
