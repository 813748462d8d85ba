"""Makes each step's random keys inside a scan over `random.split(key, steps)`.

XLA would make all the keys first, and store them. With JAX's default generator, key number `t` of
a split is `fold_in(key, t)`, so a step can make its own.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cwise._compiler.ir.graph import Node, Value
from jax_cwise._compiler.ir.inline import inline
from jax_cwise._compiler.loops.nest import definitions, labels
from jax_cwise._compiler.loops.nest.definitions.definition import over_leading_axes
from jax_cwise._compiler.loops.nest.structure import Carry, Loop, NodesByResult, Stream

_FEWEST_KEYS = 16  # XLA splits fewer in no time, and many rows might each repeat that work.


class _Split(NamedTuple):
    node: Node
    is_unwrapped: bool  # Whether the scan takes the keys as pairs of integers.
    order: list[int]  # The stream's axes, as axes of the split's result.


def with_keys_made_in_each_step(loop: Loop, outside: NodesByResult) -> Loop:
    for stream in loop.reads:
        if split := _split_for(stream.whole, outside):
            loop = _without(stream, split, loop)
    return loop


def _split_for(whole: Value, makers: NodesByResult) -> _Split | None:
    maker, order = makers.get(whole), list(range(len(whole.shape)))
    while maker and maker.name == "transpose":
        order = [maker.eqn.params["permutation"][i] for i in order]
        maker = makers.get(maker.inputs[0])
    is_unwrapped = False
    if maker and maker.name == "random_unwrap":
        is_unwrapped, maker = True, makers.get(maker.inputs[0])
    if maker is None or maker.name != "random_split" or labels.objection_to(maker):
        return None
    (parents,), (keys,) = maker.inputs, maker.outputs
    is_over_time = keys.shape[:-1] == parents.shape and order[0] == len(parents.shape)
    suits = parents.aval.size >= _FEWEST_KEYS and whole.aval.sharding.mesh.empty
    return _Split(maker, is_unwrapped, order) if is_over_time and suits else None


def _without(stream: Stream, split: _Split, loop: Loop) -> Loop:
    (parents,), is_reversed = split.node.inputs, loop.node.eqn.params["reverse"]
    rank, counter = len(parents.shape), jax.core.ShapedArray((), np.dtype("u4"))

    def item_and_next_step(parents: Array, step: Array) -> list[Array]:
        keys = over_leading_axes(functools.partial(jax.random.fold_in, data=step), rank)(parents)
        item = jax.random.key_data(keys) if split.is_unwrapped else keys
        following = step - np.uint32(1) if is_reversed else step + np.uint32(1)
        return [jnp.transpose(item, [i - (i > rank) for i in split.order[1:]]), following]

    first = Value(counter, np.asarray(stream.whole.shape[0] - 1 if is_reversed else 0, "u4"))
    carry = Carry(first, Value(counter), Value(counter), Value(counter))
    graph = inline(definitions.trace(item_and_next_step, [parents.aval, counter], split.node))
    known = parents, carry.current, stream.item, carry.next
    names = dict(zip([*graph.inputs, *graph.outputs], known, strict=True))
    nodes = [x.renamed(names, origin=split.node.origin) for x in graph.nodes]
    reads = [x for x in loop.reads if x is not stream]
    return dataclasses.replace(
        loop, carries=[*loop.carries, carry], body=[*nodes, *loop.body], reads=reads
    )
