"""The one way from a lowering rule to a kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_cwise._core import native, routes

# It exists only while a program is lowered, and so needs no other rules.
_call_p = Primitive("cwise_kernel")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *_, results, **__: results)


def call(
    op: str,
    operands: Sequence[Array],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int],
    **attributes: Any,
) -> list[Array]:
    """Calls an op's handler. `aliases` maps operands to the results that take their buffers."""
    return _call_p.bind(
        *operands,
        op=op,
        results=tuple(jax.core.ShapedArray(result.shape, result.dtype) for result in results),
        aliases=tuple(aliases.items()),
        attributes=tuple(attributes.items()),
    )


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, op: str, **params: Any) -> list[Any]:
    """The call, between barriers that give each operand and result a buffer of its own.

    Without them, XLA's dynamic-slice fusion passes pointers into the array that an operand is
    sliced from, or that a result updates. Those may be misaligned, and may overlap each other.
    """
    name_of = native.lone_target_name if routes.is_for_one_device(ctx) else native.target_name
    rule = jax.ffi.ffi_lowering(name_of(op), operand_output_aliases=dict(params["aliases"]))
    # An argument of the program is no slice, and each barrier takes XLA time to compile.
    guarded = (x if main_function_of(x) is not None else _barrier(x) for x in operands)
    results = rule(ctx, *guarded, **dict(params["attributes"]))
    return list(map(_barrier, results))


def _barrier(value: Any) -> Any:
    """One for each value: XLA would set memory aside for the tuple that a joint barrier takes."""
    return stablehlo.OptimizationBarrierOp([value]).results[0]


def main_function_of(value: Any) -> Any:
    """The module's main function if the value is one of its arguments, and otherwise None."""
    if not isinstance(value, ir.BlockArgument):
        return None
    function = value.owner.owner
    is_main = "sym_name" in function.attributes and str(function.attributes["sym_name"]) == '"main"'
    return function if is_main else None


mlir.register_lowering(_call_p, _lower, cacheable=False)  # A cached rule cannot see its operands.
