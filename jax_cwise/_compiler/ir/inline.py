"""From a jaxpr to a graph without calls. It keeps every shape, and all its control flow."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal
from jax.extend.source_info_util import SourceInfo

from jax_cwise._compiler.ir import bodies, faults, primitives
from jax_cwise._compiler.ir.graph import Graph, Jaxpr, Node, Value
from jax_cwise._core import compat
from jax_cwise._core.arguments import FusedImplementation


def inline(jaxpr: Jaxpr, implementation: FusedImplementation = None) -> Graph[Node]:
    """Returns the graph. A nested fused function is inlined if it has this `implementation`."""
    nodes: list[Node] = []

    def add(closed: Jaxpr, args: Sequence[Value], call: SourceInfo | None) -> list[Value]:
        pairs = zip(closed.jaxpr.constvars, closed.consts, strict=True)
        env = {var: Value(var.aval, constant) for var, constant in pairs}
        env |= faults.substitution(closed.jaxpr.invars, args)

        def read(atom: Any) -> Value:
            return Value(atom.aval, atom.val) if isinstance(atom, Literal) else env[atom]

        for eqn in closed.jaxpr.eqns:
            inputs, origin = list(map(read, eqn.invars)), within(call, eqn.source_info)
            if (callee := _callee(eqn, implementation)) is None:
                outputs = [Value(var.aval) for var in eqn.outvars]
                inner = bodies.of(eqn, lambda body: inline(body, implementation))
                nodes.append(Node(eqn, inputs, outputs, origin, inner))
            else:
                outputs = add(callee, inputs, _in_the_scope_of(eqn, origin))
            env |= faults.substitution(eqn.outvars, outputs)
        return list(map(read, closed.jaxpr.outvars))

    inputs = list(map(Value, jaxpr.in_avals))
    return Graph(inputs, nodes, add(jaxpr, inputs, None))


def within(call: SourceInfo | None, origin: SourceInfo) -> SourceInfo:
    """Returns the origin of an equation in an inlined call."""
    return origin if call is None else call.replace(name_stack=call.name_stack + origin.name_stack)


def _in_the_scope_of(call: JaxprEqn, origin: SourceInfo) -> SourceInfo:
    if primitives.name_of(call.primitive) != "jit":
        return origin
    return origin.replace(name_stack=origin.name_stack.extend(f"jit({call.params['name']})"))


def _callee(eqn: JaxprEqn, implementation: FusedImplementation) -> Jaxpr | None:
    """Returns the body of a call that means no more than its body, once derivatives are taken."""
    params = eqn.params
    if compat.is_annotated(eqn):
        return None
    if eqn.primitive is primitives.fuse_p:
        return params["call_jaxpr"] if params["implementation"] in (None, implementation) else None
    match primitives.name_of(eqn.primitive):
        case "custom_jvp_call" | "custom_vjp_call" | "closed_call":
            return params["call_jaxpr"]
        case "jit":
            shardings = (*params["in_shardings"], *params["out_shardings"])
            constrained = any(isinstance(s, jax.sharding.Sharding) for s in shardings)
            laid_out = any((*params["in_layouts"], *params["out_layouts"]))
            return None if constrained or laid_out else params["jaxpr"]
    return None
