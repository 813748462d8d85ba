"""Every pass for the work on leaves, in order. The logger "jax_cwise.passes" shows the results."""

from collections.abc import Callable

from jax_cwise._compiler.ir import bodies
from jax_cwise._compiler.ir.graph import Body, Graph, Jaxpr, Node
from jax_cwise._compiler.ir.printer import Printer
from jax_cwise._compiler.ir.refusal import Refusals
from jax_cwise._compiler.ir.setting import Argument, Setting
from jax_cwise._compiler.kernel.target import Target
from jax_cwise._compiler.leaves import stages, verifier
from jax_cwise._compiler.leaves.emit import emit
from jax_cwise._compiler.leaves.memory import assign_memory
from jax_cwise._compiler.leaves.packed_scans import carry_large_packs
from jax_cwise._compiler.leaves.partition import partition
from jax_cwise._compiler.leaves.shard import shard
from jax_cwise._compiler.leaves.simplify import simplify
from jax_cwise._compiler.leaves.work import Work
from jax_cwise._compiler.plan import Plan


def plan_leaves(
    jaxpr: Jaxpr,
    imported: Graph[Node],
    refusals: Refusals,
    setting: Setting,
    target: Target,
    plan_body: Callable[[Body, Setting], Plan],
    printer: Printer,
) -> Plan:
    imported, refusals = carry_large_packs(imported, refusals, setting)
    work = simplify(imported, setting)
    printer.log("simplify", lambda: work.text(printer))
    placement = shard(work)
    printer.log("shard", lambda: placement.text(printer))
    schedule = partition(work, placement)
    printer.log("partition", lambda: stages.text_of(schedule, printer))
    memory = assign_memory(work, placement, schedule)
    printer.log("memory", lambda: memory.text(printer))
    verifier.check(imported, work, placement, memory)

    def plan_inside(node: Work, body: Body) -> Plan:
        given = [work.arguments.get(x, Argument()) for x in node.inputs]
        inner = bodies.setting_inside(body, node, setting, given)
        reuses, replaced = memory.within[node]
        found = zip(inner.arguments, reuses, placement.shardings_within(node, body), strict=False)
        arguments = [x._replace(reuse=reuse, auto_sharding=known) for x, reuse, known in found]
        return plan_body(body, inner._replace(arguments=arguments, replaced=replaced))

    plan = emit(jaxpr, target, imported, work, placement, memory, plan_inside, refusals)
    printer.log("emit", lambda: plan.text(printer))
    return plan
