"""Roughly how long a plan keeps the GPU and the host busy, in microseconds, for `explain`."""

import math

from jax_cwise._core import cost
from jax_cwise._core.sharding import Aval
from jax_cwise._fuse.planner.graph import Kind, Node, Value
from jax_cwise._fuse.planner.plan import Plan
from jax_cwise._fuse.planner.savings import PRODUCTS
from jax_cwise._fuse.planner.stages import Kernel

_FLOPS_PER_MICROSECOND = 4e8
# A product or reduction of XLA's, with the elementwise work round it.
_LAUNCHES_OF_A_NODE = 3


def host_time_that_packing_saves(plan: Plan) -> float:
    arguments = sum(map(_is_small_enough_to_pack, plan.jaxpr.in_avals))
    results = sum(map(_is_small_enough_to_pack, plan.jaxpr.out_avals))
    return cost.HOST_ARGUMENT * arguments + cost.HOST_RESULT * results


def gpu_time(plan: Plan) -> float:
    """A `while_loop` counts as one pass, since its length is not known."""
    time, results = 0.0, set(plan.graph.outputs)
    for stage in plan.stages:
        if isinstance(stage, Kernel):
            arrays = (x for region in stage.regions for x in region.whole_arrays + region.outputs)
            time += cost.OUR_LAUNCH + sum(cost.round_trip(x.aval) / 2 for x in arrays)
        else:
            time += sum(_time_of(node, results) for node in stage.nodes if node not in plan.bodies)
    for node, bodies in plan.bodies.items():
        time += max(map(gpu_time, bodies)) * _known(node.eqn.params.get("length", 1))
    return time


def has_a_while_loop(plan: Plan) -> bool:
    return any(node.name == "while" for own in plan.with_bodies for node in own.bodies)


def _time_of(node: Node, results: set[Value]) -> float:
    if node.name in PRODUCTS or node.kind is Kind.REDUCE:
        traffic = sum(cost.round_trip(x.aval) / 2 for x in node.inputs + node.outputs)
        arithmetic = _flops(node) / _FLOPS_PER_MICROSECOND
        return _LAUNCHES_OF_A_NODE * cost.XLA_LAUNCH + traffic + arithmetic
    if results.isdisjoint(node.outputs):  # XLA fuses it into what reads it.
        return 0
    # Other work, such as a scatter, may touch just a part of its result.
    return cost.XLA_LAUNCH + (cost.round_trip(node.outputs[0].aval) if node.is_elementwise else 0)


def _flops(node: Node) -> int:
    if node.name not in PRODUCTS:
        return 0
    right: Aval = node.eqn.invars[1].aval
    numbers = node.eqn.params["dimension_numbers"]
    summed = numbers[0][1] if node.name == "dot_general" else numbers.rhs_spec[1:]
    return 2 * _known(node.outputs[0].aval.size * math.prod(right.shape[i] for i in summed))


def _known(size: object) -> int:
    return size if isinstance(size, int) else 1


def _is_small_enough_to_pack(aval: Aval) -> bool:
    return 0 < cost.bytes_of(aval) <= cost.MOST_PACKED_BYTES
