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
from jax_cwise._compiler.ir.numbering import Numbering
from jax_cwise._compiler.ir.primitives import Trait
from jax_cwise._compiler.plan import Plan
from jax_cwise._core import columns


def separate(
    ctx: mlir.LoweringRuleContext,
    jaxpr: Jaxpr,
    plan: Plan | None,
    operands: Sequence[Any],
    results: Any,
) -> list[Any]:
    """Returns the results, with an opaque copy of each that may repeat another."""
    results = list(results)
    pairs = zip(operands, jaxpr.in_avals, strict=True)
    donated = collections.Counter(caller.buffer_kind(y) for x, y in pairs if caller.is_donated(x))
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
            copying = ctx.replace(avals_in=avals, avals_out=avals, tokens_out=None)
            copy = mlir.lower_fun(_opaque_copy)
            (results[position],) = copy(copying, results[position], tag=position)
    return results


def _numbered_results(jaxpr: Jaxpr, plan: Plan | None) -> list[Hashable]:
    """Returns a key for each result, which is equal for those that XLA may find to be equal."""
    graph, opaque = (plan and plan.graph) or inline(jaxpr), set()
    if plan is not None:
        written = {x for step in plan.kernels for x in step.outputs}
        opaque = {x for x, y in zip(graph.outputs, plan.results, strict=False) if y in written}
    numbers, sources = _value_numbers(graph), _arguments_behind(graph)

    def number(x: Value) -> Hashable:
        behind = () if x in opaque else sources.get(x, ())
        may_cancel = len(behind) == 1 and math.prod(behind[0].shape) == math.prod(x.shape)
        origin = behind[0] if may_cancel else x
        return numbers.get(origin, identity_of(origin))

    return list(map(number, graph.outputs))


def _value_numbers(graph: Graph[Node]) -> dict[Value, Hashable]:
    numbers, numbering = dict[Value, Hashable](), Numbering[Sequence[Hashable]]()
    for node in graph.nodes:
        operands = tuple(numbers.get(x, identity_of(x)) for x in node.inputs)
        is_a_copy = node.has(Trait.IDENTITY)
        firsts = operands if is_a_copy else numbering.first_like(node, operands, node.outputs)
        numbers.update(zip(node.outputs, firsts, strict=True))
    return numbers


def _arguments_behind(graph: Graph[Node]) -> dict[Value, tuple[Value, ...]]:
    """Returns up to two arguments that each value depends on. With one, its work may cancel."""
    sources: dict[Value, tuple[Value, ...]] = {x: (x,) for x in graph.inputs}
    for node in graph.nodes:
        if node.name == "optimization_barrier":
            sources |= {
                y: sources.get(x, ()) for x, y in zip(node.inputs, node.outputs, strict=True)
            }
            continue
        found = dict.fromkeys(y for x in _deciding_inputs(node) for y in sources.get(x, ()))
        sources.update(dict.fromkeys(node.outputs, tuple(found)[:2]))
    return sources


def _deciding_inputs(node: Node) -> list[Value]:
    """Returns the inputs that the results still depend on once XLA has simplified the node."""
    match node.name:
        case "select_n" if (known := literal(node.inputs[0])) is not None:
            return [node.inputs[1:][int(np.clip(known, 0, len(node.inputs) - 2))]]
        case "mul" | "and" if node.outputs[0].aval.dtype.kind in "biu":
            return [] if any(literal(x) == 0 for x in node.inputs) else node.inputs
    return node.inputs


def _opaque_copy(x: Array, tag: int) -> list[Array]:
    """Returns a copy that XLA can neither remove nor merge with a copy of another tag."""
    same, number = lax.optimization_barrier((x, np.int32(tag)))
    return [lax.select(number == tag, x, same)]
