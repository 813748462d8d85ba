"""What a loop must be to get a kernel. Each check raises a `Refusal`."""

import contextlib
import math
from collections.abc import Iterator, Mapping

from jax_cwise._compiler.ir.graph import Node
from jax_cwise._compiler.loops import cost as loop_cost
from jax_cwise._compiler.loops import nest, program, rules
from jax_cwise._compiler.loops.grid import Axis, Rows
from jax_cwise._compiler.loops.nest import Loop
from jax_cwise._compiler.loops.plan import Obstacle, Refusal
from jax_cwise._compiler.loops.program import Declare, Program
from jax_cwise._core import cost

_FEWEST_MEANT_AS_ROWS = 32


def check_length(loop: Node) -> None:
    def equations(node: Node) -> int:
        return 1 + sum(equations(x) for body in node.bodies for x in body.graph.nodes)

    accesses = 2 * len(loop.inputs + loop.outputs)
    if equations(loop) + accesses > cost.MOST_LOOP_INSTRUCTIONS:
        raise Refusal(Obstacle.TOO_LARGE)


def check_equations(loop: Loop) -> None:
    steps = list(nest.walk(loop))
    for step in steps:
        if isinstance(step, Node) and (objection := rules.objection_to(step)):
            raise objection
    for step in (step for step in steps if not isinstance(step, Node)):
        length = step.node.eqn.params.get("length", 1)
        if not isinstance(length, int):
            raise Refusal(Obstacle.SYMBOLIC_SHAPE, step.node)
        if length == 0:
            raise Refusal(Obstacle.EMPTY, step.node)
        for x in nest.values_of(step):
            if objection := rules.objection_to_value(x, step.node):
                raise objection


def check_size(loop: Loop, rows: Rows) -> None:
    if loop_cost.rough_size(nest.walk(loop), rows) > cost.MOST_LOOP_INSTRUCTIONS:
        raise Refusal(Obstacle.TOO_LARGE)


def check_memory(loop: Loop, rows: Rows, code: Program) -> None:
    declared = (x.memory for x in program.walk(code.body) if isinstance(x, Declare))
    indexed = sum(x.size * x.dtype.itemsize for x in declared if not program.is_searched(x))
    if indexed > cost.MOST_BYTES_OF_A_THREAD:
        raise Refusal(Obstacle.TOO_LARGE)
    in_parts = (
        cost.bytes_of(x.aval) * math.prod(map(rows.size_in_a_shard, rows.sums_of(x)))
        for x in loop.outputs
        if rows.sums_of(x)
    )
    if sum(in_parts) > cost.MOST_HELD_BYTES:
        raise Refusal(Obstacle.TOO_MANY_PARTS)


def check_gain(loop: Loop, rows: Rows, code: Program) -> None:
    sums = sum(bool(rows.sums_of(x)) for x in loop.outputs)
    ours = loop_cost.time_of_kernel(code) + sums * cost.XLA_LAUNCH
    shards = max(
        math.prod(rows.shards.get(axis, 1) for axis in rows.spanned_by(x)) for x in loop.outputs
    )
    if ours * cost.LEAST_GAIN_OF_A_LOOP > loop_cost.time_of_xla(loop, shards):
        raise Refusal(Obstacle.NO_GAIN)


@contextlib.contextmanager
def blaming_what_mixes(loop: Loop, mixed: Mapping[Axis, Node]) -> Iterator[None]:
    """A row is often too much for a thread only because it is really many that something mixes."""
    try:
        yield
    except Refusal as refusal:
        state = [*(x.current for x in loop.carries), *(x.item for x in (*loop.reads, *loop.writes))]
        sizes = {size for x in state for size in x.shape if size >= _FEWEST_MEANT_AS_ROWS}
        suspects = [
            axis for axis, node in mixed.items() if axis.size in sizes and node is not loop.node
        ]
        if refusal.obstacle not in (Obstacle.TOO_LARGE, Obstacle.NO_GAIN) or not suspects:
            raise
        longest = max(suspects, key=lambda axis: axis.size)
        raise Refusal(Obstacle.MIXES_ROWS, mixed[longest], longest.size) from None
