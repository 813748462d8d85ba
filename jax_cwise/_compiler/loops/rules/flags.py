"""What a row does by itself with flags that JAX's program gathers from all rows."""

import functools
import math

from jax_cwise._compiler.ir.graph import Node
from jax_cwise._compiler.ir.primitives import fail_if_p, own_vote_p, spend_time_p
from jax_cwise._compiler.loops import arrays
from jax_cwise._compiler.loops.arrays import Array
from jax_cwise._compiler.loops.program import POSITION, Scalar
from jax_cwise._compiler.loops.rules.rule import Labels, Rule, all_but
from jax_cwise._compiler.loops.thread import BOOL, Thread

_TIME_LIMIT = 2**30  # In the units of `Thread.time_spent`.


def _labels(node: Node) -> Labels:
    return Labels([all_but((), node.inputs[0])], [[] for _ in node.outputs])


def _any_of(thread: Thread, flags: Array) -> Scalar:
    own = (thread.convert(x, BOOL) for x in thread.held(flags).flat)
    return functools.reduce(functools.partial(thread.apply, "or"), own)


def _vote(thread: Thread, _: Node, flags: Array) -> Array:
    return arrays.filled((), lambda _: _any_of(thread, flags))


def _fail_if(thread: Thread, _: Node, flags: Array) -> list[Array]:
    assert thread.failure is not None
    true = thread.code.literal(True, BOOL)
    thread.write(thread.failure, arrays.filled((), lambda _: true), [_any_of(thread, flags)])
    return []


def _spend_time(thread: Thread, node: Node) -> list[Array]:
    assert thread.time_spent is not None
    cost = thread.code.literal(math.ceil(node.eqn.params["share"] * _TIME_LIMIT), POSITION)
    spent = thread.apply("add", thread.read(thread.time_spent, ()), cost)
    thread.write(thread.time_spent, thread.from_own((), [spent]))
    is_late = thread.apply("gt", spent, thread.code.literal(_TIME_LIMIT, POSITION), dtype=BOOL)
    return _fail_if(thread, node, thread.from_own((), [is_late]))


RULES = {
    spend_time_p.name: Rule(lambda _: Labels([], []), _spend_time),
    own_vote_p.name: Rule(_labels, _vote, keeps_to_its_row=True),
    fail_if_p.name: Rule(_labels, _fail_if, keeps_to_its_row=True),
}
