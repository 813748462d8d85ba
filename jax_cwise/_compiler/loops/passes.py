"""The passes for one loop, in order, and how its kernel takes its place in the graph."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping, Set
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
    limits,
    lockstep,
    nest,
    regions,
    shards,
    verifier,
)
from jax_cwise._compiler.loops.border import Border
from jax_cwise._compiler.loops.expand import expand
from jax_cwise._compiler.loops.grid import Axis, Rows
from jax_cwise._compiler.loops.nest import Loop
from jax_cwise._compiler.loops.overwrites import without_whole_overwrites
from jax_cwise._compiler.loops.plan import Obstacle, Refusal, loop_p
from jax_cwise._compiler.loops.prune import pruned
from jax_cwise._compiler.loops.rows import find_rows
from jax_cwise._compiler.loops.surroundings import Surroundings
from jax_cwise._compiler.loops.votes import Votes, find_votes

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
            stand_ins = _run_passes(node, Surroundings.of(graph, setting), setting)
        except Refusal as refusal:
            refusals[node.bodies[0].graph] = refusal
        except faults.Fault as fault:
            faults.report(fault)
            refusals[node.bodies[0].graph] = Refusal(Obstacle.FAULT, detail=str(fault))
        else:
            graph = _with(stand_ins, node, graph)
    return Outcome(graph, refusals)


def _replace_regions(graph: Graph[Node], setting: Setting) -> Graph[Node]:
    for region in list(regions.find_regions(graph, setting.in_a_loop)):
        scan, with_it = regions.as_a_scan(region, graph, setting.replaced)
        with contextlib.suppress(Refusal):
            stand_ins = _run_passes(scan, Surroundings.of(with_it, setting), setting)
            graph = _with(stand_ins, scan, with_it)
    return graph


def _run_passes(node: Node, outside: Surroundings, setting: Setting) -> list[Node]:
    """The nodes that stand for a loop."""
    limits.check_length(node)
    wanted = {x for x in node.outputs if outside.readers[x]}
    loop = pruned(errors.without_callbacks(pruned(expand(node), wanted)), wanted)
    if nest.can_fail(loop) and setting.mesh is not None:
        raise Refusal(Obstacle.CHECKS_ON_A_MESH)
    votes = find_votes(loop, outside.before(node), wanted)
    idling = [vote for vote, proof in votes.proofs.items() if not proof.changes_nothing]
    if not idling:
        return _kernel_for(loop, votes, wanted, outside, setting)
    if nest.can_fail(loop) or setting.mesh is not None:
        return _kernel_for(loop, Votes(), wanted, outside, setting)

    zeros, counting, highest, counted = lockstep.split(loop, *idling)
    counts, others = {*highest.inputs}, votes.without(*idling)
    first = _kernel_for(
        pruned(counting, counts), votes, counts, outside.with_a_node_before(zeros), setting
    )
    second = _kernel_for(pruned(counted, wanted), others, wanted, outside, setting)
    return list(dict.fromkeys([zeros, *first, highest, *second]))  # Both may lift the same work.


def _kernel_for(
    loop: Loop, votes: Votes, wanted: Set[Value], outside: Surroundings, setting: Setting
) -> list[Node]:
    settled, rows, mixed = _rows_of(loop, votes, wanted, outside)
    node, loop = loop.node, settled.loop
    rows = shards.split_rows(rows, settled, setting)
    rows = call.in_the_order_of_memory(rows, {**settled.operands, **settled.results})
    _logger.debug("rows of %s: %s; mixed: %s", node.name, rows.dimensions, list(mixed))

    with limits.blaming_what_mixes(loop, mixed):
        rows, arguments, code = emit.first_that_fits(settled, rows)
        if not setting.is_forced:
            limits.check_gain(loop, rows, code)
    inputs, outputs = ([x.array for x in own] for own in (arguments.operands, arguments.results))
    plan = emit.plan_of(loop, rows, arguments, code)
    _logger.debug("source of %s:\n%s", node.name, plan.kernel.source)
    inputs += node.inputs * nest.can_fail(loop)
    copies = [node_like(node, lax.copy_p, [same], [x]) for x, same in settled.repeats.items()]
    return [*settled.lifted, node_like(node, loop_p, inputs, outputs, plan=plan), *copies]


def _rows_of(
    loop: Loop, votes: Votes, wanted: Set[Value], outside: Surroundings
) -> tuple[Border, Rows, Mapping[Axis, Node]]:
    settled = border.settle(votes.taken_by_each_row(loop), wanted, outside)
    limits.check_equations(settled.loop)
    rows, mixed = find_rows(settled.loop, votes.flags)
    verifier.check_rows(settled.loop, rows)
    if not votes.hold_for(settled.loop, rows, wanted):
        return _rows_of(loop, Votes(), wanted, outside)
    return settled, rows, mixed


def _with(stand_ins: list[Node], loop: Node, graph: Graph[Node]) -> Graph[Node]:
    """The transposes that the kernel reads and writes through go too."""
    made, nodes = {x for node in stand_ins for x in node.outputs}, list[Node]()
    for node in graph.nodes:
        nodes += stand_ins if node is loop else [node] * made.isdisjoint(node.outputs)
    return dataclasses.replace(graph, nodes=nodes).without_dead_nodes()
