"""Works round a bug of XLA's: a program that donates, and returns one value twice, may go wrong.

On a GPU, `jit(lambda a, b: (b.sum(), a.sum(), a, a), donate_argnums=(0, 1))` puts `a` and `b` in
one buffer, and so gives the same sum twice. So it does with `a * 1` for the second `a`.
"""

import collections
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from jax.interpreters import mlir

from jax_cwise._compiler.frontend import caller
from jax_cwise._compiler.ir import faults
from jax_cwise._compiler.ir.graph import Graph, Jaxpr, Node, Value, identity_of, literal
from jax_cwise._compiler.ir.inline import inline
from jax_cwise._compiler.ir.primitives import Trait
from jax_cwise._compiler.leaves.plan import Plan
from jax_cwise._core import columns


def separate(
    ctx: mlir.LoweringRuleContext,
    jaxpr: Jaxpr,
    plan: Plan | None,
    operands: Sequence[Any],
    results: Any,
) -> list[Any]:
    """The results, with each that may be a repeat in a donated buffer made a value of its own."""
    results = list(results)
    pairs = zip(operands, jaxpr.in_avals, strict=True)
    donated = collections.Counter(
        caller.buffer_kind(aval) for x, aval in pairs if caller.is_donated(x)
    )
    kinds = list(map(caller.buffer_kind, jaxpr.out_avals))
    if not any(kind and donated[kind] > 1 for kind in kinds):
        return results

    try:
        numbers = _numbered_results(jaxpr, plan)
    except Exception as error:
        faults.report(error)
        numbers = [0] * len(kinds)  # Any may be a repeat.
    for (_, kind), (_, *repeats) in columns.groups(zip(numbers, kinds, strict=True)).items():
        for position in repeats if kind and donated[kind] > 1 else ():
            avals = [jaxpr.out_avals[position]]
            own = ctx.replace(avals_in=avals, avals_out=avals, tokens_out=None)
            (results[position],) = mlir.lower_fun(_opaque_copy)(
                own, results[position], tag=position
            )
    return results


def _numbered_results(jaxpr: Jaxpr, plan: Plan | None) -> list[Hashable]:
    """Something for each result, which is the same for those that XLA may find to be equal."""
    graph, opaque = (plan and plan.graph) or inline(jaxpr), set()
    if plan is not None:
        written = {x for step in plan.kernels for x in step.outputs}
        opaque = {x for x, own in zip(graph.outputs, plan.results, strict=False) if own in written}
    numbers, sources = _numbers_by_recipe(graph), _arguments_behind(graph)

    def number(x: Value) -> Hashable:
        own = () if x in opaque else sources.get(x, ())
        may_cancel = len(own) == 1 and math.prod(own[0].shape) == math.prod(x.shape)
        origin = own[0] if may_cancel else x
        return numbers.get(origin, identity_of(origin))

    return list(map(number, graph.outputs))


def _numbers_by_recipe(graph: Graph[Node]) -> dict[Value, Hashable]:
    """Values that are computed alike get one number."""
    numbers: dict[Value, Hashable] = {}
    by_recipe: dict[Hashable, int] = {}
    for node in graph.nodes:
        operands = [numbers.get(x, identity_of(x)) for x in node.inputs]
        if node.has(Trait.IDENTITY):
            numbers[node.outputs[0]] = operands[0]
            continue
        recipe = node.eqn.primitive, *node.eqn.params.items(), *operands
        for position, x in enumerate(node.outputs):
            numbers[x] = by_recipe.setdefault((recipe, position), len(by_recipe))
    return numbers


def _arguments_behind(graph: Graph[Node]) -> dict[Value, tuple[Value, ...]]:
    """Up to two arguments that each value depends on. With just one, its work may cancel out."""
    sources: dict[Value, tuple[Value, ...]] = {x: (x,) for x in graph.inputs}
    for node in graph.nodes:
        if node.name == "optimization_barrier":
            sources.update(
                zip(node.outputs, (sources.get(x, ()) for x in node.inputs), strict=True)
            )
            continue
        found = dict.fromkeys(y for x in _deciding_inputs(node) for y in sources.get(x, ()))
        sources.update(dict.fromkeys(node.outputs, tuple(found)[:2]))
    return sources


def _deciding_inputs(node: Node) -> list[Value]:
    """Those that its results still depend on once XLA has simplified the node."""
    match node.name:
        case "select_n" if (known := literal(node.inputs[0])) is not None:
            return [node.inputs[1:][int(np.clip(known, 0, len(node.inputs) - 2))]]
        case "mul" | "and" if node.outputs[0].aval.dtype.kind in "biu":
            return [] if any(literal(x) == 0 for x in node.inputs) else node.inputs
    return node.inputs


def _opaque_copy(x: Array, tag: int) -> list[Array]:
    """A copy that XLA can neither remove nor merge with one of another tag."""
    same, number = lax.optimization_barrier((x, np.int32(tag)))
    return [lax.select(number == tag, x, same)]
