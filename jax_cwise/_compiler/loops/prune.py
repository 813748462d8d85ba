"""Drops the carries, streams and results that nothing reads, at every depth of a nest."""

import dataclasses
from collections.abc import Iterable, Sequence, Set

from jax_cwise._compiler.ir.graph import Value
from jax_cwise._compiler.loops import nest
from jax_cwise._compiler.loops.nest import Branch, Choice, Loop, Step


def pruned(loop: Loop, wanted: Set[Value]) -> Loop:
    writes = [x for x in loop.writes if x.whole in wanted]
    carries = [x for x in loop.carries if x.last in wanted]
    while True:
        body, read = _needed(loop.body, [*(x.next for x in carries), *(x.item for x in writes)])
        test, read = _needed(loop.test, [*read, *filter(None, [loop.predicate])])
        needed = [x for x in loop.carries if x in carries or x.current in read]
        if needed == carries:
            break
        carries = needed
    reads = [x for x in loop.reads if x.item in read]
    return dataclasses.replace(
        loop, carries=carries, body=body, reads=reads, writes=writes, test=test
    )


def _needed(steps: Sequence[Step], results: Iterable[Value]) -> tuple[list[Step], set[Value]]:
    """With them, all the values that are read."""
    wanted, needed = set(results), []
    for step in reversed(steps):
        if wanted.isdisjoint(step.outputs) and not nest.can_fail(step):
            continue
        if isinstance(step, Loop):
            step = pruned(step, wanted)
        elif isinstance(step, Choice):
            step = _pruned_choice(step, wanted)
        wanted.update(step.inputs)
        needed.append(step)
    return needed[::-1], wanted


def _pruned_choice(choice: Choice, wanted: Set[Value]) -> Choice:
    kept = [i for i, x in enumerate(choice.outputs) if x in wanted]
    branches = []
    for steps, all_results in choice.branches:
        results = [all_results[i] for i in kept]
        branches.append(Branch(_needed(steps, results)[0], results))
    node = dataclasses.replace(choice.node, outputs=[choice.outputs[i] for i in kept])
    return Choice(node, choice.index, branches)
