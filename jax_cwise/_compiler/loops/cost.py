"""What a loop takes as one kernel and under XLA, at the prices in `_core/cost.py`."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence, Set

from jax_cwise._compiler.ir.graph import Node, Value
from jax_cwise._compiler.ir.primitives import THREEFRY_SIZE
from jax_cwise._compiler.loops import program
from jax_cwise._compiler.loops.grid import Rows
from jax_cwise._compiler.loops.nest import Choice, Loop, Step
from jax_cwise._compiler.loops.program import (
    LANE,
    Barrier,
    Block,
    Compute,
    Load,
    Program,
    Repeat,
    Scalar,
    Space,
    Statement,
    Store,
    Switch,
)
from jax_cwise._compiler.loops.rules import indexing, moves, random, sums
from jax_cwise._core import cost

# ---- From the nest, before a thread's program is written ----


def rough_size(steps: Iterable[Step], rows: Rows) -> int:
    """The instructions in a thread's program."""

    def size(node: Node) -> int:
        is_a_sum = node.name in sums.RULES
        counted = node.outputs + node.inputs if is_a_sum else node.outputs
        elements = max(math.prod(rows.shape_in_a_row(x)) for x in counted)
        return elements * size_for_an_element(node)

    return sum(size(step) for step in steps if isinstance(step, Node))


def size_for_an_element(node: Node) -> int:
    if node.name in moves.RULES or node.name in indexing.UPDATES:
        return 0
    return THREEFRY_SIZE if node.name in random.HASHING else node.rule.code_size


def is_light(steps: Sequence[Step], rows: Rows) -> bool:
    """Whether a step takes a thread no longer than one launch takes."""
    cycles = rough_size(steps, rows) * cost.CYCLES_OF_A_LONE_WARP
    return cycles < cost.XLA_LAUNCH * cost.CYCLES_PER_MICROSECOND


def may_gain_by_fewer_threads(steps: Sequence[Step], rows: Rows) -> bool:
    is_busy = _cycles_for_an_instruction(rows.threads) > cost.CYCLES_OF_A_LONE_WARP
    return is_busy and rough_size(steps, rows) <= cost.MOST_LOOP_INSTRUCTIONS


def is_much_quicker(steps: Sequence[Step], rows: Rows, than: Rows) -> bool:
    def time(own: Rows) -> float:
        cycles = rough_size(steps, own) * _cycles_for_an_instruction(own.threads)
        items = (x.item for step in steps if isinstance(step, Loop) for x in step.writes)
        traffic = sum(x.aval.size * _bytes_for_a_store(x, own) for x in items)
        return max(cycles / cost.CYCLES_PER_MICROSECOND, traffic / cost.BYTES_PER_MICROSECOND)

    fits = rough_size(steps, rows) <= cost.MOST_LOOP_INSTRUCTIONS / 2
    return fits and time(rows) < 0.75 * time(than)


def _bytes_for_a_store(item: Value, rows: Rows) -> int:
    """Threads that do not store side by side each send a whole sector."""
    last_row_axis = max((i for i, axis in enumerate(rows.axes[item]) if axis), default=-1)
    apart = math.prod(item.shape[last_row_axis + 1 :]) * item.aval.dtype.itemsize
    return min(apart, cost.BYTES_OF_A_SECTOR)


def _cycles_for_an_instruction(threads: int) -> float:
    return max(cost.CYCLES_OF_A_LONE_WARP, threads / cost.LANES)


def launches_of_xla(loop: Loop) -> int:
    """A step has one for its counter, one for its state, and one for each sum and each draw."""
    steps = passes(loop.length)
    rounds = math.ceil(steps / max(loop.node.eqn.params.get("unroll", 1), 1))
    is_unrolled_whole = rounds == 1 or loop.node.eqn.params.get("unroll") == 0
    return (1 if is_unrolled_whole else 2 * rounds) + steps * _launches_within(loop.steps)


def _launches_within(steps: Sequence[Step]) -> int:
    def launches(step: Step) -> int:
        if isinstance(step, Loop):
            return launches_of_xla(step)
        if isinstance(step, Choice):
            return 2 + min(_launches_within(branch.steps) for branch in step.branches)
        return int(step.name in sums.RULES or step.name in random.HASHING)

    return sum(map(launches, steps))


def time_of_xla(loop: Loop, shards: int) -> float:
    """At least. It counts the arithmetic of sums as free."""
    # A step may write just a part of these.
    updates = (x for x in loop.body if not isinstance(x, Node) or x.name in indexing.UPDATES)
    updated = {x for step in updates for x in step.outputs}
    state = sum(cost.round_trip(x.current.aval) for x in loop.carries if x.next not in updated)
    streams = sum(cost.round_trip(x.whole.aval) / 2 for x in (*loop.reads, *loop.writes))
    in_memory = *loop.constants, *(x.current for x in loop.carries), *(x.item for x in loop.reads)
    largest = max((cost.round_trip(x.aval) / 2 for x in in_memory), default=0)
    traffic = (passes(loop.length) * state + streams + _reads_by_sums(loop, largest)) / shards
    work = max(traffic, _cycles_of_xla(loop, shards) / cost.CYCLES_PER_MICROSECOND)
    launches = launches_of_xla(loop)
    return max(launches * cost.XLA_LAUNCH_IN_A_LOOP, launches * cost.XLA_LAUNCH + work)


def _reads_by_sums(loop: Loop, longest: float) -> float:
    """An operand that is larger than any array of the loop's is likely computed as it is read."""

    def time(node: Node) -> float:
        operands = set(node.inputs) if node.name in sums.RULES else ()
        return sum(min(cost.round_trip(x.aval) / 2, longest) for x in operands)

    return _over_all_passes(time, [loop], of_branches=min)


def _cycles_of_xla(loop: Loop, shards: int) -> float:
    """It has a thread for each element."""

    def cycles(node: Node) -> float:
        threads = _elements_of(node) // shards
        return size_for_an_element(node) * _cycles_for_an_instruction(threads)

    return _over_all_passes(cycles, [loop], of_branches=max)


def _elements_of(node: Node) -> int:
    return next((x.aval.size for x in node.outputs + node.inputs), 1)


def time_of_work(steps: Sequence[Step]) -> float:
    """Returns a rough time for the steps in a kernel, whatever its rows and teams."""

    def cycles(node: Node) -> float:
        read = node.inputs if node.name in sums.RULES else []
        elements = max([_elements_of(node), *(x.aval.size for x in read)])
        return size_for_an_element(node) * _cycles_for_an_instruction(elements)

    return _over_all_passes(cycles, steps, of_branches=max) / cost.CYCLES_PER_MICROSECOND


def _over_all_passes(
    price: Callable[[Node], float],
    steps: Sequence[Step],
    of_branches: Callable[[Iterable[float]], float],
) -> float:
    def total(step: Step) -> float:
        if isinstance(step, Loop):
            return passes(step.length) * sum(map(total, step.steps))
        if isinstance(step, Choice):
            return of_branches(sum(map(total, branch.steps)) for branch in step.branches)
        return price(step)

    return sum(map(total, steps))


def passes(length: int | None) -> int:
    return cost.PASSES_OF_A_WHILE_LOOP if length is None else length


# ---- From a thread's program ----


def time_of_kernel(code: Program) -> float:
    threads = code.thread.below or 1
    cycles = _in_a_run(size_of, code.body) * _cycles_for_an_instruction(threads)
    crowding = max(registers(code.body) / cost.REGISTERS_OF_A_THREAD, 1)
    cycles *= min(crowding**2, cost.SLOWDOWN_BY_SPILLS)
    cycles += _in_a_run(_cycles_of_waiting, code.body) * max(threads / cost.RESIDENT_THREADS, 1)
    moved = _in_a_run(functools.partial(_bytes_moved_by, team=code.team), code.body)
    traffic = moved * threads / cost.BYTES_PER_MICROSECOND
    return cost.OUR_LAUNCH + max(cycles / cost.CYCLES_PER_MICROSECOND, traffic)


def _in_a_run(amount: Callable[[Statement], float], block: Block) -> float:
    def total(statement: Statement) -> float:
        match statement:
            case Repeat(counter=counter):
                return passes(counter.below if counter else None) * _in_a_run(
                    amount, statement.body
                )
            case Switch():
                return max(_in_a_run(amount, case.body) for case in statement.cases)
        return amount(statement)

    return sum(map(total, block))


def _cycles_of_waiting(statement: Statement) -> float:
    if isinstance(statement, Compute):
        return cost.CYCLES_OF_A_SHUFFLE / 2 * (statement.primitive == "swap")  # Some overlap.
    return cost.CYCLES_OF_A_HANDOVER / 2 * isinstance(statement, Barrier)


def _bytes_moved_by(statement: Statement, team: int) -> float:
    """A cache merges the loads of threads that are not side by side, but not their stores."""
    if not isinstance(statement, Load | Store) or not statement.offset.terms:
        return 0
    size = statement.memory.dtype.itemsize
    if statement.memory.space is Space.LOCAL:
        return 0 if program.is_searched(statement.memory) else size
    if statement.memory.space is Space.SHARED:
        return 0
    places = math.prod(x.below or 1 for x in statement.offset.indices if x.dtype == LANE)
    threads = max(team / places, 1)  # Those that touch each element.
    if isinstance(statement, Load):
        return 0 if statement.memory.bytes <= cost.BYTES_NEAR_A_BLOCK else size / threads
    apart = min(abs(stride) for _, stride in statement.offset.terms)
    return min(size * apart, cost.BYTES_OF_A_SECTOR) / threads


def size_of(statement: Statement) -> int:
    if isinstance(statement, Compute):
        return statement.size
    if not isinstance(statement, Load | Store):
        return 0
    if program.is_searched(statement.memory):
        positions = math.prod(x.below or 1 for x in statement.offset.indices)
        return min(positions, statement.memory.size) if statement.offset.terms else 0
    return 2


def registers(body: Block) -> int:
    """Roughly: the most numbers that are needed later, at any point."""
    return cost.REGISTERS_FOR_ADDRESSES + _most_live(body, set())


def _most_live(block: Block, after: Set[Scalar]) -> int:
    live = set(after)
    most = count = sum(x.registers for x in live)
    for statement in reversed(block):
        made = live.intersection(program.results_of(statement))
        live -= made
        count -= sum(x.registers for x in made)
        needed = program.read_from_outside(statement)
        if isinstance(statement, Repeat):
            inside = program.free_in(statement.body, [x.next for x in statement.variables])
            inside -= set(program.given_to_the_body(statement))
            nexts = {x.next for x in statement.variables}
            most = max(most, _most_live(statement.body, live | inside | nexts))
        elif isinstance(statement, Switch):
            most = max(most, *(_most_live(x.body, live | set(x.results)) for x in statement.cases))
        new = needed - live
        live |= new
        count += sum(x.registers for x in new)
        most = max(most, count)
    return most
