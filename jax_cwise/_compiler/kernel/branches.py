"""Turns a select with a costly side back into a branch. `vmap` makes such selects of `cond`s."""

import collections
from collections.abc import Container, Mapping, Sequence

import numpy as np

from jax_cwise._compiler.kernel import language, operations
from jax_cwise._compiler.kernel.language import Block, Case, Compute, Program, Scalar, Statement

_LEAST_WORK = 100  # In instructions. Less is better interleaved with other work.
Selects = Mapping[Scalar, Compute]  # By their results.


def restore_branches(program: Program) -> Program:
    return program._replace(body=_with_branches(program.body, language.count_uses(program.body)))


def _with_branches(block: Block, uses: collections.Counter[Scalar]) -> Block:
    """Keeps `uses` up to date, since a new branch is one more use of its predicate."""
    block = [language.map_blocks(x, lambda inner: _with_branches(inner, uses)) for x in block]
    by_predicate = _selects_by_predicate(block)
    for predicate in list(by_predicate):
        for side in range(2):
            selects = by_predicate.get(predicate, {})
            work = _work_only_for(side, selects, block, uses)
            if sum(map(operations.size_of, work)) >= _LEAST_WORK:
                uses.subtract(language.count_uses(block))
                block = _with_a_branch(predicate, side, selects, work, block)
                uses.update(language.count_uses(block))
                by_predicate = _selects_by_predicate(block)
    return block


def _selects_by_predicate(block: Block) -> dict[Scalar, dict[Scalar, Compute]]:
    found: dict[Scalar, dict[Scalar, Compute]] = collections.defaultdict(dict)
    for x in block:
        if isinstance(x, Compute) and x.operation == "select_n" and x.operands[0].dtype == bool:
            found[x.operands[0]][x.result] = x
    return found


def _work_only_for(
    side: int, selects: Selects, block: Block, uses: Mapping[Scalar, int]
) -> list[Compute]:
    """Returns the statements before the first select that only this side of the selects needs."""
    first = next((i for i, x in enumerate(block) if _computes_any(x, selects)), 0)
    needs = collections.Counter(x.operands[1 + side] for x in selects.values())
    work = []
    for x in reversed(block[:first]):
        # All of a team's threads must shuffle, whichever side each of them takes.
        if (
            isinstance(x, Compute)
            and x.operation != "shuffle"
            and needs[x.result] == uses[x.result]
        ):
            work.append(x)
            needs.update(x.operands)
    return work[::-1]


def _computes_any(statement: Statement, scalars: Container[Scalar]) -> bool:
    return isinstance(statement, Compute) and statement.result in scalars


def _with_a_branch(
    predicate: Scalar, side: int, selects: Selects, work: Sequence[Compute], block: Block
) -> Block:
    """Moves the work into a branch. The selects stay, and ignore the other case's zeros."""
    moved = {x.result for x in work}
    chosen = (x.operands[1 + side] for x in selects.values())
    results = {x: Scalar(x.dtype) for x in chosen if x in moved}
    idle = Case([], [Scalar(x.dtype, np.zeros((), x.dtype), True) for x in results])
    busy = Case(work, list(results))
    cases = [idle, busy] if side else [busy, idle]
    pending = [language.Switch([*results.values()], predicate, cases)]

    changed: list[Statement] = []
    for x in (x for x in block if not _computes_any(x, moved)):
        if isinstance(x, Compute) and x.result in selects:
            changed += [*pending, x._replace(operands=[results.get(y, y) for y in x.operands])]
            pending = []
        else:
            changed.append(x)
    return changed
