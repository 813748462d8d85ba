"""A loop whose rows must all take as many steps as the slowest, such as one that saves checkpoints.

Its kernel runs twice. Each row goes on until its own condition is false and it has taken a least
number of steps. That number is 0 in the first run, and the first run's highest count in the second.

No row stops while its condition holds, whatever it is given. And since both runs are the same
machine code on the same operands, each row finishes at the same step in both.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jax_cwise._compiler.ir.graph import Node, Value, node_like
from jax_cwise._compiler.loops.nest.structure import Carry, Loop

_COUNT = ShapedArray((), np.int32)


class Lockstep(NamedTuple):
    loop: Loop
    least_steps: Value  # A new operand of the loop.
    zeros: Node  # The start of the counts.
    counts: Value  # A new result of the loop, with the steps that each row took.

    def run_twice(self, kernel: Node) -> list[Node]:
        """Returns a run of the kernel that counts, the highest count, and a run that takes it."""
        counting = dataclasses.replace(
            kernel,
            inputs=[_count(0) if x is self.least_steps else x for x in kernel.inputs],
            outputs=[Value(x.aval) for x in kernel.outputs],
        )
        counts = counting.outputs[kernel.outputs.index(self.counts)]
        (traced,) = jax.make_jaxpr(lambda x: lax.reduce_max(x, range(x.ndim)))(counts.aval).eqns
        highest = node_like(kernel, lax.reduce_max_p, [counts], [self.least_steps], **traced.params)
        return [counting, highest, kernel]


def with_least_steps(loop: Loop, verdict: Value) -> Lockstep:
    """`verdict` is the result of the vote in the loop's test."""
    vote = next(x for x in loop.test if isinstance(x, Node) and verdict in x.outputs)
    (is_active,), least_steps = vote.inputs, Value(_COUNT)
    counts = Carry(*(Value(_COUNT.update(shape=is_active.shape)) for _ in Carry._fields))
    spread = dict(shape=is_active.shape, broadcast_dimensions=(), sharding=None)
    zeros = node_like(vote, lax.broadcast_in_dim_p, [_count(0)], [counts.first], **spread)

    is_behind, goes_on = Value(is_active.aval), Value(is_active.aval)
    voting = [
        node_like(vote, lax.lt_p, [counts.current, least_steps], [is_behind]),
        node_like(vote, lax.or_p, [is_active, is_behind], [goes_on]),
        dataclasses.replace(vote, inputs=[goes_on]),
    ]
    counted = dataclasses.replace(
        loop,
        carries=[*loop.carries, counts],
        test=[x for equation in loop.test for x in (voting if equation is vote else [equation])],
        body=[*loop.body, node_like(vote, lax.add_p, [counts.current, _count(1)], [counts.next])],
    )
    return Lockstep(counted, least_steps, zeros, counts.last)


def _count(value: int) -> Value:
    return Value(_COUNT, np.int32(value))
