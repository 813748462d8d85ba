"""Equations that XLA turns into elementwise work and reductions, and so can join regions.

XLA would do so too late for us, and no longer once a kernel of ours stood in the way.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_cwise._compiler.cuda.scalars import has_a_c_type
from jax_cwise._compiler.ir.graph import Graph, Jaxpr, Node, Value, reachable, types_in
from jax_cwise._compiler.ir.primitives import Trait
from jax_cwise._compiler.leaves.simplify import classify, own_ops
from jax_cwise._compiler.leaves.work import Kind
from jax_cwise._compiler.reasons import Reason
from jax_cwise._core import cost, dtypes, precision, sharding
from jax_cwise._core.op import Op
from jax_cwise._core.sharding import Aval


def is_a_sum_of_products(node: Node) -> bool:
    """Returns whether the node multiplies two arrays elementwise and sums, like `jnp.vdot`."""
    if node.name != "dot_general" or not node.outputs[0].is_scalar:
        return False
    (left_axes, right_axes), _ = node.eqn.params["dimension_numbers"]
    return (
        tuple(left_axes) == tuple(right_axes)
        and isinstance(node.eqn.params["precision"], tuple | None)  # It asks for no algorithm.
        and all(
            x.dtype in dtypes.FLOAT.members and sharding.is_unsharded(x) for x in types_in(node.eqn)
        )
    )


def dot_as_a_sum(eqn: JaxprEqn) -> Jaxpr:
    left, right, result = avals = types_in(eqn)
    wide = max((dtypes.wide(aval.dtype) for aval in avals), key=lambda dtype: dtype.itemsize)

    def dot(x: Array, y: Array) -> Array:
        return jnp.sum(x.astype(wide) * y.astype(wide)).astype(result.dtype)

    return _traced(eqn, dot, left, right)


def branches_agree(eqn: JaxprEqn) -> bool:
    """Returns whether each branch's results have the `cond`'s shardings. JAX may not check."""

    def specs(avals: Sequence[Aval]) -> list[tuple[Any, ...]]:
        return [sharding.spec_of(aval) for aval in avals if hasattr(aval, "sharding")]

    expected = specs([var.aval for var in eqn.outvars])
    return all(specs(branch.out_avals) == expected for branch in eqn.params["branches"])


def predicate_of(index: Value, makers: Mapping[Value, Node]) -> Value | None:
    """Returns the boolean that a `cond`'s index was cast from, if any."""
    node = makers.get(index)
    is_cast = node is not None and node.name == "convert_element_type"
    return node.inputs[0] if node and is_cast and node.inputs[0].aval.dtype == bool else None


def runs_both_branches(cond: Node) -> bool:
    """Returns whether XLA would run both branches and select, which spares the host a wait."""
    return _can_select(cond) and all(_is_cheap(x.graph) for x in cond.bodies)


def only_picks_small_arrays(cond: Node) -> bool:
    """Returns whether the branches only choose among small arrays, as they often do in NUTS.

    XLA keeps such a `cond`, and spends a launch on copying each result.
    """
    is_small = sum(cost.round_trip(x.aval) for x in cond.outputs) <= cost.OUR_LAUNCH
    return is_small and _can_select(cond) and not any(_work_in(x.graph) for x in cond.bodies)


def _can_select(cond: Node) -> bool:
    are_plain = (has_a_c_type(x.aval) and not sharding.owes_a_sum(x.aval) for x in cond.outputs)
    return len(cond.bodies) == 2 and all(are_plain)


def _work_in(branch: Graph[Node]) -> list[Node]:
    return [x for x in branch.without_dead_nodes().nodes if not classify.changes_no_value(x)]


def _is_cheap(branch: Graph[Node]) -> bool:
    def is_cheap(node: Node) -> bool:
        if node.name == "cond":
            has_predicate = predicate_of(node.inputs[0], branch.makers) is not None
            return has_predicate and branches_agree(node.eqn) and runs_both_branches(node)
        if Op.of(node.eqn.primitive):
            return own_ops.why_it_keeps_its_kernel(node) is not Reason.OWN_KERNEL
        found = classify.of(node, {}, is_unsharded=False)
        is_elementwise = found.kind is not Kind.OTHER or found.reason is Reason.BROADCAST
        return is_elementwise or node.has(Trait.CHEAP) or is_a_sum_of_products(node)

    work = _work_in(branch)
    only_forwards = not work and _only_returns_arguments(branch)
    return not only_forwards and all(not x.eqn.effects and is_cheap(x) for x in work)


def _only_returns_arguments(branch: Graph[Node]) -> bool:
    """Returns whether a branch without work returns only its arguments, and no constant."""
    sources = reachable(
        branch.outputs, lambda x: branch.makers[x].inputs if x in branch.makers else ()
    )
    return all(x.constant is None for x in sources)


def selection(eqn: JaxprEqn) -> Jaxpr:
    """Returns a jaxpr that selects a `cond`'s results, given its predicate and both branches'."""
    index: Aval = eqn.invars[0].aval
    results: list[Aval] = [var.aval for var in eqn.outvars]

    def select(predicate: Array, if_false: list[Array], if_true: list[Array]) -> list[Array]:
        return [lax.select_n(predicate, *pair) for pair in zip(if_false, if_true, strict=True)]

    return _traced(eqn, select, index.update(dtype=jnp.dtype(bool)), results, results)


def _traced(eqn: JaxprEqn, function: Any, *avals: Any) -> Jaxpr:
    with eqn.ctx.manager, precision.enough_for(aval.dtype for aval in jax.tree.leaves(avals)):
        return jax.make_jaxpr(function)(*avals)
