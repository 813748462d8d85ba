"""Limits on a pytree: on each element, or on the norm of the whole."""

import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_cwise._core import arguments, cost, dtypes
from jax_cwise._core.arguments import Implementation
from jax_cwise._core.compat import inline_jit
from jax_cwise._ops import bounds
from jax_cwise._ops.bilinear import scale
from jax_cwise._ops.clip import clip_op
from jax_cwise._tree.leaves import PyTree, flatten, naming_bad_leaves
from jax_cwise._tree.reductions import AxisName, global_norm

ReusedTree = Literal["tree"] | None


@naming_bad_leaves("tree.clip", "tree")
def clip(
    tree: PyTree,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    *,
    implementation: Implementation = None,
    reuse: ReusedTree = None,
) -> PyTree:
    """Applies `clip` with scalar bounds to every leaf. Leaves keep their dtypes.

    Args:
      tree: Leaves of floats or integers, in any mix.
      min: The lower bound, or None.
      max: The upper bound, or None.
      implementation: `"cuda"` for the kernel, `"xla"` for jnp, or None to let the library choose.
      reuse: `"tree"` lets the result take over the buffers of a loop carry or a donated argument.

    Examples:
      >>> [x.tolist() for x in cwise.tree.clip([jnp.array([-3.0, 0.5]), jnp.uint8(9)], -1, 1)]
      [[-1.0, 0.5], 1]
    """
    limits = {}  # By dtype, since integer bounds saturate.
    for path, leaf in jax.tree.leaves_with_path(tree):
        dtype = jax.typeof(leaf).dtype if isinstance(leaf, arguments.ARRAY_LIKE) else None
        if str(dtype) not in limits:
            name = "tree" + jax.tree_util.keystr(path)
            limits[str(dtype)] = bounds.from_host("tree.clip", name, dtype, min, max)
    return _clip(tree, limits, implementation, reuse)


@inline_jit("implementation", "reuse")
def _clip(tree: PyTree, limits: Any, implementation: Implementation, reuse: ReusedTree) -> PyTree:
    arguments.check_implementation("tree.clip", implementation)
    reused = arguments.reused_position("tree.clip", reuse, tree=0)
    leaves, policy = flatten("tree.clip", tree), cost.policy_of_a_tree_op(implementation)

    def clip_dtype(indices: list[int]) -> list[Array]:
        name, dtype = leaves.names[indices[0]], leaves.arrays[indices[0]].dtype
        (dtypes.FLOAT | dtypes.INTEGER).require("tree.clip", name, dtype)
        low, high = bounds.as_dtype("tree.clip", name, dtype, *limits[str(dtype)])
        _require_scalar("tree.clip", "min", low)
        _require_scalar("tree.clip", "max", high)
        own = leaves.at(indices)
        return clip_op.map(own, [low], [high], implementation=policy, reuse=reused)

    return leaves.map_groups(lambda x: x.dtype, clip_dtype)


@naming_bad_leaves("tree.clip_by_global_norm", "tree")
def clip_by_global_norm(
    tree: PyTree,
    max_norm: ArrayLike,
    *,
    axis_name: AxisName = None,
    implementation: Implementation = None,
    reuse: ReusedTree = None,
) -> tuple[PyTree, Array]:
    """Scales a tree down to a norm of `max_norm`. Below that norm it keeps its bits.

    As in optax, a NaN norm makes every element NaN, and an infinite norm makes finite elements 0.
    A `max_norm` of 0 gives zeros, and an infinite one never clips.
    Ahead of an optimiser, `jax_cwise.optax.clip_by_global_norm` is faster.

    Args:
      tree: Leaves of floats or complex numbers, which keep their dtypes.
      max_norm: A scalar, not negative. It may be traced.
      axis_name: Take the norm over this mapped or manual axis too; see `tree.l2_loss`.
      implementation: `"cuda"` for the kernel, `"xla"` for jnp, or None to let the library choose.
      reuse: `"tree"` lets the result take over the buffers of a loop carry or a donated argument.
        The kernel then writes nothing unless it clips.

    Returns:
      The clipped tree, and its norm before clipping.

    Examples:
      >>> clipped, norm = cwise.tree.clip_by_global_norm([6.0, 8.0], 5.0)
      >>> [x.item() for x in clipped], norm.item()
      ([3.0, 4.0], 10.0)
    """
    function = "tree.clip_by_global_norm"
    max_norm = checked_max_norm(function, max_norm)
    return scale_down(function, tree, max_norm, axis_name, implementation, implementation, reuse)


def checked_max_norm(function: str, max_norm: Any) -> Any:
    """Rejects a negative number, which would turn the tree around, before `jit` hides it."""
    if not isinstance(max_norm, numbers.Real):
        return max_norm
    if max_norm < 0:
        raise ValueError(f"{function}: max_norm must not be negative; got {max_norm}")
    return float(max_norm)


@inline_jit("function", "axis_name", "norm_by", "scale_by", "reuse")
def scale_down(
    function: str,
    tree: PyTree,
    max_norm: Any,
    axis_name: AxisName,
    norm_by: Implementation,
    scale_by: Implementation,
    reuse: ReusedTree,
) -> tuple[PyTree, Array]:
    """`clip_by_global_norm`, with an implementation for each of its two steps."""
    reused = arguments.reused_position(function, reuse, tree=1)
    limit = arguments.as_array(function, "max_norm", max_norm)
    (dtypes.FLOAT | dtypes.INTEGER).require(function, "max_norm", limit.dtype)
    _require_scalar(function, "max_norm", limit)
    leaves = flatten(function, tree)

    norm = global_norm(function, leaves, axis_name, norm_by)
    limit = limit.astype(norm.dtype)
    # Selecting before dividing keeps a zero norm and an infinite limit out of the derivatives.
    passes = (norm < limit) | ((limit == jnp.inf) & (norm == jnp.inf))
    factor = jnp.where(passes, 1, limit) / jnp.where(passes | (norm == 0), 1, norm)

    def scale_all(indices: list[int]) -> list[Array]:
        policy = cost.policy_of_a_tree_op(scale_by)
        return scale([factor], leaves.at(indices), implementation=policy, reuse=reused)

    return leaves.map_groups(lambda _: None, scale_all), norm


def _require_scalar(function: str, argument: str, value: Array) -> None:
    if value.ndim:
        raise ValueError(f"{function}: {argument} must be a scalar; got shape {value.shape}")
