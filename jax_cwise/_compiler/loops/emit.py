"""From a loop whose rows are known to a thread's program, and from that to its plan."""

import math

import numpy as np

from jax_cwise._compiler.ir.graph import Value, literal
from jax_cwise._compiler.loops import cost as loop_cost
from jax_cwise._compiler.loops import in_place, limits, nest, shared, sizes, verifier
from jax_cwise._compiler.loops.arrays import Stored
from jax_cwise._compiler.loops.border import Border
from jax_cwise._compiler.loops.branches import restore_branches
from jax_cwise._compiler.loops.call import Call
from jax_cwise._compiler.loops.grid import Rows
from jax_cwise._compiler.loops.plan import LoopPlan, Obstacle, Refusal, Result
from jax_cwise._compiler.loops.program import Program, Space
from jax_cwise._compiler.loops.stages import mark_stages
from jax_cwise._compiler.loops.surroundings import Port
from jax_cwise._compiler.loops.team import Team
from jax_cwise._compiler.loops.thread import Thread
from jax_cwise._compiler.loops.tidy import tidy
from jax_cwise._compiler.loops.unroll import unroll
from jax_cwise._core import cost


def first_that_fits(settled: Border, rows: Rows) -> tuple[Rows, Call, Program]:
    most = limits.most_instructions(settled.loop.node)
    refusal = Refusal(Obstacle.TOO_LARGE, detail=most)
    for option in sizes.worth_trying(settled.loop, rows, most):
        spare = sizes.spare_registers(settled.loop, option)
        thread = Thread(option, most) if option.team == 1 else Team(option, most, spare)
        try:
            arguments, code = _program_of(settled, thread)
            limits.check_memory(settled.loop, option, code)
            return option, arguments, code
        except Refusal as own:
            if own.obstacle not in (Obstacle.TOO_LARGE, Obstacle.TOO_MUCH_MEMORY):
                raise
            refusal = own
    raise refusal


def _program_of(settled: Border, thread: Thread) -> tuple[Call, Program]:
    loop, rows = settled.loop, thread.rows
    arguments, operands, results = Call(thread), {}, {}
    kept_in_place = in_place.carries_in_place(loop, rows)
    for carry in loop.carries:
        first, last, is_in_place = carry.first, carry.last, carry in kept_in_place
        is_own = rows.has_an_owner_in_every_row(last) and not rows.sums_of(last)
        if is_in_place and (filler := _filler_of(first, settled, thread)) is not None:
            operands[first] = results[last] = arguments.write(
                last, Port.plain(last), Space.IN_PLACE
            )
            thread.write(operands[first], filler)
        elif is_in_place or (is_own and carry in settled.may_overwrite):
            old = settled.firsts[first]
            operands[first], results[last] = arguments.overwrite(first, old, last, is_in_place)
    operands |= {
        x: arguments.read(x, own, settled.surroundings.contents_of(own.array))
        for x, own in settled.operands.items()
        if x not in operands
    }
    results |= {
        x: arguments.write(x, own) for x, own in settled.results.items() if x not in results
    }

    failures = arguments.write_failures() if nest.can_fail(loop) else None
    unroll(thread, loop, operands, results, failures)
    code = tidy(Program(thread.number, thread.code.statements, rows.team))
    code = mark_stages(shared.settle(restore_branches(code)))
    verifier.check_program(code, results.values())
    return arguments, code


def _filler_of(first: Value, settled: Border, thread: Thread) -> Stored | None:
    """Returns the constant that a buffer starts full of, if its team should write that."""
    known, rows = literal(settled.operands[first].array), thread.rows
    if (
        known is None
        or rows.team == 1
        or rows.elements_in_a_thread(first) > cost.MOST_FILLED_ELEMENTS
    ):
        return None
    shape = rows.shape_in_a_row(first)
    return Stored(thread.code.literal(known, known.dtype), shape, (0,) * len(shape))


def plan_of(settled: Border, rows: Rows, arguments: Call, code: Program) -> LoopPlan:
    loop, has_checks = settled.loop, nest.can_fail(settled.loop)
    results = [x.array for x in arguments.results]
    rechecked = {port.array for x, port in settled.results.items() if x in rows.rechecked}
    replaceable = [x for x in results if x in rechecked or (has_checks and x in loop.node.outputs)]
    fallback = settled.surroundings.graph_for(replaceable, loop.node) if replaceable else None
    return LoopPlan(
        arguments.kernel(code),
        [(np.arange(count, dtype="i4"), (rows.mesh_axes[x],)) for x, count in rows.shards.items()],
        [slot.split for slot in arguments.operands],
        [
            Result(x.split, len(x.split) - len(x.array.shape), x.array in rechecked)
            for x in arguments.results
        ],
        has_checks,
        fallback,
        list(map(results.index, replaceable)),
        loop.node,
        rows.grid,
        rows.team,
        sum(math.prod(rows.shape_in_a_row(carry.current)) for carry in loop.carries),
        loop_cost.registers(code.body),
        loop_cost.launches_of_xla(loop),
        loop_cost.time_of_kernel(code) + cost.WAIT_FOR_A_RECHECK * bool(rechecked),
    )
