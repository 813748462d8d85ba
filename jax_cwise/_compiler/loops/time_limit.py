"""Keeps a kernel short on a GPU that drives a display, which kills a launch after a few seconds.

A long scan stays with XLA. Nothing says how long a `while_loop` takes, so each of its passes spends
a share of the limit. A row that has spent it all fails, and XLA then runs the loop.
"""

import dataclasses

from jax_cwise._compiler.ir.graph import Node, node_like
from jax_cwise._compiler.ir.primitives import spend_time_p
from jax_cwise._compiler.loops import cost as loop_cost
from jax_cwise._compiler.loops import nest
from jax_cwise._compiler.loops.nest import Loop, Step
from jax_cwise._core import cost


def with_a_budget(loop: Loop) -> Loop:
    (guarded,) = _spending(nest.rewritten(loop, _spending))
    assert isinstance(guarded, Loop)
    return guarded


def _spending(step: Step) -> list[Step]:
    if not isinstance(step, Loop) or step.length is not None:
        return [step]
    alone = nest.rewritten(step, lambda x: [] if _is_a_while_loop(x) else [x])
    share = loop_cost.time_of_work(alone.steps) / cost.LONGEST_KERNEL_BESIDE_A_DISPLAY
    spending: Node = node_like(step.node, spend_time_p, [], [], share=share)
    return [dataclasses.replace(step, body=[*step.body, spending])]


def _is_a_while_loop(step: Step) -> bool:
    return isinstance(step, Loop) and step.length is None
