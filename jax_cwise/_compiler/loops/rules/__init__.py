"""For each primitive that may be in a loop's kernel: its axes, and the work of one row."""

from jax_cwise._compiler.cuda.scalars import ALL_C_TYPES
from jax_cwise._compiler.ir import primitives
from jax_cwise._compiler.ir.graph import Node, Value
from jax_cwise._compiler.loops.plan import Obstacle, Refusal
from jax_cwise._compiler.loops.rules import elementwise, flags, indexing, moves, random, sums
from jax_cwise._compiler.loops.rules.rule import Rule
from jax_cwise._compiler.loops.thread import dtype_of
from jax_cwise._core import dtypes

RULES = elementwise.RULES | moves.RULES | sums.RULES | indexing.RULES | random.RULES | flags.RULES


def of(node: Node) -> Rule:
    return RULES[node.name]


def objection_to(node: Node) -> Refusal | None:
    if parameter := primitives.unknown_parameter_in(node.eqn):
        return Refusal(Obstacle.UNKNOWN_PARAMETER, node, parameter)
    if node.name not in RULES:
        return Refusal(Obstacle.UNKNOWN_PRIMITIVE, node)
    if node.name in random.RULES and not random.has_a_counter_for_each_element(node):
        return Refusal(Obstacle.GENERATOR, node)
    if node.name == "reshape" and node.eqn.params["dimensions"] is not None:
        return Refusal(Obstacle.UNKNOWN_PARAMETER, node, "dimensions")
    return next(
        filter(None, (objection_to_value(x, node) for x in node.inputs + node.outputs)), None
    )


def objection_to_value(value: Value, node: Node) -> Refusal | None:
    if not all(isinstance(size, int) for size in value.shape):
        return Refusal(Obstacle.SYMBOLIC_SHAPE, node)
    if (dtype := dtype_of(value)) not in ALL_C_TYPES:
        is_key = dtype != "token" and dtypes.is_key(dtype) and dtype.itemsize > 0
        return Refusal(Obstacle.GENERATOR if is_key else Obstacle.DTYPE, node, dtype)
    return Refusal(Obstacle.EMPTY, node) if 0 in value.shape else None
