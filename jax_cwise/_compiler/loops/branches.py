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


def _with_branches(block: Block, uses: Mapping[Scalar, int]) -> Block:
    statements = [program.with_blocks(x, lambda inner: _with_branches(inner, uses)) for x in block]
    for flag, selects in _selects_by_flag(statements).items():
        for side in range(2):
            if _size_of(_only_for(side, selects, statements, uses)) >= cost.LEAST_WORK_OF_A_BRANCH:
                statements = _branched(flag, side, statements, uses)
                selects = _selects_by_flag(statements).get(flag, {})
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


def _branched(flag: Scalar, side: int, block: Block, uses: Mapping[Scalar, int]) -> list[Statement]:
    """The selects stay, and ignore the zeros that the other case gives them."""
    selects = _selects_by_flag(block).get(flag, {})
    work = {x.result: x for x in _only_for(side, selects, block, uses)}
    if not work:  # An earlier branch has taken the selects in.
        return list(block)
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
