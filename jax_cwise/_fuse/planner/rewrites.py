"""Equations that XLA turns into elementwise work and reductions, and so can join regions.

XLA would do so too late for us, and no longer once a kernel of ours stood in the way.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_cwise._core import dtypes, precision, sharding
from jax_cwise._core.sharding import Aval
from jax_cwise._fuse.codegen import expressions
from jax_cwise._fuse.planner.graph import Graph, Jaxpr, Kind, Node, Value, types_in

# Beside elementwise work, what XLA's conditional simplifier is willing to run on both sides.
_CHEAP = frozenset(
    {*expressions.REDUCTIONS, "broadcast_in_dim", "concatenate", "dynamic_slice", "pad"}
    | {"reshape", "slice", "squeeze"}
)


def dot_as_a_sum(eqn: JaxprEqn) -> Jaxpr | None:
    """A `dot_general` that pairs the elements of two arrays, as `jnp.vdot` does, and sums them."""
    avals = types_in(eqn)
    left, right, result = avals
    (left_axes, right_axes), _ = eqn.params["dimension_numbers"]
    asks_for_an_algorithm = not isinstance(eqn.params["precision"], tuple | None)
    if result.shape or tuple(left_axes) != tuple(right_axes) or asks_for_an_algorithm:
        return None
    if not all(
        aval.dtype in dtypes.FLOAT.members and sharding.is_unsharded(aval) for aval in avals
    ):
        return None
    wide = max((dtypes.wide(aval.dtype) for aval in avals), key=lambda dtype: dtype.itemsize)

    def dot(x: Array, y: Array) -> Array:
        return jnp.sum(x.astype(wide) * y.astype(wide)).astype(result.dtype)

    return _traced(eqn, dot, left, right)


def branches_agree(eqn: JaxprEqn) -> bool:
    """Whether each branch's results are sharded as the `cond`'s. JAX does not always check that."""

    def specs(avals: Sequence[Aval]) -> list[tuple[Any, ...]]:
        return [sharding.spec_of(aval) for aval in avals if hasattr(aval, "sharding")]

    own = specs([var.aval for var in eqn.outvars])
    return all(specs(branch.out_avals) == own for branch in eqn.params["branches"])


def predicate_of(index: Value) -> Value | None:
    """The boolean that a `cond`'s index was made from."""
    node = index.node
    is_cast = node is not None and node.name == "convert_element_type"
    return node.inputs[0] if node and is_cast and node.inputs[0].aval.dtype == bool else None


def is_cheap(branch: Graph) -> bool:
    """If both of a `cond`'s are, XLA would run both and select, which spares the host a wait."""

    def is_simple(node: Node) -> bool:
        return node.kind is not Kind.OTHER or node.is_elementwise or node.name in _CHEAP

    only_hands_on = set(branch.outputs) <= set(branch.inputs)
    return not only_hands_on and all(is_simple(x) and not x.eqn.effects for x in branch.nodes)


def selection(eqn: JaxprEqn) -> Jaxpr | None:
    """From a `cond`'s predicate, and the results of one branch and then the other, to its own."""
    index: Aval = eqn.invars[0].aval
    results: list[Aval] = [var.aval for var in eqn.outvars]
    if not all(map(expressions.has_a_c_type, results)):
        return None
    if any(map(sharding.owes_a_sum, results)):
        return None

    def select(predicate: Array, if_false: list[Array], if_true: list[Array]) -> list[Array]:
        return [lax.select_n(predicate, *pair) for pair in zip(if_false, if_true, strict=True)]

    return _traced(eqn, select, index.update(dtype=jnp.dtype(bool)), results, results)


def _traced(eqn: JaxprEqn, function: Any, *avals: Any) -> Jaxpr:
    with eqn.ctx.manager, precision.enough_for(aval.dtype for aval in jax.tree.leaves(avals)):
        return jax.make_jaxpr(function)(*avals)
