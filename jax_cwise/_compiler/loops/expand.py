"""From a loop's node to its nest, in which primitives without a rule have become definitions."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Sequence

import jax.numpy as jnp
from jax import lax
from jax.extend.source_info_util import SourceInfo

from jax_cwise._compiler.ir import faults
from jax_cwise._compiler.ir.graph import Graph, Node, Value, identity_of, node_like
from jax_cwise._compiler.ir.inline import inline, within
from jax_cwise._compiler.ir.primitives import Trait
from jax_cwise._compiler.loops import definitions, nest
from jax_cwise._compiler.loops.definitions import libraries
from jax_cwise._compiler.loops.nest import Branch, Carry, Choice, Loop, Step, Stream, needed_for
from jax_cwise._compiler.loops.plan import REGION, Obstacle, Refusal
from jax_cwise._core import compat


def expand(node: Node, is_outermost: bool = True) -> Loop:
    (body,) = node.bodies
    operands = node.inputs[body.first_operand :]
    carried = list((body.carries or {}).values())
    own = {*carried, *body.sliced}
    args = [Value(x.aval) if i in own else operands[i] for i, x in enumerate(body.graph.inputs)]
    steady = set(args).intersection(operands) if is_outermost and body.label != REGION else None
    steps, results = _steps_of(body.graph, args, steady=steady)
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


def _steps_of(
    graph: Graph[Node],
    args: Sequence[Value],
    call: SourceInfo | None = None,
    steady: set[Value] | None = None,
) -> Branch:
    """Linear algebra on `steady` values, which no step changes, is kept whole for XLA to lift."""
    env, steps = faults.substitution(graph.inputs, args), list[Step]()
    by_recipe: dict[Hashable, Branch] = {}
    for node in _without_transposed_products(graph.without_dead_nodes()):
        inputs = [env.get(x, x) for x in node.inputs]  # A constant stands for itself.
        placed = dataclasses.replace(node, inputs=inputs, origin=within(call, node.origin))
        is_steady = steady is not None and all(
            x in steady or x.constant is not None for x in inputs
        )
        is_for_xla = is_steady and node.name in definitions.COSTLY
        own = Branch([placed], node.outputs) if is_for_xla else stand_in(placed)
        if steady is not None and is_steady and all(map(nest.may_move, own.steps)):
            steady.update(own.results)
        if own.steps and node.rule.is_elementwise:  # Equal residuals can then be one stream.
            recipe = node.name, *node.eqn.params.items(), *map(identity_of, inputs)
            if (earlier := by_recipe.setdefault(recipe, own)) is not own:
                own = Branch([], earlier.results)
        steps += own.steps
        env |= faults.substitution(node.outputs, own.results)
    results = [env.get(x, x) for x in graph.outputs]
    return Branch(needed_for(results, steps), results)


def _without_transposed_products(graph: Graph[Node]) -> Iterator[Node]:
    """A gradient has `(a @ b).T`. As `b.T @ a.T` it need not pass between a team's threads."""
    uses = collections.Counter([*graph.outputs, *(x for node in graph.nodes for x in node.inputs)])
    for node in graph.nodes:
        maker = graph.makers.get(node.inputs[0]) if node.name == "transpose" else None
        if maker is None or maker.name != "dot_general" or uses[node.inputs[0]] > 1:
            yield node
            continue
        contracted, batched = maker.eqn.params["dimension_numbers"]
        first, second = len(batched[0]), len(maker.inputs[0].shape) - len(contracted[0])
        swap = *range(first), *range(second, len(node.inputs[0].shape)), *range(first, second)
        params = maker.eqn.params | {"dimension_numbers": (contracted[::-1], batched[::-1])}
        swapped = node_like(maker, lax.dot_general_p, maker.inputs[::-1], node.outputs, **params)
        yield swapped if tuple(node.eqn.params["permutation"]) == swap else node


def stand_in(node: Node) -> Branch:
    eqn = node.eqn
    if compat.is_annotated(eqn):
        raise Refusal(Obstacle.ANNOTATED, node)
    if node.has(Trait.LOOP):
        return Branch([expand(node, is_outermost=False)], node.outputs)
    if node.name == "cond" and node.bodies:
        index, *operands = node.inputs
        branches = [_steps_of(body.graph, operands) for body in node.bodies]
        return Branch([Choice(node, index, branches)], node.outputs)
    if node.name == "remat2":  # Derivatives have been taken, so it has done its job.
        return _steps_of(node.bodies[0].graph, node.inputs)
    if eqn.effects:
        raise Refusal(Obstacle.EFFECT, node)
    if changes_nothing(node):
        return Branch([], node.inputs)
    filled = [x for x in node.inputs if 0 not in x.shape]
    if node.name == "concatenate" and 0 < len(filled) < len(node.inputs):  # As in a whole `roll`.
        node = node_like(node, eqn.primitive, filled, node.outputs, **eqn.params)
    if (definition := definitions.of(node)) is not None:
        steps, results = _steps_of(inline(definition), node.inputs, node.origin)
        return Branch([_with_the_source_of(node, step) for step in steps], results)
    return Branch([node], node.outputs)


def _with_the_source_of(node: Node, step: Step) -> Step:
    if not isinstance(step, Node):
        return step
    return dataclasses.replace(step, eqn=step.eqn.replace(source_info=node.eqn.source_info))


def changes_nothing(node: Node) -> bool:
    params = node.eqn.params
    if node.name == "reduce_precision":  # `checkpoint` puts one on what it saves.
        info = jnp.finfo(node.inputs[0].aval.dtype)
        return params["exponent_bits"] >= info.nexp and params["mantissa_bits"] >= info.nmant
    if node.name == "convert_element_type":
        return params["new_dtype"] == node.inputs[0].aval.dtype
    if libraries.is_from_equinox(node.eqn.primitive) and len(node.inputs) == 1:
        definition = definitions.of(node)
        return definition is not None and definition.jaxpr.outvars == definition.jaxpr.invars
    return node.has(Trait.IDENTITY)
