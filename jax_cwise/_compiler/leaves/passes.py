"""The passes, in order. The logger "jax_cwise.passes" shows what each makes, at level DEBUG."""

import logging
from collections.abc import Callable

import numpy as np

from jax_cwise._compiler.ir import faults
from jax_cwise._compiler.ir.graph import Body, Graph, Jaxpr, Node
from jax_cwise._compiler.ir.inline import inline
from jax_cwise._compiler.ir.printer import Printer
from jax_cwise._compiler.ir.setting import Argument, Setting, free_axes
from jax_cwise._compiler.leaves import stages, verifier
from jax_cwise._compiler.leaves.emit import emit
from jax_cwise._compiler.leaves.memory import Memory, assign_memory
from jax_cwise._compiler.leaves.packed_scans import carry_large_packs
from jax_cwise._compiler.leaves.partition import partition
from jax_cwise._compiler.leaves.plan import Plan
from jax_cwise._compiler.leaves.shard import Placement, shard
from jax_cwise._compiler.leaves.simplify import simplify
from jax_cwise._compiler.leaves.work import Work, WorkGraph
from jax_cwise._compiler.loops.passes import replace_loops
from jax_cwise._core import sharding

_logger = logging.getLogger("jax_cwise.passes")


def make_plan(jaxpr: Jaxpr, setting: Setting, graph: Graph[Node] | None = None) -> Plan:
    """A plan that has been verified, or else one that leaves the jaxpr to XLA as it is.

    A body comes with its `graph`, which was imported along with the function round it.
    """
    try:
        return _run_passes(jaxpr, setting, graph)
    except Exception as error:
        return Plan(jaxpr, setting, fault=faults.report(error))


def _run_passes(jaxpr: Jaxpr, setting: Setting, graph: Graph[Node] | None) -> Plan:
    printer = Printer()

    def show(name: str, text: Callable[[Printer], str]) -> None:
        if _logger.isEnabledFor(logging.DEBUG):
            _logger.debug("%s:\n%s", name, text(printer))

    imported = graph or inline(jaxpr, setting.implementation)
    show("import", lambda printer: printer.graph(imported))
    imported, refusals = carry_large_packs(replace_loops(imported, setting), setting)
    work = simplify(imported, setting)
    show("simplify", work.text)
    placement = shard(work)
    show("shard", placement.text)
    schedule = partition(work, placement)
    show("partition", lambda printer: stages.text_of(schedule, printer))
    memory = assign_memory(work, placement, schedule)
    show("memory", memory.text)
    verifier.check(imported, work, placement, memory)

    def plan_body(node: Work, body: Body) -> Plan:
        return make_plan(body.jaxpr, _setting_of(body, node, work, placement, memory), body.graph)

    plan = emit(jaxpr, imported, work, placement, memory, plan_body, refusals)
    show("emit", plan.text)
    return plan


def _setting_of(
    body: Body, node: Work, work: WorkGraph, placement: Placement, memory: Memory
) -> Setting:
    outer = work.setting
    given = [work.arguments.get(x, Argument()) for x in node.inputs[body.first_operand :]]
    contents = (_contents_within(body, i, x.contents) for i, x in enumerate(given))
    reuse, replaced = memory.within[node]
    spreads = placement.spreads_within(node, body)
    arguments = list(map(Argument, (x.name for x in given), reuse, spreads, contents))
    if node.name == "shard_map":
        mesh = sharding.mesh_of([*body.jaxpr.in_avals, *body.jaxpr.out_avals])
        outer = outer._replace(mesh=mesh if free_axes(mesh) else None, on_unknown_mesh=False)
    return outer._replace(
        arguments=arguments,
        replaced=replaced,
        in_a_loop=outer.in_a_loop or body.carries is not None,
        is_a_branch=node.name == "cond",
        is_a_program=False,
    )


def _contents_within(body: Body, position: int, contents: np.ndarray | None) -> np.ndarray | None:
    """A body may get a slice, a shard or a broadcast of a constant, and a carry only starts so."""
    if contents is None or position in (body.carries or {}).values():
        return None
    return contents if contents.size == body.graph.inputs[position].aval.size else None
