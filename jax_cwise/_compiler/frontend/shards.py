"""Runs a generated kernel on each device of a mesh."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jax_cwise._compiler.cuda import launch
from jax_cwise._compiler.cuda.compiler import Code
from jax_cwise._compiler.ir.setting import Axes, names_in
from jax_cwise._compiler.plan import KernelStep
from jax_cwise._core import dtypes, sharding


def on_each(step: KernelStep, code: Code, operands: list[Array], mesh: Any) -> list[Array]:
    """Calls a kernel on each shard. Its totals are those of whole leaves."""

    def on_shard(operands: list[Array]) -> list[Array]:
        results = launch.call(step.kernel, code, operands)
        for i, totals in enumerate(step.totals):
            split_over = list(map(names_in, totals.axes))
            results[i] = _combine(totals.reduction, results[i], mesh, split_over)
        return results

    outputs = [*[()] * len(step.totals), *step.outputs.values()]
    return mapped(on_shard, operands, [x.axes for x in step.operands], outputs, mesh)


def mapped(
    function: Callable[[list[Array]], list[Array]],
    operands: Sequence[Array],
    of_operands: Sequence[Axes],
    of_results: Sequence[Axes],
    mesh: Any,
) -> list[Array]:
    """Runs the function on each shard, with its arrays split along the given mesh axes."""

    def spec(axes: Axes) -> PartitionSpec:
        return PartitionSpec(*(names or None for names in axes))

    def split(x: Array, axes: Axes) -> Array:
        """Reshards along the Explicit axes. XLA does so itself along Auto axes."""
        explicit = tuple(tuple(x for x in names if x in mesh.explicit_axes) for names in axes)
        is_split = names_in(explicit) == set(sharding.mesh_axes(sharding.spec_of(jax.typeof(x))))
        return x if is_split else jax.reshard(x, spec(explicit))

    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            function,
            in_specs=(list(map(spec, of_operands)),),
            out_specs=list(map(spec, of_results)),
            axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
            check_vma=False,
        )(list(map(split, operands, of_operands)))


def _combine(reduction: str, totals: Array, mesh: Any, split_over: list[set[Any]]) -> Array:
    """Returns the totals of all leaves from those of their shards, in one all-reduce."""
    axes = tuple(name for name in mesh.axis_names if any(name in names for names in split_over))
    if not axes:
        return totals
    wide = totals.astype(np.int32) if totals.dtype == bool else dtypes.widen(totals)
    if reduction != "reduce_sum":
        combine = lax.pmax if reduction in ("reduce_max", "reduce_or") else lax.pmin
        return combine(wide, axes).astype(totals.dtype)
    for name in axes:  # Of a leaf's replicas, only the first counts.
        is_split = np.array([name in names for names in split_over])
        if not is_split.all():
            wide = jnp.where(is_split | (lax.axis_index(name) == 0), wide, 0)
    return lax.psum(wide, axes).astype(totals.dtype)
