"""Dead code elimination for a nest: drops unused equations, carries and streams at every depth."""

import dataclasses
from collections.abc import Iterable, Sequence, Set

from jax_cwise._compiler.ir.graph import Value, live_among
from jax_cwise._compiler.loops.nest.structure import Branch, Cond, Equation, Loop, can_fail


def without_dead_code(loop: Loop, wanted: Set[Value]) -> Loop:
    writes = [x for x in loop.writes if x.whole in wanted]
    carries = [x for x in loop.carries if x.last in wanted]
    while True:  # A live carry may read one that seemed dead.
        body, live = _live(loop.body, [*(x.next for x in carries), *(x.item for x in writes)])
        test, live = _live(loop.test, [*live, *filter(None, [loop.predicate])])
        needed = [x for x in loop.carries if x in carries or x.current in live]
        if needed == carries:
            break
        carries = needed
    reads = [x for x in loop.reads if x.item in live]
    return Loop(loop.node, carries, body, reads, writes, test, loop.predicate)


def _live(
    equations: Sequence[Equation], results: Iterable[Value]
) -> tuple[list[Equation], set[Value]]:
    return live_among(equations, results, must_run=can_fail, narrowed=_narrowed)


def _narrowed(equation: Equation, wanted: Set[Value]) -> Equation:
    if not isinstance(equation, Cond):
        return without_dead_code(equation, wanted) if isinstance(equation, Loop) else equation
    kept = [i for i, x in enumerate(equation.outputs) if x in wanted]
    branches = []
    for branch in equation.branches:
        results = [branch.results[i] for i in kept]
        branches.append(Branch(_live(branch.equations, results)[0], results))
    node = dataclasses.replace(equation.node, outputs=[equation.outputs[i] for i in kept])
    return Cond(node, equation.predicate, branches)
