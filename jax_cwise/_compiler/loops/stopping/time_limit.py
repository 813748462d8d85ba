"""Keeps a kernel short on a GPU that drives a display, which kills a launch after a few seconds.

Nothing says how long a `while_loop` takes, so each of its iterations spends a share of the limit.
A row that has spent all of it fails, and XLA then runs the loop.
"""

import dataclasses
from collections.abc import Callable, Sequence

from jax_cwise._compiler.ir.graph import node_like
from jax_cwise._compiler.ir.primitives import spend_time_p
from jax_cwise._compiler.loops.nest import structure
from jax_cwise._compiler.loops.nest.structure import Equation, Loop


def with_a_budget(loop: Loop, share_of: Callable[[Sequence[Equation]], float]) -> Loop:
    """`share_of` gives the share of the time limit that some equations take."""

    def spending(loop: Loop) -> Loop:
        # An inner while_loop spends its own time.
        alone = structure.rewrite(loop, lambda x: [x] * (structure.node_of(x).name != "while"))
        spend = node_like(loop.node, spend_time_p, [], [], share=share_of(alone.equations))
        return dataclasses.replace(loop, body=[*loop.body, spend])

    return structure.rewrite_while_loops(loop, spending)
