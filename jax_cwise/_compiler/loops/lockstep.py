"""A loop whose rows must all take as many steps as the slowest, such as one that saves checkpoints.

It becomes two. In the first each row stops by itself, and only counts its steps. The second takes
as many as the highest count, and so needs no vote.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import lax
from jax.core import ShapedArray

from jax_cwise._compiler.ir.graph import Node, Value, node_like
from jax_cwise._compiler.loops.nest import Carry, Loop


class Pair(NamedTuple):
    zeros: Node
    counting: Loop  # Only its last carry is wanted.
    highest: Node
    counted: Loop


def split(loop: Loop, vote: Node) -> Pair:
    (flags,), most = vote.inputs, Value(_number(0).aval)
    zeros, ones = (Value(ShapedArray(flags.shape, np.int32)) for _ in range(2))
    spread = dict(shape=flags.shape, broadcast_dimensions=(), sharding=None)
    fill = node_like(vote, lax.broadcast_in_dim_p, [_number(0)], [zeros], **spread)

    trues = Value(flags.aval)  # They are made from the flags, so as to lie along the same rows.
    make_ones = [
        node_like(vote, lax.eq_p, [flags, flags], [trues]),
        node_like(vote, lax.convert_element_type_p, [trues], [ones], new_dtype=ones.aval.dtype),
    ]
    apart = [x._replace(last=Value(x.last.aval)) for x in loop.carries]
    counting = dataclasses.replace(loop, carries=apart, body=[*loop.body, *make_ones])
    counting = _with_a_counter(counting, zeros, ones, vote)
    axes = tuple(range(len(flags.shape)))
    highest = node_like(vote, lax.reduce_max_p, [counting.carries[-1].last], [most], axes=axes)

    counted = _with_a_counter(loop, _number(0), _number(1), vote)
    goes_on = node_like(vote, lax.lt_p, [counted.carries[-1].current, most], vote.outputs)
    test = [goes_on if step is vote else step for step in loop.test]
    return Pair(fill, counting, highest, dataclasses.replace(counted, test=test))


def _number(value: int) -> Value:
    return Value(ShapedArray((), np.int32), np.int32(value))


def _with_a_counter(loop: Loop, first: Value, increment: Value, near: Node) -> Loop:
    carry = Carry(first, *(Value(first.aval) for _ in range(3)))
    count = node_like(near, lax.add_p, [carry.current, increment], [carry.next])
    return dataclasses.replace(loop, carries=[*loop.carries, carry], body=[*loop.body, count])
