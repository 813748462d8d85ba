"""Runs a plan on traced arrays, which leaves the rewritten jaxpr in the trace."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Primitive, Var
from jax.interpreters import mlir

from jax_cwise._core import columns, compat, cost, precision, routes, sharding
from jax_cwise._fuse.codegen import compiler, expressions, kernel
from jax_cwise._fuse.codegen.call import Leaf, Pack, Twins, packs_of
from jax_cwise._fuse.codegen.compiler import Generated
from jax_cwise._fuse.codegen.kernel import Arrays
from jax_cwise._fuse.codegen.program import Program
from jax_cwise._fuse.frontend import shards
from jax_cwise._fuse.frontend.environment import Environment
from jax_cwise._fuse.planner import bodies
from jax_cwise._fuse.planner.graph import Jaxpr, Kind, Node, Value
from jax_cwise._fuse.planner.plan import Plan
from jax_cwise._fuse.planner.regions import Region
from jax_cwise._fuse.planner.setting import Axes
from jax_cwise._fuse.planner.stages import Kernel, Scalars, Xla


def lower(ctx: mlir.LoweringRuleContext, *args: Any, plan: Plan) -> Any:
    with compiler.running(routes.targets(ctx)) as generate:
        return _lower_plan(ctx, *args, plan=plan, code=_Code(plan, generate))


class _Code:
    """The kernels of a plan and of its bodies. All start to compile before the first is needed."""

    def __init__(self, plan: Plan, generate: compiler.Generate) -> None:
        self.generate = generate
        self.kernels = {
            own: [generate(own.call_of(stage)) for stage in own.kernels] for own in plan.with_bodies
        }


def _lower_plan(ctx: mlir.LoweringRuleContext, *args: Any, plan: Plan, code: _Code) -> Any:
    def run(*arrays: Array) -> list[Array]:
        # A runner holds tracers, so it must not outlive the trace.
        return _Runner(plan, code, Environment(), {}).run(*arrays)

    with precision.enough_for(precision.dtypes_in(plan.jaxpr.jaxpr)):
        return mlir.lower_fun(run)(ctx, *args)


# It stands for a body's plan until JAX lowers the body, with whatever named axes that has.
_plan_p = Primitive("cwise_plan")
_plan_p.multiple_results = True
_plan_p.def_effectful_abstract_eval(
    lambda *_, plan, code: (plan.jaxpr.out_avals, plan.jaxpr.effects)
)
mlir.register_lowering(_plan_p, _lower_plan)


def _as_jaxpr(plan: Plan, code: _Code) -> Jaxpr:
    """A jaxpr of the body's type that runs its plan."""
    if not plan.rewrites:
        return plan.jaxpr
    body = plan.jaxpr.jaxpr
    results = [Var(var.aval) for var in body.outvars]
    # The body's equations know the mesh that is current inside it.
    eqn = next(eqn for eqn in body.eqns if not compat.is_annotated(eqn)).replace(
        invars=list(body.invars),
        outvars=results,
        primitive=_plan_p,
        params={"plan": plan, "code": code},
        effects=body.effects,
        source_info=source_info_util.new_source_info(),
    )
    return ClosedJaxpr(
        body.replace(constvars=[], invars=body.invars, eqns=[eqn], outvars=results), ()
    )


class _Runner(NamedTuple):
    plan: Plan
    code: _Code
    env: Environment
    vectors: dict[Pack, Array]  # Each as the last kernel has left it.

    def run(self, *args: Array) -> list[Array]:
        graph, packs, types = self.plan.graph, self.plan.packs, self.plan.jaxpr.out_avals
        self.env.write(graph.inputs[: len(args)], args)
        for pack, x in packs.starts.items():
            self.vectors[pack] = self.env.read(x) if x else jnp.zeros(pack.size, pack.dtype)
        kernels = iter(self.code.kernels[self.plan])
        for stage in self.plan.stages:
            match stage:
                case Kernel(regions):
                    with _located([node for region in regions for node in region.nodes]):
                        self.run_kernel(stage, next(kernels))
                case Scalars(nodes):
                    with _located(nodes):
                        self.run_scalars(nodes)
                case Xla(nodes):
                    for node in nodes:
                        with _located([node]):
                            self.run_node(node)
        self.env.write(packs.ends.values(), map(self.vectors.__getitem__, packs.ends))
        self.unstack(graph.outputs[: len(types)])
        return list(map(self.env.read, graph.outputs, types))

    # ---- XLA's part ----

    def run_node(self, node: Node) -> None:
        eqn = node.eqn
        if node.kind is Kind.SCALAR:
            return self.run_scalars([node])
        if node.kind is Kind.STACK:
            results = [self.env.stack(node.inputs)]
        elif node.kind is Kind.FOLD:
            reduce = getattr(lax, expressions.REDUCTION_OF[node.name])
            results = [reduce(self.env.stack(node.inputs), (0,))]
        else:
            args = list(map(self.env.read, node.inputs, (atom.aval for atom in eqn.invars)))
            if plans := self.plan.bodies.get(node):
                jaxprs = [_as_jaxpr(plan, self.code) for plan in plans]
                eqn = eqn.replace(params=bodies.params_with(node, jaxprs))
            results = _bind(eqn, args)
        self.env.write(node.outputs, results)

    def run_scalars(self, nodes: list[Node]) -> None:
        if any(self.env.is_element(value) for node in nodes for value in node.inputs) and nodes[1:]:
            operands = zip(*(node.inputs for node in nodes), strict=True)
            vectors = list(map(self.env.read_shared_or_stacked, operands))
            result = _bind_at(nodes[0].eqn, vectors, (len(nodes),))
            self.env.write_elements([node.outputs[0] for node in nodes], result)
        else:
            for node in nodes:
                result = _bind_at(node.eqn, list(map(self.env.read, node.inputs)), ())
                self.env.write(node.outputs, [result])

    # ---- Kernels ----

    def run_kernel(self, stage: Kernel, generated: Generated) -> None:
        call, sets = generated.call, stage.twins
        regions = columns.join(sets)
        scalars = [
            self._scalar([region.scalars[k] for region in own], own[0])
            for twins, own in zip(call, sets, strict=True)
            for k in twins.passed
        ]
        packs = packs_of(call)
        axes = [self.plan.placement.axes_of_region(region) or () for region in regions]
        operands = [*map(self._operands, regions), *([self.vectors[pack]] for pack in packs)]
        results = self._launch(generated, axes + [()] * len(packs), Arrays(scalars, operands))

        for pack, own in zip(packs, results.leaves[len(regions) :], strict=True):
            self.vectors.update(zip([pack], own, strict=False))
        for region, own in zip(regions, results.leaves, strict=False):
            outputs = [x for k, x in enumerate(region.outputs) if k not in region.written_at]
            self.env.write(outputs + (region.totals if region.kept is not None else []), own)
        totals = [
            values
            for own in sets
            if own[0].kept is None
            for values in zip(*(region.totals for region in own), strict=True)
        ]
        for values, vector in zip(totals, results.shared, strict=True):
            self.env.write_elements(values, vector)

    def _scalar(self, values: Sequence[Value], region: Region) -> Array:
        if (fold := region.folds.get(values[0])) is None:
            return self.env.read_shared_or_stacked(values)
        return (
            self.env.vector_of(fold.values[0])
            if fold.may_be_partial
            else self.env.stack(fold.values)
        )

    def _operands(self, region: Region) -> list[Array]:
        # A leaf's whole arrays get one shape, since a result can only take a buffer of its own.
        arrays = [
            self.env.read(x.source, region.leaf.aval if x.is_whole else None)
            for k, x in enumerate(region.reads)
            if k not in region.read_at
        ]
        return arrays + list(map(self.env.read, region.updated))

    def unstack(self, values: Sequence[Value]) -> None:
        """Takes scalars out of their vectors in one kernel, where XLA would launch one for each."""
        elements = list(filter(self.env.is_element, dict.fromkeys(values)))
        for dtype, indices in columns.groups(value.aval.dtype for value in elements).items():
            if len(indices) <= cost.FEW_COPIES:
                continue
            for own in cost.for_each_call([elements[i] for i in indices]):
                copy = Twins(Program.filling(dtype), [Leaf(())] * len(own), per_leaf={0})
                operands = Arrays([self.env.stack(own)], [[]] * len(own))
                results = self._launch(self.code.generate([copy]), [()] * len(own), operands)
                self.env.write(own, columns.join(results.leaves))

    def _launch(self, generated: Generated, leaves: Sequence[Axes], operands: Arrays) -> Arrays:
        if (mesh := self.plan.setting.mesh) is None:
            return kernel.launch(generated, operands)
        return shards.on_each(generated, operands, mesh, leaves)


def _located(nodes: Sequence[Node]) -> contextlib.AbstractContextManager[None]:
    """Gives what is traced the scopes that all the nodes have, and the last one's source line."""
    levels = zip(*{node.origin.name_stack.stack for node in nodes}, strict=False)
    scopes = (level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))
    name_stack = source_info_util.current_name_stack() + source_info_util.NameStack(tuple(scopes))
    return source_info_util.user_context(nodes[-1].eqn.source_info.traceback, name_stack=name_stack)


def _bind(eqn: Any, args: Sequence[Array]) -> list[Array]:
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def _bind_at(eqn: Any, args: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """An elementwise equation at another shape than it was traced with."""
    varying = eqn.outvars[0].aval.manual_axis_type.varying
    return _bind(eqn, [sharding.vary(jnp.broadcast_to(x, shape), varying) for x in args])[0]
