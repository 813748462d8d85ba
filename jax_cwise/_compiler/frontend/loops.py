"""Runs a loop's kernel on traced arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cwise._compiler.cuda import launch
from jax_cwise._compiler.cuda.compiler import Code
from jax_cwise._compiler.frontend import shards
from jax_cwise._compiler.loops.plan import LoopPlan
from jax_cwise._core import dtypes, sharding
from jax_cwise._core.sharding import Aval


def run(
    plan: LoopPlan, code: Code, mesh: Any, operands: Sequence[Array], avals: Sequence[Aval]
) -> list[Array]:
    own, given = operands[: len(plan.operands)], operands[len(plan.operands) :]
    arrays = [jnp.asarray(numbers) for numbers, _ in plan.shard_numbers]
    arrays += [jax.random.key_data(x) if dtypes.is_key(x.dtype) else x for x in own]
    call = functools.partial(launch.call, plan.kernel, code)
    if mesh is None:
        results = call(arrays)
    else:
        splits = [*(split for _, split in plan.shard_numbers), *plan.operands]
        results = shards.mapped(call, arrays, splits, [x.split for x in plan.results], mesh)
    kept = results[len(results) - len(avals) :]
    finished = list(map(_finished, kept, (x.summed_axes for x in plan.results), avals))
    if (positions := plan.on_failure) is None:
        return finished

    def by_xla() -> list[Array]:
        outputs = plan.loop.eqn.primitive.bind(*given, **plan.loop.eqn.params)
        return [outputs[i] for i in positions]

    return lax.cond(results[0].any(), by_xla, lambda: finished)


def _finished(x: Array, summed_axes: int, aval: Aval) -> Array:
    if summed_axes:
        total = lax.reduce_sum(dtypes.widen(x), range(aval.ndim, x.ndim))
        x = dtypes.convert(total, aval.dtype)
    if dtypes.is_key(aval.dtype):
        x = jax.random.wrap_key_data(x, impl="threefry2x32")
    return sharding.reshard_like(x, aval)
