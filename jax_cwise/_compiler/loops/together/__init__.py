"""How a team runs the primitives whose rule would have each of its threads do all the work."""

from collections.abc import Callable
from typing import Any

from jax_cwise._compiler.ir.graph import Node
from jax_cwise._compiler.loops import rules
from jax_cwise._compiler.loops.thread import Thread
from jax_cwise._compiler.loops.together import indexing, moves, sums

_WAYS: dict[str, Callable[..., Any]] = indexing.WAYS | moves.WAYS | sums.WAYS


def way_to_run(thread: Thread, node: Node) -> Callable[..., Any]:
    if node.name in _WAYS and thread.rows.has_a_wide_array(node):
        return _WAYS[node.name]
    return rules.of(node).run
