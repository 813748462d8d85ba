"""Turns a select with a costly side back into a branch. `vmap` makes such selects of `cond`s."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from jax_cwise._compiler.loops import program
from jax_cwise._compiler.loops.program import (
    Block,
    Case,
    Compute,
    Program,
    Scalar,
    Statement,
    Switch,
)
from jax_cwise._core import cost


def restore_branches(code: Program) -> Program:
    return code._replace(body=_with_branches(code.body, program.uses_in(code.body)))


def _with_branches(block: Block, uses: collections.Counter[Scalar]) -> Block:
    """Keeps `uses` up to date, since a new branch is one more use of its flag."""
    statements = [program.with_blocks(x, lambda inner: _with_branches(inner, uses)) for x in block]
    by_flag = _selects_by_flag(statements)
    for flag in list(by_flag):
        for side in range(2):
            selects = by_flag.get(flag, {})
            work = _only_for(side, selects, statements, uses)
            if work and _size_of(work) >= cost.LEAST_WORK_OF_A_BRANCH:
                uses.subtract(program.uses_in(statements))
                statements = _branched(flag, side, selects, work, statements)
                uses.update(program.uses_in(statements))
                by_flag = _selects_by_flag(statements)
    return statements


def _selects_by_flag(block: Block) -> dict[Scalar, dict[Scalar, Compute]]:
    found: dict[Scalar, dict[Scalar, Compute]] = collections.defaultdict(dict)
    for x in block:
        if isinstance(x, Compute) and x.primitive == "select_n" and x.operands[0].dtype == bool:
            found[x.operands[0]][x.result] = x
    return found


def _size_of(work: Sequence[Compute]) -> int:
    return sum(x.size for x in work)


def _only_for(
    side: int, selects: Mapping[Scalar, Compute], block: Block, uses: Mapping[Scalar, int]
) -> list[Compute]:
    """The work before the first of the selects that nothing needs but one side of them."""
    first = next((i for i, x in enumerate(block) if _is_among(x, selects)), 0)
    needs = collections.Counter(x.operands[1 + side] for x in selects.values())
    work = []
    for x in reversed(block[:first]):
        # A team's threads must all swap, whichever side each takes.
        if (
            isinstance(x, Compute)
            and x.primitive != "swap"
            and needs[x.result] == uses.get(x.result)
        ):
            work.append(x)
            needs.update(x.operands)
    return work[::-1]


def _is_among(statement: Statement, by_result: Mapping[Scalar, Compute]) -> bool:
    return isinstance(statement, Compute) and statement.result in by_result


def _branched(
    flag: Scalar,
    side: int,
    selects: Mapping[Scalar, Compute],
    moved: Sequence[Compute],
    block: Block,
) -> list[Statement]:
    """The selects stay, and ignore the zeros that the other case gives them."""
    work = {x.result: x for x in moved}
    chosen = (x.operands[1 + side] for x in selects.values())
    results = {x: Scalar(x.dtype) for x in chosen if x in work}
    idle = Case([], [Scalar(x.dtype, np.zeros((), x.dtype), True) for x in results])
    busy = Case(list(work.values()), list(results))
    switches = [Switch(list(results.values()), flag, [idle, busy] if side else [busy, idle])]

    changed: list[Statement] = []
    for x in (x for x in block if not _is_among(x, work)):
        if isinstance(x, Compute) and x.result in selects:
            changed += [*switches, x._replace(operands=[results.get(y, y) for y in x.operands])]
            switches = []
        else:
            changed.append(x)
    return changed
