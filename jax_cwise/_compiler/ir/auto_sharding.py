"""Guesses how XLA will shard each array on Auto axes, from how the arguments are sharded.

The guess only has to follow a sharded batch axis: to a loop's rows and to activations, but not to
gradients, which have summed over it. A wrong one costs a kernel or a collective, and never a
value.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import NamedSharding, PartitionSpec

from jax_cwise._compiler.ir.graph import Body, Graph, Node, Value
from jax_cwise._compiler.ir.primitives import loop_p
from jax_cwise._compiler.ir.setting import Axes
from jax_cwise._core import sharding


def axes_in(spec: Sequence[Any], rank: int) -> Axes:
    return (*(sharding.mesh_axes([entry]) for entry in spec), *[()] * (rank - len(spec)))


def constraint_of(node: Node) -> Axes | None:
    """Returns the sharding that the node constrains its result to, if that is complete."""
    wanted = node.eqn.params["sharding"] if node.name == "sharding_constraint" else None
    if not isinstance(wanted, NamedSharding) or PartitionSpec.UNCONSTRAINED in tuple(wanted.spec):
        return None
    return axes_in(tuple(wanted.spec), node.outputs[0].aval.ndim)


def propagate(graph: Graph[Any], arguments: Mapping[Value, Axes]) -> dict[Value, Axes]:
    """Returns a guess for each array. One that is missing is taken to be replicated."""
    found = dict(arguments)
    for node in graph.nodes:
        if (axes := constraint_of(node)) is not None:
            found[node.outputs[0]] = axes
        elif node.eqn.primitive is loop_p:
            found.update(zip(node.outputs, node.eqn.params["splits"], strict=True))
        elif node.name == "shard_map":
            for x, spec in zip(node.outputs, node.eqn.params["out_specs"], strict=True):
                found[x] = axes_in(tuple(spec.partitions), x.aval.ndim)
        elif not any(any(found.get(x, ())) for x in node.inputs):
            continue
        elif node.bodies:
            found.update(_through_body(node, node.bodies[-1], found))
        else:
            inputs = [found.get(x, ((),) * len(x.shape)) for x in node.inputs]
            found.update({x: _first_uses(_axes_of(x, node, inputs)) for x in node.outputs})
    return found


def _through_body(node: Node, body: Body, found: Mapping[Value, Axes]) -> dict[Value, Axes]:
    graph = body.graph
    pairs = enumerate(zip(graph.inputs, node.inputs[body.first_operand :], strict=True))
    arguments = {x: found[outer][i in body.sliced :] for i, (x, outer) in pairs if outer in found}
    inside = propagate(graph, arguments)
    results = zip(graph.outputs, node.outputs, strict=True)
    stacked = {outer: inside[x] for x, outer in results if x in inside}
    return {x: (*[()] * (len(x.shape) - len(axes)), *axes) for x, axes in stacked.items()}


def _axes_of(result: Value, node: Node, inputs: list[Axes]) -> Sequence[tuple[Any, ...]]:
    params, shape, first = node.eqn.params, result.shape, inputs[0]
    match node.name:
        case "dot_general":
            (left_summed, right_summed), (left_batch, right_batch) = params["dimension_numbers"]
            left = _without(first, [*left_summed, *left_batch])
            right = _without(inputs[1], [*right_summed, *right_batch])
            return [*(first[i] for i in left_batch), *left, *right]
        case "conv_general_dilated":
            image, kernel, output = params["dimension_numbers"]
            kept = {output[0]: first[image[0]], output[1]: inputs[1][kernel[0]]}
            return [kept.get(i, ()) for i in range(len(shape))]
        case "transpose":
            return [first[i] for i in params["permutation"]]
        case "broadcast_in_dim":
            kept = dict(zip(params["broadcast_dimensions"], first, strict=True))
            return [kept.get(i, ()) for i in range(len(shape))]
        case "reshape":  # A split axis goes to the one that has as many elements before it.
            kept = dict(zip(_elements_before(node.inputs[0].shape), first, strict=True))
            places = zip(_elements_before(shape), shape, strict=True)
            return [kept.get(before, ()) if size != 1 else () for before, size in places]
        case name if name.startswith("scatter"):
            return first
        case name if name.startswith(("reduce_", "arg")) and "axes" in params:
            return _without(first, params["axes"])

    # Otherwise axes line up by position if the ranks agree, and else by size.
    def sources(position: int, x: Value, axes: Axes) -> Sequence[tuple[Any, ...]]:
        if len(axes) == len(shape):
            return [axes[position]]
        return [names for names, n in zip(axes, x.shape, strict=False) if n == shape[position]]

    pairs = list(zip(node.inputs, inputs, strict=True))
    return [
        tuple(name for pair in pairs for names in sources(position, *pair) for name in names)
        for position in range(len(shape))
    ]


def _first_uses(axes: Sequence[tuple[Any, ...]]) -> Axes:
    """Drops repeated mesh axes, since each can split only one axis of an array."""
    first = {name: i for i, names in reversed(list(enumerate(axes))) for name in names}
    return tuple(tuple(name for name in first if first[name] == i) for i in range(len(axes)))


def _without(axes: Axes, positions: Sequence[int]) -> list[tuple[Any, ...]]:
    return [names for i, names in enumerate(axes) if i not in positions]


def _elements_before(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[:i]) for i in range(len(shape))]
