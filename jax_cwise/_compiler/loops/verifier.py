"""Checks a loop's rows against its equations, and its program against itself.

No equation may mix a row axis, and no sum over rows may be forgotten. In the program, numbers are
made before they are used, carries keep their types, every access is in bounds, and each result is
written once, or by a team at least once.
"""

import collections
import math
from collections.abc import Hashable, Iterable, Set

from jax_cwise._compiler.ir.faults import require
from jax_cwise._compiler.ir.graph import Node
from jax_cwise._compiler.loops import nest, parts, program
from jax_cwise._compiler.loops.arrays import Stored
from jax_cwise._compiler.loops.grid import Axis, Rows
from jax_cwise._compiler.loops.nest import Loop
from jax_cwise._compiler.loops.program import (
    LANE,
    Block,
    Declare,
    Load,
    Memory,
    Program,
    Repeat,
    Scalar,
    Space,
    Store,
    Switch,
)
from jax_cwise._compiler.loops.rows import labelled_places


def check_rows(loop: Loop, rows: Rows) -> None:
    dimension_of = {axis: i for i, axes in enumerate(rows.dimensions) for axis in axes}
    for step in nest.walk(loop):
        by_label: dict[Hashable, tuple[Axis | None, int]] = {}
        for label, (x, i) in labelled_places(step):
            own = rows.axes[x][i], x.shape[i]
            if label is None:
                require(own[0] is None, "no equation mixes rows")
            elif x.shape[i] != 1:
                require(
                    by_label.setdefault(label, own) == own,
                    "an equation's arrays have the same rows",
                )
        if isinstance(step, Node):
            owed = parts.axes_summed_by(step, rows.axes).union(*map(rows.sums_of, step.inputs))
            require(
                all(owed == rows.sums_of(x) for x in step.outputs), "no sum over rows is forgotten"
            )
        else:
            kept = (rows.sums_of(source) <= rows.sums_of(target) for source, target in step.flows)
            require(all(kept), "no sum over rows is forgotten")
        for x in nest.values_of(step):
            spanned = [dimension_of[axis] for axis in rows.spanned_by(x)]
            require(
                len(set(spanned)) == len(spanned),
                "a value's row axes lie along different dimensions",
            )


def check_program(code: Program, results: Iterable[Stored]) -> None:
    _check_block(code.body, {code.thread})
    written = _stores_in(code.body)
    for memory in program.declared_in(code.body, Space.SHARED):
        require(written[memory] >= memory.size, "a team writes all of each array that it shares")
    for share in results:
        if isinstance(share.memory, Memory) and share.memory.space is Space.RESULT:
            count, size = written[share.memory], math.prod(share.shape)
            require(
                count == size or (count > size and code.team > 1), "each result is written once"
            )


def _check_block(block: Block, outside: Set[Scalar | Memory]) -> set[Scalar | Memory]:
    known = set(outside)
    for statement in block:
        reads = program.reads_of(statement)
        if isinstance(statement, Repeat):
            inside = _check_block(statement.body, known.union(program.given_to_the_body(statement)))
            _check_known([x.next for x in statement.variables], inside)
            require(
                all(len({x.dtype for x in own}) == 1 for own in statement.variables),
                "carries keep their types",
            )
            reads = [x.first for x in statement.variables]
        elif isinstance(statement, Switch):
            for case in statement.cases:
                _check_known(list(case.results), _check_block(case.body, known))
                require(
                    [x.dtype for x in case.results] == [x.dtype for x in statement.results],
                    "branches agree",
                )
            reads = [statement.number]
        elif isinstance(statement, Declare):
            known.add(statement.memory)
        elif isinstance(statement, Load | Store):
            _check_access(statement, known)
        _check_known(reads, known)
        known.update(program.results_of(statement))
    return known


def _check_known(reads: list[Scalar], known: Set[Scalar | Memory]) -> None:
    require(
        all(x.literal is not None or x in known for x in reads),
        "numbers are made before they are used",
    )


def _check_access(access: Load | Store, known: Set[Scalar | Memory]) -> None:
    x, memory, offset = access[:3]
    require(x.dtype == memory.dtype, "memory holds one dtype")
    require(memory.contents is None or memory.contents.size == memory.size, "a table is whole")
    require(
        memory.space not in (Space.LOCAL, Space.SHARED) or memory in known,
        "a row's arrays are declared",
    )
    forbidden = Space.RESULT if isinstance(access, Load) else Space.OPERAND
    require(memory.space is not forbidden, "operands are only read, and results only written")
    require(all(index.below for index in offset.indices), "every index has bounds")
    reaches = [((index.below or 1) - 1) * stride for index, stride in offset.terms]
    first = offset.constant + sum(x for x in reaches if x < 0)
    require(0 <= first < memory.size - sum(map(abs, reaches)), "every access is in bounds")


def _stores_in(block: Block) -> collections.Counter[Memory]:
    """The elements that a row may write, with a while_loop's and each branch's counted once."""
    counts = collections.Counter[Memory]()
    for x in block:
        if isinstance(x, Store):
            lanes = {index for index in x.offset.indices if index.dtype == LANE}
            counts[x.memory] += math.prod(index.below or 1 for index in lanes)
        steps = x.counter.below or 1 if isinstance(x, Repeat) and x.counter else 1
        for inner in program.blocks_in(x):
            counts.update({memory: count * steps for memory, count in _stores_in(inner).items()})
    return counts
