"""How far ahead a scan reads its `xs`. Its step is compiled as many times over.

The distance depends on the free registers, the step's length and the number of rows.
"""

from typing import NamedTuple

from jax_cwise._compiler.loops import cost as loop_cost
from jax_cwise._compiler.loops import program
from jax_cwise._compiler.loops.program import Load, Program, Repeat, Space
from jax_cwise._core import cost

_MOST_STEPS = 32
_MOST_STEPS_OF_AN_INNER_SCAN = 4
_LEAST_STEPS = 4  # Fewer would spend much of a light step on counting.
_SPARE_REGISTERS = 24


class Reading(NamedTuple):
    loads: list[Load]
    steps: int  # Into registers.
    lead: int  # How many steps beyond those the cache is filled.


def read_ahead(scan: Repeat, code: Program) -> Reading:
    assert scan.counter and scan.counter.below and code.thread.below
    changing = {x for own in scan.body for x in program.results_of(own)}
    changing.update(variable.current for variable in scan.variables)
    loads = [
        x
        for x in scan.body
        if isinstance(x, Load) and x.memory.space is Space.OPERAND and x.memory.contents is None
        if scan.counter in x.offset.indices and changing.isdisjoint(x.offset.indices)
    ]
    # The items in use and those in flight both take registers.
    free = max(cost.REGISTERS_OF_A_THREAD - _SPARE_REGISTERS - loop_cost.registers(code.body), 0)
    room = free // 2 // max(sum(x.result.registers for x in loads), 1)
    bytes_of_a_step = code.thread.below * sum(x.result.dtype.itemsize for x in loads)
    within = list(program.walk(scan.body))
    limits = [
        _MOST_STEPS if any(own is scan for own in code.body) else _MOST_STEPS_OF_AN_INNER_SCAN,
        scan.counter.below,
        room,
        cost.INSTRUCTIONS_THAT_HIDE_A_LOAD // max(sum(map(loop_cost.size_of, within)), 1),
        max(cost.BYTES_IN_FLIGHT // bytes_of_a_step if loads else 0, _LEAST_STEPS),
    ]
    has_loops = any(isinstance(x, Repeat) for x in within)
    most = 1 if has_loops else max(min(limits), 1)
    # Steps that are left over are compiled once more.
    divisors = (n for n in range(most, most * 3 // 4, -1) if scan.counter.below % n == 0)
    steps = next(divisors, most)
    # Only a light step that moves much, in threads too few to keep memory busy, waits for it.
    starves = (
        most >= min(room, _MOST_STEPS) > 0 and steps * bytes_of_a_step < 2 * cost.BYTES_IN_FLIGHT
    )
    is_long = scan.counter.below * bytes_of_a_step > cost.BYTES_OF_THE_CACHE / 2
    return Reading(loads if room else [], steps, steps if starves and is_long else 0)
