"""From a loop's node to its nest, in which this package's ops have become their definitions."""

import dataclasses
from collections.abc import Hashable, Sequence

import jax.numpy as jnp
from jax.extend.source_info_util import SourceInfo

from jax_cwise._compiler.ir import faults
from jax_cwise._compiler.ir.graph import Graph, Node, Value, identity_of
from jax_cwise._compiler.ir.inline import inline, within
from jax_cwise._compiler.ir.primitives import Trait
from jax_cwise._compiler.loops.nest import Branch, Carry, Choice, Loop, Step, Stream, needed_for
from jax_cwise._compiler.loops.plan import Obstacle, Refusal
from jax_cwise._core import compat
from jax_cwise._core.op import Op


def expand(node: Node) -> Loop:
    (body,) = node.bodies
    operands = node.inputs[body.first_operand :]
    carried = list((body.carries or {}).values())
    own = {*carried, *body.sliced}
    args = [Value(x.aval) if i in own else operands[i] for i, x in enumerate(body.graph.inputs)]
    steps, results = _steps_of(body.graph, args)
    carries = [
        Carry(operands[i], args[i], results[k], node.outputs[k]) for k, i in enumerate(carried)
    ]
    if node.name == "scan":
        reads = [Stream(operands[i], args[i]) for i in body.sliced]
        writes = list(map(Stream, node.outputs[len(carries) :], results[len(carries) :]))
        return Loop(node, carries, steps, reads, writes)
    test_args = [*node.inputs[: body.first_operand], *(x.current for x in carries)]
    test, (predicate,) = _steps_of(inline(node.eqn.params["cond_jaxpr"]), test_args)
    return Loop(node, carries, steps, test=test, predicate=predicate)


def _steps_of(graph: Graph[Node], args: Sequence[Value], call: SourceInfo | None = None) -> Branch:
    env, steps = faults.substitution(graph.inputs, args), list[Step]()
    by_recipe: dict[Hashable, Branch] = {}
    for node in graph.nodes:
        inputs = [env.get(x, x) for x in node.inputs]  # A constant stands for itself.
        own = _stand_in(dataclasses.replace(node, inputs=inputs, origin=within(call, node.origin)))
        if own.steps and node.rule.is_elementwise:  # Equal residuals can then be one stream.
            recipe = node.name, *node.eqn.params.items(), *map(identity_of, inputs)
            if (earlier := by_recipe.setdefault(recipe, own)) is not own:
                own = Branch([], earlier.results)
        steps += own.steps
        env |= faults.substitution(node.outputs, own.results)
    results = [env.get(x, x) for x in graph.outputs]
    return Branch(needed_for(results, steps), results)


def _stand_in(node: Node) -> Branch:
    eqn = node.eqn
    if compat.is_annotated(eqn):
        raise Refusal(Obstacle.ANNOTATED, node)
    if node.has(Trait.LOOP):
        return Branch([expand(node)], node.outputs)
    if node.name == "cond" and node.bodies:
        index, *operands = node.inputs
        branches = [_steps_of(body.graph, operands) for body in node.bodies]
        return Branch([Choice(node, index, branches)], node.outputs)
    if node.name == "remat2":  # Derivatives have been taken, so it has done its job.
        return _steps_of(node.bodies[0].graph, node.inputs)
    if eqn.effects:
        raise Refusal(Obstacle.EFFECT, node)
    if _changes_nothing(node):
        return Branch([], node.inputs)
    if op := Op.of(eqn.primitive):
        with eqn.ctx.manager:
            definition = op.definition(*(var.aval for var in eqn.invars), **eqn.params)
        return _steps_of(inline(definition), node.inputs, node.origin)
    return Branch([node], node.outputs)


def _changes_nothing(node: Node) -> bool:
    params = node.eqn.params
    if node.name == "reduce_precision":  # `checkpoint` puts one on what it saves.
        info = jnp.finfo(node.inputs[0].aval.dtype)
        return params["exponent_bits"] >= info.nexp and params["mantissa_bits"] >= info.nmant
    if node.name == "convert_element_type":
        return params["new_dtype"] == node.inputs[0].aval.dtype
    return node.has(Trait.IDENTITY)
