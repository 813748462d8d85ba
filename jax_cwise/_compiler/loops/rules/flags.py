"""What a row does by itself with flags that JAX's program gathers from all rows."""

import functools

from jax_cwise._compiler.ir.graph import Node
from jax_cwise._compiler.ir.primitives import fail_if_p, own_vote_p
from jax_cwise._compiler.loops import arrays
from jax_cwise._compiler.loops.arrays import Array
from jax_cwise._compiler.loops.program import Scalar
from jax_cwise._compiler.loops.rules.rule import Labels, Rule, all_but
from jax_cwise._compiler.loops.thread import BOOL, Thread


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


RULES = {
    own_vote_p.name: Rule(_labels, _vote, keeps_to_its_row=True),
    fail_if_p.name: Rule(_labels, _fail_if, keeps_to_its_row=True),
}
