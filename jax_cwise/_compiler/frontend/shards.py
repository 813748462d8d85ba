"""Runs a generated kernel on each device of a mesh."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jax_cwise._compiler.cuda import launch
from jax_cwise._compiler.cuda.compiler import Code
from jax_cwise._compiler.leaves.plan import KernelStep
from jax_cwise._compiler.leaves.setting import Axes, names_in
from jax_cwise._core import dtypes


def on_each(step: KernelStep, code: Code, operands: list[Array], mesh: Any) -> list[Array]:
    """Calls a kernel on each shard. Its totals are those of whole leaves."""

    def spec(axes: Axes) -> PartitionSpec:
        return PartitionSpec(*(names or None for names in axes))

    def on_shard(operands: list[Array]) -> list[Array]:
        results = launch.call(step.kernel, code, operands)
        for i, totals in enumerate(step.totals):
            split_over = list(map(names_in, totals.axes))
            results[i] = _combine(totals.reduction, results[i], mesh, split_over)
        return results

    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            on_shard,
            in_specs=([spec(x.axes) for x in step.operands],),
            out_specs=[PartitionSpec()] * len(step.totals) + list(map(spec, step.outputs.values())),
            axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
            check_vma=False,
        )(operands)


def _combine(reduction: str, totals: Array, mesh: Any, split_over: list[set[Any]]) -> Array:
    """The totals of all leaves, from those of their shards, in one all-reduce."""
    axes = tuple(name for name in mesh.axis_names if any(name in own for own in split_over))
    if not axes:
        return totals
    wide = totals.astype(np.int32) if totals.dtype == bool else dtypes.widen(totals)
    if reduction != "reduce_sum":
        combine = lax.pmax if reduction in ("reduce_max", "reduce_or") else lax.pmin
        return combine(wide, axes).astype(totals.dtype)
    for name in axes:  # Of a leaf's replicas, only the first counts.
        is_split = np.array([name in own for own in split_over])
        if not is_split.all():
            wide = jnp.where(is_split | (lax.axis_index(name) == 0), wide, 0)
    return lax.psum(wide, axes).astype(totals.dtype)
