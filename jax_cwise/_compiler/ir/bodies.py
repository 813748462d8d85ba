"""Where each of JAX's primitives for control flow keeps its jaxprs, and what they are given."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_cwise._compiler.ir import primitives
from jax_cwise._compiler.ir.graph import Body, Graph, Jaxpr, Node
from jax_cwise._compiler.ir.setting import Argument, Setting, free_axes
from jax_cwise._core import compat, sharding


def of(eqn: JaxprEqn, inline: Callable[[Jaxpr], Graph[Node]]) -> list[Body]:
    def body(label: str, jaxpr: Any, *rest: Any) -> Body:
        closed = jaxpr if _is_closed(jaxpr) else ClosedJaxpr(jaxpr, ())
        return Body(label, closed, inline(closed), *rest)

    params = eqn.params
    match "" if compat.is_annotated(eqn) else primitives.name_in(eqn):
        case "cond" if not params.get("branches_platforms"):  # That kind must stay as it is.
            return [body(f"cond, branch {i}", x, 1) for i, x in enumerate(params["branches"])]
        case "scan":
            constants, carries = compat.scan_counts(params)
            carried = {i: constants + i for i in range(carries)}
            sliced = range(constants + carries, len(eqn.invars))
            return [body("scan", params["jaxpr"], 0, carried, sliced)]
        case "while":
            carried = {i: params["body_nconsts"] + i for i in range(len(eqn.outvars))}
            return [body("while_loop", params["body_jaxpr"], params["cond_nconsts"], carried)]
        case "remat2" | "shard_map" | "jit" as name:
            return [body("checkpoint" if name == "remat2" else name, params["jaxpr"])]
    return []


def params_with(node: Node, jaxprs: Sequence[Jaxpr]) -> dict[str, Any]:
    """Returns the node's parameters, with other jaxprs in the place of its bodies."""
    params = node.eqn.params
    if node.name == "cond":
        return {**params, "branches": tuple(jaxprs)}
    key = "body_jaxpr" if node.name == "while" else "jaxpr"
    return {**params, key: jaxprs[0] if _is_closed(params[key]) else jaxprs[0].jaxpr}


def setting_inside(body: Body, node: Node, outer: Setting, given: Sequence[Argument]) -> Setting:
    """Returns what a body's planner knows. `given` is what is known of the node's operands."""

    def argument(position: int, operand: Argument) -> Argument:
        # A body may get a slice, a shard or a broadcast of a constant, and a carry only starts so.
        is_whole = (
            operand.contents is not None
            and operand.contents.size == body.graph.inputs[position].aval.size
        )
        is_constant = is_whole and position not in (body.carries or {}).values()
        return Argument(operand.name, contents=operand.contents if is_constant else None)

    if node.name == "shard_map":
        mesh = sharding.mesh_of([*body.jaxpr.in_avals, *body.jaxpr.out_avals])
        outer = outer._replace(mesh=mesh if free_axes(mesh) else None, on_unknown_mesh=False)
    return outer._replace(
        arguments=[argument(*pair) for pair in enumerate(given[body.first_operand :])],
        replaced={},
        in_a_loop=outer.in_a_loop or body.carries is not None,
        is_a_branch=node.name == "cond",
        is_a_program=False,
    )


def _is_closed(jaxpr: Any) -> bool:
    return isinstance(jaxpr, ClosedJaxpr)
