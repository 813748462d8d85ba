"""Estimates a loop's time under XLA, and so whether its kernel pays."""

import math
from collections.abc import Callable, Iterable, Sequence

from jax_cwise._compiler.ir.graph import Node
from jax_cwise._compiler.kernel.target import Target
from jax_cwise._compiler.loops.nest import labels, structure, windows
from jax_cwise._compiler.loops.nest.structure import Cond, Equation, Loop
from jax_cwise._compiler.loops.nest.windows import Windows
from jax_cwise._compiler.loops.rows import estimates
from jax_cwise._compiler.loops.rows.layout import Rows

_PASSES_OF_A_PREFIX_SCAN, _LEAST_IN_VECTORS = 6, 16


def least_gain(loop: Loop, rows: Rows, microseconds: float, target: Target) -> float:
    """Returns a low estimate of the gain by a kernel of this duration and the sums after it."""
    ours = microseconds + sum(x in rows.summed for x in loop.outputs) * target.xla_launch
    counts = ((rows.shard_counts.get(y, 1) for y in rows.varying_axes(x)) for x in loop.outputs)
    theirs = _time_of_xla(loop, max(map(math.prod, counts), default=1), target)
    return theirs * target.xla_idling ** _levels_that_idle(loop, rows) / ours


def time_to_prepare(nodes: Iterable[Node], target: Target) -> float:
    """Returns the time of the launches with which XLA lays out a kernel's constants."""
    launches = sum(not x.info.is_elementwise and x.name not in labels.MOVES for x in nodes)
    return launches * target.xla_launch_in_a_loop


def _levels_that_idle(equation: Equation, rows: Rows) -> int:
    """Returns the depth to which the while_loops whose rows stop one by one are nested."""
    if isinstance(equation, Node):
        return 0
    inner = max((_levels_that_idle(x, rows) for x in equation.equations), default=0)
    test = structure.nodes_in(*equation.test) if isinstance(equation, Loop) else ()
    return inner + any(any(rows.axes[x]) for node in test for x in node.inputs)


def launches_of_xla(equation: Equation) -> int:
    """A step takes a launch for its counter, its state, and each sum, draw or scatter."""
    if isinstance(equation, Node):
        is_long = equation.name in windows.SCATTERS and Windows.of(equation).number > 1
        return int(is_long or equation.name in labels.SUMS or equation.name in labels.HASHES)
    if isinstance(equation, Cond):
        return 2 + min(sum(map(launches_of_xla, x.equations)) for x in equation.branches)
    steps, unroll = estimates.iterations_of(equation), equation.node.eqn.params.get("unroll", 1)
    rounds = math.ceil(steps / unroll) if unroll else 1
    return (2 * rounds if rounds > 1 else 1) + steps * sum(map(launches_of_xla, equation.equations))


def time_of_work(equations: Sequence[Equation], target: Target, shards: int = 1) -> float:
    """Returns the time of the arithmetic alone, with a thread for each element of each result."""

    def time(node: Node) -> float:
        threads = next((x.aval.size for x in node.outputs + node.inputs), 1) // shards
        return target.time_of_instructions(estimates.instructions_per_element(node), threads)

    return _over_a_whole_run(time, equations, of_branches=max)


def _time_of_xla(loop: Loop, shards: int, target: Target) -> float:
    """Returns a low estimate."""
    in_memory = *loop.constants, *(x.current for x in loop.carries), *(x.item for x in loop.reads)
    largest = max((x.bytes for x in in_memory), default=0)

    def read_by_a_sum(node: Node) -> float:
        """An operand that is larger than any array of the loop's is likely computed on the fly."""
        return sum(min(x.bytes, largest) for x in set(node.inputs) if node.name in labels.SUMS)

    state = sum(2 * x.current.bytes for x in estimates.rewritten_carries(loop))
    again = estimates.iterations_of(loop) * state + _over_a_whole_run(read_by_a_sum, [loop], min)
    moved = (
        sum(x.whole.bytes for x in (*loop.reads, *loop.writes)) + again / target.gain_from_caches
    )
    arithmetic = target.xla_slowdown * time_of_work([loop], target, shards)
    arithmetic += _over_a_whole_run(lambda x: _further_time_of(x, target), [loop], min)
    work = max(moved / target.bytes_per_microsecond / shards, arithmetic)
    made = sum(x.bytes for node in structure.nodes_in(loop) for x in node.outputs)
    launches = launches_of_xla(loop) * (1 if made > target.bytes_that_xla_compiles_whole else 0.1)
    return max(launches * target.xla_launch_in_a_loop, launches * target.xla_launch + work)


def _further_time_of(node: Node, target: Target) -> float:
    """Returns what a sum, a gather or a hash costs XLA beyond its instructions."""
    if node.name == "dot_general":
        sizes = {label: x.shape[i] for label, (x, i) in labels.labelled_axes(node)}
        _, (batched, _) = node.eqn.params["dimension_numbers"]
        matrices = math.prod(node.inputs[0].shape[i] for i in batched)
        return target.time_of_xlas_product(math.prod(sizes.values()), matrices)
    if node.name in ("gather", *windows.SCATTERS):
        return target.xla_per_term * math.prod(node.inputs[1].shape[:-1])
    if node.name in labels.HASHES:
        return target.xla_per_hash * node.outputs[0].aval.size
    if node.name not in labels.SUMS:
        return 0
    shape, axes = node.inputs[0].shape, node.eqn.params.get("axes", ())
    is_in_vectors = len(shape) - 1 in axes and shape[-1] >= _LEAST_IN_VECTORS
    passes = _PASSES_OF_A_PREFIX_SCAN if node.name in labels.CUMULATIVE else not is_in_vectors
    return target.xla_per_term * math.prod(shape) * passes


def _over_a_whole_run(
    amount: Callable[[Node], float],
    equations: Sequence[Equation],
    of_branches: Callable[[Iterable[float]], float],
) -> float:
    def total(equation: Equation) -> float:
        if isinstance(equation, Loop):
            return estimates.iterations_of(equation) * sum(map(total, equation.equations))
        if isinstance(equation, Cond):
            return of_branches(sum(map(total, x.equations)) for x in equation.branches)
        return amount(equation)

    return sum(map(total, equations))
