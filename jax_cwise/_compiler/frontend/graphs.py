"""Chooses how XLA builds CUDA graphs of the work that it keeps. docs/fuse.md has the rule."""

import contextlib
import enum
import functools

from jax_cwise._compiler.frontend.environment import bind
from jax_cwise._compiler.ir import faults, primitives
from jax_cwise._compiler.ir.graph import Node, equations_in
from jax_cwise._compiler.ir.primitives import REDUCTION_OF, Trait
from jax_cwise._compiler.kernel.target import ASSUMED_ITERATIONS
from jax_cwise._compiler.loops.nest import definitions
from jax_cwise._compiler.plan import Plan, XlaStep
from jax_cwise._core import compat, compiler_options, cost

_CONCURRENT = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
_HOWEVER_SHORT = {"xla_gpu_graph_min_graph_size": 1}
_WITH_LOOPS = {
    # XLA's default list, and WHILE.
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,WHILE"
    ),
    # A loop is one command. If that is too few for a graph, its body gets none either.
    **_HOWEVER_SHORT,
}


class Graphs(enum.Enum):
    """The ways to build CUDA graphs. The value of each is its compiler options."""

    CONCURRENT = _CONCURRENT
    WITH_LOOPS = _CONCURRENT | _WITH_LOOPS
    HOWEVER_SHORT = _HOWEVER_SHORT


def choose(plan: Plan) -> Graphs | None:
    setting = plan.setting
    if not setting.is_a_program or setting.implementation == "xla" or plan.fault:
        return None
    try:
        return _by_estimated_time(plan)
    except Exception as error:
        faults.report(error)
        return None


def _by_estimated_time(plan: Plan) -> Graphs | None:
    once = sum(step.microseconds for step in plan.steps)
    in_loops = _time_of(plan) - once
    host = cost.host_time_that_packing_saves(plan.jaxpr.in_avals, plan.jaxpr.out_avals)
    if in_loops > max(once, host, cost.NEGLIGIBLE_HOST_TIME):
        if _has_large_arrays(plan):  # Launches are then nothing beside the work.
            return None
        return Graphs.WITH_LOOPS if _loops_wait_for_the_host(plan) else Graphs.CONCURRENT

    # Outside a graph, the host describes every buffer to our handler in every call.
    if host > cost.NEGLIGIBLE_HOST_TIME and _is_too_short_for_a_graph(plan):
        return Graphs.HOWEVER_SHORT

    # A graph with branches takes the host longer to launch, and most of all with one for each leaf.
    # It pays only among many short products, each of which leaves most of the GPU idle.
    products = sum(x.has(Trait.PRODUCT) for step in plan.xla_steps for x in step.nodes)
    are_short = products >= max(cost.LEAST_PRODUCTS_TO_OVERLAP, once / cost.SHORT_PRODUCT)
    is_busy = once > cost.GPU_OVER_HOST_FOR_BRANCHES * host
    return Graphs.CONCURRENT if plan.kernels and are_short and is_busy else None


def calls_a_foreign_kernel(plan: Plan) -> bool:
    """Predicts what `compiler_options` will find in the module, by lowering unknown equations."""
    unknown = (x for x in equations_in(plan.jaxpr.jaxpr) if not primitives.name_of(x.primitive))
    for eqn in {(x.primitive, x.params.get("target_name")): x for x in unknown}.values():
        with contextlib.suppress(Exception):  # A callback, for one, needs the GPU to be lowered.
            alone = compat.jit(functools.partial(bind, eqn)).trace([x.aval for x in eqn.invars])
            module = alone.lower(lowering_platforms=("cuda",)).compiler_ir()
            if compiler_options.has_foreign_kernels(module):
                return True
    return False


def _is_too_short_for_a_graph(plan: Plan) -> bool:
    is_all_kernels = not any(x.bodies or x.nodes[0].has(Trait.PRODUCT) for x in plan.xla_steps)
    return is_all_kernels and 0 < len(plan.kernels) < cost.LAUNCHES_OF_A_GRAPH


def _has_large_arrays(plan: Plan) -> bool:
    nodes = (x for inner in plan.with_bodies for step in inner.xla_steps for x in step.nodes)
    in_memory = (x for node in nodes if node.has(Trait.PRODUCT | Trait.LOOP) for x in node.outputs)
    return any(cost.bytes_of(x.aval) > cost.MOST_HELD_BYTES for x in in_memory)


def _time_of(plan: Plan) -> float:
    def within(step: XlaStep) -> float:
        node = step.nodes[0]
        once = max(map(_time_of, step.bodies), default=0)
        if _ends_by_a_test(node):
            return ASSUMED_ITERATIONS * (once + cost.TEST_ON_THE_HOST)
        length = node.eqn.params.get("length") if node.has(Trait.LOOP) else None
        return length * (once + cost.XLA_LAUNCH_IN_A_LOOP) if isinstance(length, int) else once

    return sum(step.microseconds for step in plan.steps) + sum(map(within, plan.xla_steps))


def _loops_wait_for_the_host(plan: Plan) -> bool:
    """Returns whether loops belong inside the graph. If not, a graph for each body is faster."""
    if any(_ends_by_a_test(step.nodes[0]) for x in plan.with_bodies for step in x.xla_steps):
        return True
    bodies = [step.bodies[0] for step in plan.xla_steps if _is_a_loop(step)]
    inner = (step for body in bodies for x in body.with_bodies for step in x.xla_steps)
    return any(map(_is_a_loop, inner)) or any(map(_is_wide, bodies))


def _is_a_loop(step: XlaStep) -> bool:
    return bool(step.bodies) and step.nodes[0].has(Trait.LOOP)


def _is_wide(body: Plan) -> bool:
    """Returns whether so many launches overlap that the GPU would wait for the host."""

    def is_a_launch(node: Node) -> bool:
        return node.has(Trait.PRODUCT) or node.name in REDUCTION_OF.values()

    launches = sum(is_a_launch(x) for step in body.xla_steps for x in step.nodes)
    in_turn = max(body.graph.most_before(is_a_launch).values(), default=0) if body.graph else 0
    return launches >= cost.LAUNCHES_ABREAST * max(in_turn, 1)


def _ends_by_a_test(node: Node) -> bool:
    """Returns whether the node is a `while_loop`, or a linear solve that holds one."""
    if node.eqn.primitive.name not in ("linear_solve", "custom_linear_solve"):
        return node.name == "while"
    solve = definitions.of(node)
    return any(x.primitive.name == "while" for x in equations_in(solve.jaxpr)) if solve else False
