"""Random bits for many leaves, whose keys are split or folded from one parent.

A kernel derives each leaf's key from the parent's two words, so XLA need not write out every key.
"""

import collections
import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.interpreters import mlir

from jax_cwise._compiler.ir.graph import Graph, Node, Value, is_a_default_key, node_like
from jax_cwise._compiler.ir.inline import inline
from jax_cwise._compiler.ir.primitives import draw_p
from jax_cwise._core import compat, sharding

_WORD = jax.core.ShapedArray((), np.uint32)


class _Derivation(NamedTuple):
    """A key that is `fold_in(parent, number)`, which is also `split(parent)[number]`."""

    parent: Value
    number: Value


def with_shared_parents(graph: Graph[Node]) -> Graph[Node]:
    derivations = {x: found for x in graph.nodes if (found := _derivation_of_a_draw(x, graph))}
    children = collections.Counter(found.parent for found in derivations.values())
    nodes, words = list[Node](), dict[Value, list[Value]]()
    for node in graph.nodes:
        if node not in derivations or children[derivations[node].parent] == 1:
            nodes.append(node)
            continue
        (parent, number), (key,), (bits,) = derivations[node], node.inputs, node.outputs
        if parent not in words:
            reading = _words_of(parent, node)
            nodes += reading.nodes
            words[parent] = reading.outputs
        draw = node_like(node, draw_p, [*words[parent], number, key, bits], [bits])
        # A zero stands for the last operand, which only gives XLA the result's shape.
        zero = Value(bits.aval.update(shape=(), sharding=_WORD.sharding), 0)
        nodes.append(dataclasses.replace(draw, inputs=[*draw.inputs[:-1], zero]))
    return dataclasses.replace(graph, nodes=nodes) if words else graph


def _derivation_of_a_draw(node: Node, graph: Graph[Node]) -> _Derivation | None:
    if node.name != "random_bits" or compat.is_annotated(node.eqn):
        return None
    key, bits = node.inputs[0], node.outputs[0]
    suits = key.is_scalar and is_a_default_key(key.aval) and compat.counts_each_element(node.eqn)
    is_an_array = bits.shape and 0 not in bits.shape and sharding.is_unsharded(bits.aval)
    if not (suits and is_an_array):
        return None

    x, number = key, None
    while (maker := graph.makers.get(x)) is not None:
        params = maker.eqn.params
        match maker.name:
            case "random_fold_in" if maker.inputs[0].is_scalar and maker.inputs[1].is_scalar:
                return _Derivation(*maker.inputs) if number is None else None
            case "random_split" if (
                number is not None and len(x.shape) == 1 and maker.inputs[0].is_scalar
            ):
                is_counted = compat.counts_each_element(maker.eqn)
                return _Derivation(maker.inputs[0], Value(_WORD, number)) if is_counted else None
            case "unstack" if number is None and params["axis"] == 0 and _is_one_key(x):
                number = maker.outputs.index(x)
            case "slice" if (
                number is None and _is_one_key(x) and not any(params["start_indices"][1:])
            ):
                number = int(params["start_indices"][0])
            case "squeeze" | "random_wrap" | "random_unwrap":
                pass
            case _:
                return None
        x = maker.inputs[0]
    return None


def _is_one_key(x: Value) -> bool:
    """Returns whether the value is a single key, either typed or as its two words."""
    return x.shape in (((), (1,)) if is_a_default_key(x.aval) else ((2,), (1, 2)))


def _words_of(parent: Value, near: Node) -> Graph[Node]:
    with near.eqn.ctx.manager:
        graph = inline(jax.make_jaxpr(lambda key: list(jax.random.key_data(key)))(parent.aval))
    nodes = [x.renamed({graph.inputs[0]: parent}, origin=near.origin) for x in graph.nodes]
    return Graph([parent], nodes, graph.outputs)


def _draw_in_xla(*operands: Array) -> Any:
    *_, key, zeros = operands
    with jax.threefry_partitionable(True):
        return jax.random.bits(key, zeros.shape, zeros.dtype)


draw_p.def_abstract_eval(lambda *operands: operands[-1])
mlir.register_lowering(draw_p, mlir.lower_fun(_draw_in_xla, multiple_results=False))
