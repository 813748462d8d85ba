"""Broadcasts, partial reductions and slabs: the accesses beyond elementwise that kernels have.

All of these need static shapes and unsharded arrays.
"""

from jax import lax
from jax.extend.core import JaxprEqn

from jax_cwise._compiler.cuda.scalars import has_a_c_type
from jax_cwise._compiler.ir.graph import Node, Value, types_in
from jax_cwise._compiler.ir.primitives import Trait
from jax_cwise._compiler.leaves.codegen import patterns
from jax_cwise._compiler.leaves.codegen.patterns import Pattern
from jax_cwise._compiler.leaves.work import Destination, Makers, Read
from jax_cwise._core import compat, sharding
from jax_cwise._core.sharding import Aval


def apply_to(eqn: JaxprEqn) -> bool:
    return not compat.is_annotated(eqn) and all(
        has_a_c_type(aval)
        and isinstance(aval.size, int)
        and aval.size > 0
        and sharding.is_unsharded(aval)
        for aval in types_in(eqn)
    )


def reads_of(node: Node, makers: Makers) -> list[Read] | None:
    """Returns an elementwise node's reads, if one traversal can follow all of its broadcasts."""
    *operands, result = types_in(node.eqn)

    def read(x: Value, aval: Aval) -> Read:
        if x.is_scalar or aval.shape == result.shape:
            return read_through(x, makers)
        axes = (axis for axis, size in enumerate(aval.shape) if size != 1)
        return Read(x, patterns.of(result.shape, axes))

    reads = list(map(read, node.inputs, operands))
    return reads if patterns.grid_for(result.size, (x.pattern for x in reads), ()) else None


def kept_by(eqn: JaxprEqn) -> Pattern | None:
    """Returns the axes that a reduction keeps, or None if no traversal can keep them."""
    operand: Aval = eqn.invars[0].aval
    kept = patterns.of(operand.shape, set(range(operand.ndim)) - set(eqn.params["axes"]))
    return kept if patterns.grid_for(operand.size, (), kept) else None


def read_through(x: Value, makers: Makers) -> Read:
    """Returns a read of the array that `x` is a broadcast or slab of, so `x` is never written."""
    node = makers.get(x)
    if node is None or not node.has(Trait.READ_THROUGH) or not apply_to(node.eqn):
        return Read(x)
    source = node.inputs[0]
    whole: Aval = node.eqn.invars[0].aval
    if node.name == "dynamic_slice":
        is_a_slab = not source.is_scalar and _is_a_slab(x.aval, whole)
        return Read(source, slab=node.inputs[1]) if is_a_slab else Read(x)
    placed = node.eqn.params["broadcast_dimensions"]
    axes = [axis for axis, size in zip(placed, whole.shape, strict=True) if size != 1]
    if axes != sorted(axes) or whole.size == x.aval.size:
        return Read(x)
    return Read(source, patterns.of(x.aval.shape, axes))


def slab_written(node: Node) -> tuple[Value, Destination] | None:
    """Returns the new slab and its place, if the node is like `buffer.at[i].set(slab)`."""
    name, eqn, inputs = node.name, node.eqn, node.inputs
    if name not in ("dynamic_update_slice", "scatter") or inputs[0].is_scalar or not apply_to(eqn):
        return None
    avals: list[Aval] = [atom.aval for atom in eqn.invars]
    if name == "dynamic_update_slice":
        is_a_slab = _is_a_slab(avals[1], avals[0])
        return (inputs[1], Destination(inputs[0], inputs[2], True)) if is_a_slab else None
    whole, indices, update = avals
    sets_a_slab = lax.ScatterDimensionNumbers(tuple(range(update.ndim)), (0,), (0,))
    if eqn.params["dimension_numbers"] != sets_a_slab:
        return None
    if not inputs[1].is_scalar or indices.shape != (1,) or update.shape != whole.shape[1:]:
        return None
    if whole.shape[0] == 1 or update.ndim == 0:
        return None
    clamps = eqn.params["mode"] == lax.GatherScatterMode.CLIP
    return inputs[2], Destination(inputs[0], inputs[1], clamps)


def _is_a_slab(part: Aval, whole: Aval) -> bool:
    return whole.ndim > 1 and whole.shape[0] > 1 and part.shape == (1, *whole.shape[1:])
