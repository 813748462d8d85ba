"""What a loop must be to get a kernel. Each check raises a `Refusal`."""

import contextlib
import math
from collections.abc import Iterator, Mapping

from jax_cwise._compiler.ir.graph import Node
from jax_cwise._compiler.loops import cost as loop_cost
from jax_cwise._compiler.loops import nest, program, rules
from jax_cwise._compiler.loops.definitions import libraries
from jax_cwise._compiler.loops.grid import Axis, Rows
from jax_cwise._compiler.loops.nest import Loop
from jax_cwise._compiler.loops.plan import Obstacle, Refusal
from jax_cwise._compiler.loops.program import Program, Space
from jax_cwise._core import cost

_FEWEST_MEANT_AS_ROWS = 32
_TOO_MUCH_WORK = Obstacle.TOO_LARGE, Obstacle.TOO_MUCH_MEMORY, Obstacle.NO_GAIN


def _equations_in(node: Node) -> int:
    return 1 + sum(_equations_in(x) for body in node.bodies for x in body.graph.nodes)


def most_instructions(loop: Node) -> int:
    return cost.MOST_LOOP_INSTRUCTIONS + cost.INSTRUCTIONS_FOR_AN_EQUATION * _equations_in(loop)


def check_length(loop: Node) -> None:
    if _equations_in(loop) + 2 * len(loop.inputs + loop.outputs) > cost.MOST_LOOP_EQUATIONS:
        raise Refusal(Obstacle.TOO_LONG)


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


def check_memory(loop: Loop, rows: Rows, code: Program) -> None:
    declared = program.declared_in(code.body, Space.LOCAL)
    indexed = sum(x.bytes for x in declared if not program.is_searched(x))
    teams_in_a_warp = math.ceil(cost.WARP / rows.team)
    if (
        indexed > cost.MOST_BYTES_OF_A_THREAD
        or code.shared_bytes * teams_in_a_warp > cost.MOST_SHARED_BYTES
    ):
        raise Refusal(Obstacle.TOO_MUCH_MEMORY)
    in_parts = (
        x.aval.size
        * rows.dtypes_of_parts.get(x, x.aval.dtype).itemsize
        * math.prod(map(rows.size_in_a_shard, rows.sums_of(x)))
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
        if refusal.obstacle not in _TOO_MUCH_WORK or not suspects:
            raise
        longest = max(suspects, key=lambda axis: axis.size)
        if libraries.is_a_vote_of_equinox(mixed[longest]):
            raise Refusal(Obstacle.UNKNOWN_VOTE, mixed[longest]) from None
        raise Refusal(Obstacle.MIXES_ROWS, mixed[longest], longest.size) from None
