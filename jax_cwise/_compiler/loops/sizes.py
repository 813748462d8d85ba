"""Chooses how many threads work on a row, from a rough price for each number of them."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jax_cwise._compiler.ir.graph import Node, Value
from jax_cwise._compiler.loops import cost as loop_cost
from jax_cwise._compiler.loops import nest, rules
from jax_cwise._compiler.loops.grid import Rows
from jax_cwise._compiler.loops.nest import Choice, Loop, Step
from jax_cwise._compiler.loops.rules import indexing, moves, sums
from jax_cwise._core import cost

TEAMS = 1, 4, 8, 16, 32, 64, 128, 256
_MOST_TO_TRY = 3
_LEAST_GAIN_OF_A_TEAM = 1.3  # A lone thread's price is the surer one.


class _Price(NamedTuple):
    instructions: float = 0
    cycles: float = 0  # Those of a warp that has no other to fill its waits.
    bytes: float = 0  # Those that come from the GPU's memory, for all rows.


def worth_trying(loop: Loop, rows: Rows, most_instructions: int) -> list[Rows]:
    """The quickest first. A later one is for when those before it turn out to be too large."""
    options = (dataclasses.replace(rows, team=team) for team in TEAMS)
    fitting = [x for x in options if _size_of(loop, x) <= most_instructions]
    return sorted(fitting, key=lambda rows: _cycles(loop, rows))[:_MOST_TO_TRY]


def least_cycles(loop: Loop, rows: Rows) -> float:
    return min(_cycles(loop, dataclasses.replace(rows, team=team)) for team in TEAMS)


def spare_registers(loop: Loop, rows: Rows) -> int:
    """Those that can keep weights, once the state and the work on it have theirs."""
    return max(
        cost.REGISTERS_OF_A_THREAD - cost.REGISTERS_TO_WORK_IN - 2 * _state_of(loop, rows), 0
    )


def _state_of(step: Step, rows: Rows) -> int:
    """The numbers that a thread carries, in the loop and the inner loop that has most."""
    if isinstance(step, Node):
        return 0
    within = max((_state_of(x, rows) for x in step.steps), default=0)
    if isinstance(step, Choice):
        return within
    made = {x for own in step.body if not _may_update(own) for x in own.outputs}
    sizes = [(rows.elements_in_a_thread(x.current), x.next in made) for x in step.carries]
    own = sum(size for size, is_made in sizes if is_made or size <= cost.MOST_CARRIED_ELEMENTS)
    # An inner loop's often takes the outer's place.
    return max(own, within) + min(own, within) // 2


def _may_update(step: Step) -> bool:
    """A long buffer that only these change is likely to stay in memory."""
    return not isinstance(step, Node) or step.name in indexing.UPDATES


def _terms_of(node: Node, rows: Rows) -> int:
    labels = rules.of(node).labels(node).operands
    if node.name != "dot_general":
        return math.prod(rows.shape_in_a_row(node.inputs[0]))
    pairs = zip(labels, map(rows.shape_in_a_row, node.inputs), strict=True)
    return math.prod({k: n for pair in pairs for k, n in zip(*pair, strict=True)}.values())


def _work(count: float, size: float = 1, waits: float = 0) -> _Price:
    """The same `size` instructions on each of `count` numbers, which fill one another's waits."""
    return _Price(count * size, max(count, cost.CYCLES_OF_A_LONE_WARP) * size + waits)


def _price_of_a_node(node: Node, rows: Rows) -> _Price:
    team, is_shared_work = rows.team, rows.has_a_wide_array(node)
    made = sum(rows.elements_in_a_thread(x) for x in node.outputs)
    handover = cost.CYCLES_OF_A_HANDOVER * (1 if team <= cost.WARP else 2)
    if node.name in sums.RULES:
        terms = _terms_of(node, rows)
        if not is_shared_work or node.name.startswith("cum"):
            return _work(terms)
        results = math.prod(rows.shape_in_a_row(node.outputs[0]))
        levels = math.log2(min(max(team // results, 1), cost.WARP, max(terms // results, 1)))
        waits = levels * cost.CYCLES_OF_A_SHUFFLE + handover * (results > 1 or team > cost.WARP)
        return _work(1.5 * math.ceil(terms / team) + 2 * levels + 4, waits=waits)
    if not is_shared_work or not (node.name in moves.RULES or node.name in indexing.RULES):
        return _work(made, loop_cost.size_for_an_element(node))
    if node.name in indexing.UPDATES:
        return _work(min(made, cost.MOST_CARRIED_ELEMENTS), 4, handover)
    is_uniform = not node.inputs or math.prod(rows.shape_in_a_row(node.inputs[0])) == 1
    if is_uniform or (
        moves.view_by(node) and node.inputs[0].aval.size == node.outputs[0].aval.size
    ):
        return _Price()
    return _work(made, 3, handover / 2)


def _size_of(loop: Loop, rows: Rows) -> float:
    """A team's long sums are loops."""
    most = cost.REGISTERS_OF_A_THREAD if rows.team > 1 else math.inf
    sizes = ((x, _price_of_a_node(x, rows).instructions) for x in nest.nodes_in(loop))
    return sum(min(size, most) if x.name in sums.RULES else size for x, size in sizes)


def _price_of_reading(weights: Value, rows: Rows) -> _Price:
    """Lone threads all read one element at once, and a team's read far apart in half the cases."""
    count, each = (
        rows.elements_in_a_thread(weights),
        cost.INSTRUCTIONS_OF_A_TEAMS_READ if rows.team > 1 else 2,
    )
    is_per_row = any(rows.axes.get(weights, ()))
    return _Price(
        each * count, cost.CYCLES_OF_A_READ * count, is_per_row * cost.bytes_of(weights.aval)
    )


def _total(prices: Iterable[_Price]) -> _Price:
    return _Price(*map(sum, zip(*prices, strict=True)))


def _price_of(steps: Sequence[Step], rows: Rows, reads: Mapping[Node, list[Value]]) -> _Price:
    def price(step: Step) -> _Price:
        if isinstance(step, Loop):
            once = _price_of(step.steps, rows, reads)
            return _Price(*(loop_cost.passes(step.length) * x for x in once))
        if isinstance(step, Choice):
            return max(_price_of(branch.steps, rows, reads) for branch in step.branches)
        reading = (_price_of_reading(x, rows) for x in reads.get(step, ()))
        return _total([_price_of_a_node(step, rows), *reading])

    return _total(map(price, steps))


def _weights_in(loop: Loop) -> dict[Node, list[Value]]:
    """For each product, its operands that never change."""
    steady, weights = set(loop.constants), {}
    for node in nest.nodes_in(loop):
        if node.name == "dot_general":
            weights[node] = [x for x in node.inputs if x in steady]
        elif moves.view_by(node) is not None and node.inputs[0] in steady:
            steady.update(node.outputs)
    return weights


def _cycles(loop: Loop, rows: Rows) -> float:
    weights, spare = _weights_in(loop), spare_registers(loop, rows)
    do_fit = sum(rows.elements_in_a_thread(x) for own in weights.values() for x in own) <= spare
    instructions, alone, traffic = _price_of([loop], rows, {} if do_fit else weights)
    # Threads with many registers take turns on the GPU, so there are few to fill a wait.
    waves = max(rows.threads / cost.RESIDENT_THREADS, 1)
    cycles = max(alone * waves, instructions * rows.threads / cost.LANES)
    elementwise = (x for x in nest.nodes_in(loop) if x.rule.is_elementwise)
    if spare < 2 * max((rows.elements_in_a_thread(x.outputs[0]) for x in elementwise), default=1):
        cycles *= cost.SLOWDOWN_BY_SPILLS
    cycles *= _LEAST_GAIN_OF_A_TEAM if rows.team > 1 else 1
    return max(cycles, traffic / cost.BYTES_PER_MICROSECOND * cost.CYCLES_PER_MICROSECOND)
