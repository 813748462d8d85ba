"""Classifies one node by what a kernel could do with it. `makers` maps values to their nodes."""

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jax_cwise._compiler.cuda.scalars import has_a_c_type
from jax_cwise._compiler.ir import primitives
from jax_cwise._compiler.ir.graph import Node, Value, types_in
from jax_cwise._compiler.ir.primitives import Trait
from jax_cwise._compiler.leaves.codegen.patterns import Pattern
from jax_cwise._compiler.leaves.simplify import accesses
from jax_cwise._compiler.leaves.work import Destination, Kind, Makers, Read, Work
from jax_cwise._compiler.reasons import Reason
from jax_cwise._core import compat, sharding
from jax_cwise._core.sharding import Aval


def without_redundant_sharding(eqn: JaxprEqn) -> JaxprEqn:
    """Drops a cast's sharding if its operand already has it, as in the transpose of a cast."""
    if primitives.name_of(eqn.primitive) != "convert_element_type":
        return eqn
    operand: Aval = eqn.invars[0].aval
    is_idle = eqn.params["sharding"] == operand.sharding
    return eqn.replace(params={**eqn.params, "sharding": None}) if is_idle else eqn


def changes_no_value(node: Node) -> bool:
    params = node.eqn.params
    if node.name == "convert_element_type" and params["sharding"] is None:
        return params["new_dtype"] == node.inputs[0].aval.dtype
    if node.has(Trait.RESHAPES) and not sharding.owes_a_sum(node.outputs[0].aval):
        return not params["axes"] if node.info.combiner else node.inputs[0].is_scalar
    return node.has(Trait.IDENTITY)


def is_a_view(node: Node) -> bool:
    """Returns whether the result has the operand's elements in order, under another shape."""
    if not node.has(Trait.RESHAPES) or compat.is_annotated(node.eqn):
        return False
    key = {"reshape": "dimensions", "broadcast_in_dim": "broadcast_dimensions"}.get(node.name, "")
    order = list(node.eqn.params.get(key) or ())  # Of the operand's axes in the result.
    source, *_, result = types_in(node.eqn)
    return (
        order == sorted(order)
        and source.size == result.size
        and result.ndim > 0  # A scalar is another kind of value than an array of one element.
        and source.dtype == result.dtype
        and has_a_c_type(source)
        and all(map(sharding.is_unsharded, (source, result)))
    )


def total_made_an_array(node: Node, makers: Makers) -> Work | None:
    """Returns the reduction whose scalar result the node only gives axes of size 1, if any."""
    if node.name not in ("broadcast_in_dim", "reshape") or not node.inputs[0].is_scalar:
        return None
    source, result = makers.get(node.inputs[0]), node.outputs[0].aval
    if source is None or source.kind is not Kind.REDUCE:
        return None
    has_one_element = result.ndim > 0 and result.size == 1
    return (
        source if has_one_element and all(map(accesses.apply_to, (node.eqn, source.eqn))) else None
    )


def stacked_scalars(node: Node, inputs: list[Value], makers: Makers) -> list[Value] | None:
    """Returns the scalars from which the node builds a vector, or None if it does not."""
    if node.name not in ("stack", "concatenate") or len(node.outputs[0].shape) != 1:
        return None
    scalars = []
    for value, aval in zip(inputs, types_in(node.eqn), strict=False):
        if value in makers and makers[value].kind is Kind.STACK:
            scalars += makers[value].inputs
        elif value.is_scalar and aval.size == 1 and has_a_c_type(aval):
            scalars.append(value)
        else:
            return None
    return scalars


class Classification(NamedTuple):
    """The fields of `Work` that classify a node."""

    kind: Kind
    reason: Reason | None = None
    reads: Sequence[Read] = ()
    kept: Pattern | None = None
    destination: Destination | None = None


def of(node: Node, makers: Makers, is_unsharded: bool) -> Classification:
    eqn, inputs = node.eqn, node.inputs
    if eqn.primitive is primitives.draw_p:
        return Classification(Kind.MAP, reads=list(map(Read, inputs[:3])))
    if reason := _why_no_kernel_could(eqn):
        return Classification(Kind.OTHER, reason)
    if node.info.combiner:
        return _of_a_reduction(eqn, inputs[0], is_unsharded)
    if is_unsharded and (written := accesses.slab_written(node)):
        slab, destination = written
        reads = [accesses.read_through(slab, makers)]
        return Classification(Kind.PUT, reads=reads, destination=destination)

    avals = types_in(eqn)
    *types, result = (aval.dtype for aval in avals)
    is_supported = primitives.is_supported(node.name, types, result)
    if not (is_supported and primitives.states_no_sharding(eqn.params)):
        return Classification(Kind.OTHER, Reason.UNKNOWN_PRIMITIVE)
    arrays = [aval for aval, value in zip(avals, inputs, strict=False) if not value.is_scalar]
    if not arrays:
        return Classification(Kind.SCALAR)
    is_plain = all(aval.shape == avals[-1].shape for aval in arrays)
    if is_plain and any(sharding.spec_of(aval) != sharding.spec_of(avals[-1]) for aval in arrays):
        return Classification(Kind.OTHER, Reason.MIXED_SHARDINGS)
    reads = list(map(Read, inputs))
    if is_plain and reads == [accesses.read_through(x, makers) for x in inputs]:
        return Classification(Kind.MAP, reads=reads)
    if is_unsharded and accesses.apply_to(eqn) and (found := accesses.reads_of(node, makers)):
        return Classification(Kind.MAP, reads=found)
    if is_plain:
        return Classification(Kind.MAP, reads=reads)
    return Classification(Kind.OTHER, Reason.BROADCAST)


def _why_no_kernel_could(eqn: JaxprEqn) -> Reason | None:
    avals = types_in(eqn)
    if eqn.effects:
        return Reason.EFFECT
    if compat.is_annotated(eqn):
        return Reason.ANNOTATED
    if len(eqn.outvars) != 1:
        return Reason.SEVERAL_RESULTS
    if not all(map(has_a_c_type, avals)):
        return Reason.DTYPE
    if any(aval.size == 0 for aval in avals):
        return Reason.EMPTY
    return Reason.UNREDUCED if any(map(sharding.owes_a_sum, avals)) else None


def _of_a_reduction(eqn: JaxprEqn, operand: Value, is_unsharded: bool) -> Classification:
    result: Aval = eqn.outvars[0].aval
    is_plain = result.dtype == operand.aval.dtype and primitives.states_no_sharding(eqn.params)
    if operand.is_scalar or not is_plain:
        return Classification(Kind.OTHER, Reason.UNKNOWN_REDUCTION)
    if result.shape == ():
        return Classification(Kind.REDUCE, reads=[Read(operand)])
    if is_unsharded and accesses.apply_to(eqn) and (kept := accesses.kept_by(eqn)) is not None:
        return Classification(Kind.REDUCE, reads=[Read(operand)], kept=kept)
    return Classification(Kind.OTHER, Reason.AXES)
