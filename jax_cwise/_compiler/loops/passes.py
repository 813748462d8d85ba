"""The passes for one loop, in order, and how its kernel takes its place in the graph."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence, Set
from typing import NamedTuple

from jax import lax

from jax_cwise._compiler.ir import faults
from jax_cwise._compiler.ir.graph import Graph, Node, Value, node_like
from jax_cwise._compiler.ir.primitives import Trait
from jax_cwise._compiler.ir.setting import Setting
from jax_cwise._compiler.loops import (
    border,
    call,
    emit,
    errors,
    fission,
    limits,
    lockstep,
    nest,
    regions,
    shards,
    time_limit,
    verifier,
)
from jax_cwise._compiler.loops.border import Border
from jax_cwise._compiler.loops.expand import expand
from jax_cwise._compiler.loops.nest import Loop
from jax_cwise._compiler.loops.overwrites import without_whole_overwrites
from jax_cwise._compiler.loops.plan import Obstacle, Refusal, loop_p
from jax_cwise._compiler.loops.prune import pruned
from jax_cwise._compiler.loops.rows import Found, find_rows
from jax_cwise._compiler.loops.surroundings import Surroundings
from jax_cwise._compiler.loops.votes import Votes, find_votes, reusing_the_tests_sums
from jax_cwise._core import cost

_logger = logging.getLogger("jax_cwise.passes")


class Outcome(NamedTuple):
    graph: Graph[Node]
    refusals: Mapping[Graph[Node], Refusal]  # For the bodies of the loops that stay with XLA.


def replace_loops(graph: Graph[Node], setting: Setting) -> Outcome:
    """Each of the graph's own loops that gets a kernel becomes a node of `loop_p`."""
    if setting.implementation == "xla":
        return Outcome(graph, {})
    graph = _replace_regions(graph, setting) if setting.mesh is None else graph
    if not any(x.has(Trait.LOOP) for x in graph.nodes):
        return Outcome(graph, {})
    graph, refusals = without_whole_overwrites(graph).without_dead_nodes(), {}
    for node in [x for x in graph.nodes if x.has(Trait.LOOP) and x.bodies]:
        try:
            graph = _replace(node, graph, setting)
        except Refusal as refusal:
            refusals[node.bodies[0].graph] = refusal
    return Outcome(graph, refusals)


def _replace_regions(graph: Graph[Node], setting: Setting) -> Graph[Node]:
    for region in list(regions.find_regions(graph, setting.in_a_loop)):
        with contextlib.suppress(Refusal):
            graph = _replace(*regions.as_a_scan(region, graph, setting.replaced), setting)
    return graph


def _replace(node: Node, graph: Graph[Node], setting: Setting) -> Graph[Node]:
    """Returns the graph with a kernel in the loop's place, or raises a `Refusal`."""
    try:
        return _with(_run_passes(node, Surroundings.of(graph, setting), setting), node, graph)
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(Obstacle.FAULT, detail=faults.report(error)) from error


def _run_passes(node: Node, outside: Surroundings, setting: Setting) -> list[Node]:
    """The nodes that stand for a loop."""
    limits.check_length(node)
    wanted = {x for x in node.outputs if outside.readers[x]}
    loop = pruned(errors.without_callbacks(pruned(expand(node), wanted)), wanted)
    if nest.can_fail(loop) and setting.mesh is not None:
        raise Refusal(Obstacle.CHECKS_ON_A_MESH)
    votes = find_votes(loop, outside.before(node), wanted)
    loop = reusing_the_tests_sums(loop)
    if votes.needs_lockstep and (nest.can_fail(loop) or setting.mesh is not None):
        votes = Votes()
    if setting.has_time_limit:
        loop = time_limit.with_a_budget(loop)
        if nest.can_fail(loop) and setting.mesh is not None:
            raise Refusal(Obstacle.TIME_LIMIT)
    return _kernels_for(loop, votes, wanted, outside, setting)


def _kernels_for(
    loop: Loop, votes: Votes, wanted: Set[Value], outside: Surroundings, setting: Setting
) -> list[Node]:
    own = votes.taken_by_each_row(loop)
    if verdict := votes.needs_lockstep:
        in_step = lockstep.with_least_steps(own, verdict)
        settled = border.settle(
            in_step.loop, {*wanted, in_step.counts}, outside.with_a_node_before(in_step.zeros)
        )._replace(may_overwrite=[])
    else:
        settled = border.settle(own, wanted, outside)
    found = _rows_of(settled, votes.flags)
    if not votes.hold_for(settled.loop, found.rows, wanted):
        return _kernels_for(loop, Votes(), wanted, outside, setting)
    if verdict:
        kernel = _kernel_for(settled, found, setting)
        return [in_step.zeros, *settled.lifted, *in_step.run_twice(kernel)]

    def whole() -> list[Node]:
        return _with_its_border(_kernel_for(settled, found, setting), settled)

    def in_halves(halves: fission.Halves) -> list[Node]:
        nodes = []
        for half in halves.with_rows, halves.without_rows:
            own = border.settle(half, {*wanted, *halves.passed}, outside)
            kernel = _kernel_for(own, _rows_of(own, votes.flags), setting)
            nodes += _with_its_border(kernel, own)
        return list(dict.fromkeys(nodes))  # Both may lift the same work.

    if (halves := fission.split(own, found.deferred, wanted)) is None:
        return whole()
    return _quickest([whole, functools.partial(in_halves, halves)])


def _quickest(ways: Sequence[Callable[[], list[Node]]]) -> list[Node]:
    def time(nodes: Sequence[Node]) -> float:
        return sum(x.eqn.params["plan"].microseconds for x in nodes if x.eqn.primitive is loop_p)

    possible, refusals = [], []
    for way in ways:
        try:
            possible.append(way())
        except Refusal as refusal:
            refusals.append(refusal)
    if not possible:
        raise refusals[-1]
    return min(possible, key=time)


def _rows_of(settled: Border, flags: Sequence[Value]) -> Found:
    limits.check_equations(settled.loop)
    found = find_rows(settled.loop, flags)
    verifier.check_rows(settled.loop, found.rows)
    return found


def _kernel_for(settled: Border, found: Found, setting: Setting) -> Node:
    node, loop = settled.loop.node, settled.loop
    rows = shards.split_rows(found.rows, settled, setting)
    rows = call.in_the_order_of_memory(rows, {**settled.operands, **settled.results})
    _logger.debug("rows of %s: %s; mixed: %s", node.name, rows.dimensions, list(found.mixed))

    with limits.blaming_what_mixes(loop, found.mixed):
        rows, arguments, code = emit.first_that_fits(settled, rows)
        if not setting.is_forced:
            limits.check_gain(loop, rows, code)
    plan = emit.plan_of(settled, rows, arguments, code)
    if setting.has_time_limit and plan.microseconds > cost.LONGEST_KERNEL_BESIDE_A_DISPLAY:
        raise Refusal(Obstacle.TIME_LIMIT)
    _logger.debug("source of %s:\n%s", node.name, plan.kernel.source)
    inputs, outputs = ([x.array for x in own] for own in (arguments.operands, arguments.results))
    inputs += plan.fallback.inputs if plan.fallback else []
    return node_like(node, loop_p, inputs, outputs, plan=plan)


def _with_its_border(kernel: Node, settled: Border) -> list[Node]:
    copies = [node_like(kernel, lax.copy_p, [same], [x]) for x, same in settled.repeats.items()]
    return [*settled.lifted, kernel, *copies]


def _with(stand_ins: list[Node], loop: Node, graph: Graph[Node]) -> Graph[Node]:
    """The transposes that the kernel reads and writes through go too."""
    made, nodes = {x for node in stand_ins for x in node.outputs}, list[Node]()
    for node in graph.nodes:
        nodes += stand_ins if node is loop else [node] * made.isdisjoint(node.outputs)
    return dataclasses.replace(graph, nodes=nodes).without_dead_nodes()
