"""Makes the node that stands for a loop's kernel in the graph."""

from typing import NamedTuple

import numpy as np

from jax_cwise._compiler.ir.graph import Node, node_like
from jax_cwise._compiler.ir.primitives import loop_p
from jax_cwise._compiler.ir.refusal import Obstacle, Refusal
from jax_cwise._compiler.kernel.language import Program
from jax_cwise._compiler.kernel.target import Built, Target
from jax_cwise._compiler.loops import profit
from jax_cwise._compiler.loops.boundary.ports import Boundary
from jax_cwise._compiler.loops.boundary.surroundings import Surroundings
from jax_cwise._compiler.loops.lowering.signature import Signature
from jax_cwise._compiler.loops.nest import structure
from jax_cwise._compiler.loops.plan import LoopPlan, Result


class Lowered(NamedTuple):
    signature: Signature
    program: Program
    kernel: Built
    time: float


def node_for(
    boundary: Boundary,
    outside: Surroundings,
    lowered: Lowered,
    gain: float,
    target: Target,
) -> Node:
    signature, program, kernel, microseconds = lowered
    loop, rows, may_rerun = boundary.loop, signature.rows, structure.may_run_again(boundary.loop)
    inputs, outputs = ([x.array for x in side] for side in (signature.operands, signature.results))
    rechecked = {port.array for x, port in boundary.results.items() if x in rows.rechecked}
    replaceable = [x for x in outputs if x in rechecked or (may_rerun and x in loop.node.outputs)]
    if replaceable and (loop.is_a_region or not all(x in outside.makers for x in replaceable)):
        raise Refusal(Obstacle.NO_FALLBACK)  # XLA has no loop with these results.
    fallback = outside.graph_for(replaceable) if replaceable else None
    checks = () if may_rerun else structure.checks_in(loop)
    plan = LoopPlan(
        kernel,
        [(np.arange(n, dtype="i4"), (rows.mesh_axes[x],)) for x, n in rows.shard_counts.items()],
        [x.split for x in signature.operands],
        [
            Result(
                x.split,
                x.memory.type_in_xla[0],
                len(x.split) - len(x.array.shape),
                x.array in rechecked,
            )
            for x in signature.results
        ],
        program.scratch_arrays,
        structure.can_fail(loop),
        {x.eqn.params["number"]: x.eqn.params["raiser"] for x in checks},
        fallback,
        list(map(outputs.index, replaceable)),
        loop.node,
        loop.is_a_region,
        rows.grid,
        rows.team_size,
        program.cluster_size,
        program.spilled_arrays,
        sum(rows.size_in_a_row(carry.current) for carry in loop.carries),
        target.registers_for(program.body),
        profit.launches_of_xla(loop),
        microseconds + target.host_wait * bool(rechecked),
        gain,
    )
    splits = tuple(x.split[: len(x.array.shape)] for x in signature.results)
    inputs += fallback.inputs if fallback else []
    return node_like(loop.node, loop_p, inputs, outputs, plan=plan, splits=splits)
