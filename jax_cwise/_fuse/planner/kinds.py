"""What a kernel could do with one equation."""

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jax_cwise._core import columns, compat, sharding
from jax_cwise._core.sharding import Aval
from jax_cwise._fuse.codegen import expressions
from jax_cwise._fuse.codegen.patterns import Pattern
from jax_cwise._fuse.planner import accesses, primitives
from jax_cwise._fuse.planner.graph import BROADCASTS, Destination, Kind, Node, Read, Value, types_in


def without_idle_sharding(eqn: JaxprEqn) -> JaxprEqn:
    """The transpose of a cast states the sharding that its operand already has."""
    if primitives.name_of(eqn.primitive) != "convert_element_type":
        return eqn
    operand: Aval = eqn.invars[0].aval
    is_idle = eqn.params["sharding"] == operand.sharding
    return eqn.replace(params={**eqn.params, "sharding": None}) if is_idle else eqn


def changes_no_value(eqn: JaxprEqn, inputs: list[Value]) -> bool:
    match primitives.name_of(eqn.primitive):
        case "copy" | "stop_gradient" | "pvary" | "name":
            return True
        case "convert_element_type" if eqn.params["sharding"] is None:
            return eqn.params["new_dtype"] == inputs[0].aval.dtype
        case name if name in expressions.REDUCTIONS:
            return not eqn.params["axes"] and not sharding.owes_a_sum(eqn.outvars[0].aval)
        case "broadcast_in_dim" | "reshape" | "squeeze":
            return inputs[0].is_scalar and not sharding.owes_a_sum(eqn.outvars[0].aval)
    return False


def is_a_view(eqn: JaxprEqn) -> bool:
    """Whether the result is the operand's own elements, in their order, under another shape."""
    name = primitives.name_of(eqn.primitive)
    keeps_elements = name in ("reshape", "squeeze", "broadcast_in_dim", *expressions.REDUCTIONS)
    if not keeps_elements or compat.is_annotated(eqn):
        return False
    key = {"reshape": "dimensions", "broadcast_in_dim": "broadcast_dimensions"}.get(name, "")
    order = list(eqn.params.get(key) or ())  # That in which the operand's axes are laid out.
    source: Aval = eqn.invars[0].aval
    result: Aval = eqn.outvars[0].aval
    return (
        order == sorted(order)
        and source.size == result.size
        and result.ndim > 0  # A scalar is another kind of value than an array of one element.
        and source.dtype == result.dtype
        and source.dtype in expressions.C_TYPES
        and all(map(sharding.is_unsharded, (source, result)))
    )


def total_made_an_array(eqn: JaxprEqn, inputs: list[Value]) -> Node | None:
    """The reduction, if the equation only gives its scalar result some axes of size 1."""
    if primitives.name_of(eqn.primitive) not in ("broadcast_in_dim", "reshape"):
        return None
    source = inputs[0].node
    if source is None or source.kind is not Kind.REDUCE or not inputs[0].is_scalar:
        return None
    result: Aval = eqn.outvars[0].aval
    has_one_element = result.ndim > 0 and result.size == 1
    return source if has_one_element and all(map(accesses.suit, (eqn, source.eqn))) else None


def suits_regions(eqn: JaxprEqn) -> bool:
    """Whether regions could do all of a tree op's work."""
    avals: list[Aval] = [var.aval for var in eqn.invars]
    leaves = columns.leaves(columns.split(avals, eqn.params["counts"]))
    return not eqn.params.get("kept") and all(
        len({aval.shape for aval in leaf} - {()}) <= 1
        and all(aval.dtype in expressions.C_TYPES for aval in leaf)
        for leaf in leaves
    )


def stacked_scalars(eqn: JaxprEqn, inputs: list[Value]) -> list[Value] | None:
    """The elements of a vector that the equation puts together from scalars."""
    avals = types_in(eqn)
    if primitives.name_of(eqn.primitive) not in ("stack", "concatenate") or avals[-1].ndim != 1:
        return None
    scalars = []
    for value, aval in zip(inputs, avals, strict=False):
        if value.node and value.node.kind is Kind.STACK:
            scalars += value.node.inputs
        elif value.is_scalar and aval.size == 1 and aval.dtype in expressions.C_TYPES:
            scalars.append(value)
        else:
            return None
    return scalars


class Sorted(NamedTuple):
    """The fields of `Node` that say what it is."""

    kind: Kind
    reason: str = ""
    reads: Sequence[Read] = ()
    kept: Pattern | None = None
    destination: Destination | None = None


def of(eqn: JaxprEqn, inputs: list[Value], is_unsharded: bool) -> Sorted:
    name = primitives.name_of(eqn.primitive)
    if reason := _why_no_kernel_could(eqn):
        return Sorted(Kind.OTHER, reason)
    if name in expressions.REDUCTIONS:
        return _of_a_reduction(eqn, inputs[0], is_unsharded)
    if is_unsharded and (written := accesses.row_written(eqn, inputs)):
        row, destination = written
        return Sorted(Kind.PUT, reads=[accesses.through(row)], destination=destination)

    avals = types_in(eqn)
    *types, result = (aval.dtype for aval in avals)
    if expressions.template(name, eqn.params, types, result) is None:
        return Sorted(Kind.OTHER, "is not an elementwise op that kernels have")
    arrays = [aval for aval, value in zip(avals, inputs, strict=False) if not value.is_scalar]
    if not arrays:
        return Sorted(Kind.SCALAR)
    is_plain = all(aval.shape == avals[-1].shape for aval in arrays)
    if is_plain and any(sharding.spec_of(aval) != sharding.spec_of(avals[-1]) for aval in arrays):
        return Sorted(Kind.OTHER, "mixes shardings")
    reads = list(map(Read, inputs))
    if is_plain and reads == list(map(accesses.through, inputs)):
        return Sorted(Kind.MAP, reads=reads)
    if is_unsharded and accesses.suit(eqn) and (found := accesses.reads_of(eqn, inputs)):
        return Sorted(Kind.MAP, reads=found)
    return Sorted(Kind.MAP, reads=reads) if is_plain else Sorted(Kind.OTHER, BROADCASTS)


def _why_no_kernel_could(eqn: JaxprEqn) -> str | None:
    avals = types_in(eqn)
    if eqn.effects:
        return "has an effect"
    if compat.is_annotated(eqn):
        return "carries instructions for XLA"
    if len(eqn.outvars) != 1:
        return "is not elementwise"
    types = (getattr(aval, "dtype", None) for aval in avals)
    if unknown := [dtype for dtype in types if dtype not in expressions.C_TYPES]:
        return f"has dtype {unknown[0]}"
    if any(aval.size == 0 for aval in avals):
        return "is empty"
    if any(map(sharding.owes_a_sum, avals)):
        return "is reduced or unreduced over a mesh axis"
    return None


def _of_a_reduction(eqn: JaxprEqn, operand: Value, is_unsharded: bool) -> Sorted:
    result: Aval = eqn.outvars[0].aval
    is_plain = result.dtype == operand.aval.dtype and expressions.knows_all(eqn.params)
    if operand.is_scalar or not is_plain:
        return Sorted(Kind.OTHER, "is not a reduction that kernels have")
    if result.shape == ():
        return Sorted(Kind.REDUCE, reads=[Read(operand)])
    if is_unsharded and accesses.suit(eqn) and (kept := accesses.kept_by(eqn)) is not None:
        return Sorted(Kind.REDUCE, reads=[Read(operand)], kept=kept)
    return Sorted(Kind.OTHER, "reduces some axes of a sharded array, or too many separate ones")
