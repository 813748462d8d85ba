"""Everything that is decided about a jaxpr. Lowering runs it, and `explain` reports it."""

import dataclasses
import functools
import warnings

from jax_cwise._core import sharding
from jax_cwise._fuse.codegen.call import Call
from jax_cwise._fuse.planner import (
    bodies,
    buffers,
    calls,
    copies,
    faults,
    packs,
    placement,
    scalars,
    schedule,
    verifier,
)
from jax_cwise._fuse.planner.flatten import flatten
from jax_cwise._fuse.planner.graph import Graph, Jaxpr, Node, Value
from jax_cwise._fuse.planner.setting import Argument, Reuse, Setting
from jax_cwise._fuse.planner.stages import Kernel, Stage, Xla


@dataclasses.dataclass(eq=False, repr=False)
class Plan:
    jaxpr: Jaxpr
    setting: Setting
    graph: Graph
    placement: placement.Placement
    stages: list[Stage]
    buffers: buffers.Buffers
    packs: packs.Packs
    bodies: dict[Node, list["Plan"]]
    fault: str | None = None  # What the verifier found, in the plan that this one replaces.

    @property
    def kernels(self) -> list[Kernel]:
        return [stage for stage in self.stages if isinstance(stage, Kernel)]

    @property
    def nested(self) -> list["Plan"]:
        return [body for plans in self.bodies.values() for body in plans]

    @property
    def with_bodies(self) -> list["Plan"]:
        """This plan, and all those within it."""
        return [self, *(plan for body in self.nested for plan in body.with_bodies)]

    def call_of(self, kernel: Kernel) -> Call:
        return calls.of(kernel, self.placement, self.buffers.taken, self._partial_totals)

    @functools.cached_property
    def _partial_totals(self) -> set[Value]:
        return scalars.partial_totals(self.kernels)

    @functools.cached_property
    def has_kernels(self) -> bool:
        return any(plan.kernels for plan in self.with_bodies)

    @functools.cached_property
    def rewrites(self) -> bool:
        """Whether running the plan differs from running the jaxpr."""
        own = bool(self.kernels or self.packs.starts) or self.graph.has_expanded_ops
        return own or any(body.rewrites for body in self.nested)

    @property
    def lacks_shardings(self) -> bool:
        """Whether some work stays with XLA because only XLA will know how it is sharded."""
        stages = (stage for plan in self.with_bodies for stage in plan.stages)
        return placement.UNKNOWN in (stage.reason for stage in stages if isinstance(stage, Xla))


def make(jaxpr: Jaxpr, setting: Setting, is_a_branch: bool = False) -> Plan:
    """A plan that has been verified, or else one that leaves the jaxpr to XLA as it is."""
    try:
        return _make(jaxpr, setting, is_a_branch)
    except faults.Fault as fault:
        warnings.warn(
            f"jax_cwise found a bug in its own plan for a function, and left that to XLA: {fault}. "
            "The results are right. Please report this.",
            stacklevel=1,
        )
        graph = Graph(list(map(Value, jaxpr.in_avals)), [], [], has_expanded_ops=False)
        setting = setting._replace(replaced={})
        placed, reused = placement.Placement(graph, setting), buffers.Buffers(graph, [], setting)
        unopened = packs.Packs({}, {}, [], [])
        return Plan(jaxpr, setting, graph, placed, [], reused, unopened, {}, str(fault))


def _make(jaxpr: Jaxpr, setting: Setting, is_a_branch: bool) -> Plan:
    # On Auto axes a tree op has no kernel of its own, but a generated one may know the sharding.
    expand_trees = setting.implementation == "xla" or placement.has_auto_axes(setting.mesh)
    graph = flatten(
        jaxpr, setting.implementation, expand_trees=expand_trees, is_unsharded=setting.is_unsharded
    )
    is_a_step = bool(setting.replaced) and not setting.in_a_loop  # It donates, so it runs often.
    if setting.is_unsharded and (is_a_branch or is_a_step):
        graph = copies.add_fills(graph, jaxpr)
    graph = copies.add_moves(graph, jaxpr, setting.replaced)
    graph, setting, opened = packs.open_up(graph, setting)
    placed = placement.Placement(graph, setting)
    stages = schedule.make(graph, setting, placed)
    reused = buffers.Buffers(graph, stages, setting)
    stages = packs.connect(stages, graph, opened, placed)
    verifier.check(jaxpr, graph, stages, placed, reused, opened)

    def plan_body(node: Node, body: bodies.Body) -> Plan:
        operands = node.inputs[body.first_operand :]
        if body.carries is None:
            replaced = reused.replaced_within(node, operands)
            reusable = [reused.reuse_within(node, x) for x in operands]
        else:
            replaced, carried = dict(body.carries), set(body.carries.values())
            reusable = [Reuse.YES if i in carried else Reuse.NO for i in range(len(operands))]
        spreads = placed.spreads_within(node, body)
        arguments = list(map(Argument, (names.get(x, "") for x in operands), reusable, spreads))
        inner = setting._replace(arguments=arguments, replaced=replaced)
        if node.name == "shard_map":
            mesh = sharding.mesh_of([*body.jaxpr.in_avals, *body.jaxpr.out_avals])
            inner = inner._replace(
                mesh=mesh if placement.splits(mesh) else None, on_unknown_mesh=False
            )
        inner = inner._replace(in_a_loop=setting.in_a_loop or body.carries is not None)
        return make(body.jaxpr, inner, is_a_branch=node.name == "cond")

    names = {x: argument.name for x, argument in zip(graph.inputs, setting.arguments, strict=True)}
    nested = {node: [plan_body(node, body) for body in bodies.of(node)] for node in graph.nodes}
    nested = {node: plans for node, plans in nested.items() if plans}
    return Plan(jaxpr, setting, graph, placed, stages, reused, opened, nested)
