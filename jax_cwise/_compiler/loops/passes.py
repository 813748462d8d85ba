"""The passes for one loop, in order, and how its kernel takes its place in the graph."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jax import lax

from jax_cwise._compiler.ir import faults
from jax_cwise._compiler.ir.graph import Graph, Node, node_like
from jax_cwise._compiler.ir.primitives import Trait
from jax_cwise._compiler.ir.setting import Setting
from jax_cwise._compiler.loops import border, call, in_place, limits, shards, verifier
from jax_cwise._compiler.loops import cost as loop_cost
from jax_cwise._compiler.loops.border import Border
from jax_cwise._compiler.loops.call import Call
from jax_cwise._compiler.loops.expand import expand
from jax_cwise._compiler.loops.grid import Rows
from jax_cwise._compiler.loops.nest import Loop
from jax_cwise._compiler.loops.plan import LoopPlan, Obstacle, Refusal, Result, loop_p
from jax_cwise._compiler.loops.program import Program
from jax_cwise._compiler.loops.rows import find_rows
from jax_cwise._compiler.loops.surroundings import Surroundings
from jax_cwise._compiler.loops.thread import Thread
from jax_cwise._compiler.loops.tidy import tidy
from jax_cwise._compiler.loops.unroll import unroll

_logger = logging.getLogger("jax_cwise.passes")


class Outcome(NamedTuple):
    graph: Graph[Node]
    refusals: Mapping[Graph[Node], Refusal]  # For the bodies of the loops that stay with XLA.


def replace_loops(graph: Graph[Node], setting: Setting) -> Outcome:
    """Each of the graph's own loops that gets a kernel becomes a node of `loop_p`."""
    if setting.implementation == "xla" or not any(x.has(Trait.LOOP) for x in graph.nodes):
        return Outcome(graph, {})
    graph, refusals = graph.without_dead_nodes(), {}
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


def _run_passes(node: Node, surroundings: Surroundings, setting: Setting) -> list[Node]:
    """The nodes that stand for a loop."""
    limits.check_length(node)
    settled = border.settle(expand(node), surroundings)
    loop = settled.loop
    limits.check_equations(loop)
    rows, mixed = find_rows(loop)
    verifier.check_rows(loop, rows)
    rows = shards.split_rows(rows, settled, setting)
    rows = call.in_the_order_of_memory(rows, {**settled.operands, **settled.results})
    _logger.debug("rows of %s: %s; mixed: %s", node.name, rows.dimensions, list(mixed))

    with limits.blaming_what_mixes(loop, mixed):
        limits.check_size(loop, rows)
        arguments, code = _program_of(settled, rows)
        limits.check_memory(loop, rows, code)
        if not setting.is_forced:
            limits.check_gain(loop, rows, code)
    plan = _plan_of(loop, rows, arguments, code)
    _logger.debug("source of %s:\n%s", node.name, plan.kernel.source)
    inputs, outputs = ([x.array for x in own] for own in (arguments.operands, arguments.results))
    copies = [node_like(node, lax.copy_p, [same], [x]) for x, same in settled.repeats.items()]
    return [*settled.lifted, node_like(node, loop_p, inputs, outputs, plan=plan), *copies]


def _program_of(settled: Border, rows: Rows) -> tuple[Call, Program]:
    thread, loop = Thread(rows), settled.loop
    arguments, operands, results = Call(thread), {}, {}
    kept_in_place = in_place.carries_in_place(loop, rows)
    for carry in loop.carries:
        first, last, is_in_place = carry.first, carry.last, carry in kept_in_place
        is_own = rows.has_an_owner_in_every_thread(last) and not rows.sums_of(last)
        if is_in_place or (is_own and carry in settled.may_overwrite):
            old = settled.firsts[first]
            operands[first], results[last] = arguments.overwrite(first, old, last, is_in_place)
    operands |= {
        x: arguments.read(x, own) for x, own in settled.operands.items() if x not in operands
    }
    results |= {
        x: arguments.write(x, own) for x, own in settled.results.items() if x not in results
    }

    unroll(thread, loop, operands, results)
    code = tidy(Program(thread.number, thread.code.statements))
    verifier.check_program(code, results.values())
    return arguments, code


def _plan_of(loop: Loop, rows: Rows, arguments: Call, code: Program) -> LoopPlan:
    return LoopPlan(
        arguments.kernel(code),
        [(np.arange(count, dtype="i4"), (rows.mesh_axes[x],)) for x, count in rows.shards.items()],
        [slot.split for slot in arguments.operands],
        [Result(x.split, len(x.split) - len(x.array.shape)) for x in arguments.results],
        loop.node,
        rows.grid,
        sum(math.prod(rows.shape_in_a_thread(carry.current)) for carry in loop.carries),
        loop_cost.registers(code.body),
        loop_cost.launches_of_xla(loop),
        loop_cost.time_of_kernel(code),
    )


def _with(stand_ins: list[Node], loop: Node, graph: Graph[Node]) -> Graph[Node]:
    """The transposes that the kernel reads and writes through go too."""
    made, nodes = {x for node in stand_ins for x in node.outputs}, list[Node]()
    for node in graph.nodes:
        nodes += stand_ins if node is loop else [node] * made.isdisjoint(node.outputs)
    return dataclasses.replace(graph, nodes=nodes).without_dead_nodes()
