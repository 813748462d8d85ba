"""A choice between two pytrees."""

import itertools
from typing import Any

import jax
from jax.typing import ArrayLike

from jax_cwise._core import arguments, cost
from jax_cwise._core.arguments import Implementation
from jax_cwise._core.compat import inline_jit
from jax_cwise._ops.select import ReusedBranch, select_leaves, typed_int
from jax_cwise._tree.leaves import PyTree, naming_bad_leaves, refuse_packed


@naming_bad_leaves("tree.select", "x", "y")
def select(
    cond: ArrayLike,
    x: PyTree,
    y: PyTree,
    *,
    implementation: Implementation = None,
    reuse: ReusedBranch = None,
) -> PyTree:
    """Applies `select` with one condition to every pair of leaves.

    Args:
      cond: Booleans that line up with the leading axes of every leaf.
      x: A pytree with leaves of any dtypes. They broadcast with those of `y` as in NumPy, so one
        initial state can serve a batch without being copied for each row.
      y: A pytree of the same structure.
      implementation: `"cuda"` for the kernel, `"xla"` for jnp, or None to let the library choose.
      reuse: `"x"` or `"y"` lets the result take over the buffers of a loop carry or a donated
        argument. The kernel then moves only the rows that change.

    Examples:
      >>> state = {"position": jnp.ones((2, 3)), "steps": jnp.array([7, 9])}
      >>> initial = {"position": jnp.zeros(3), "steps": 0}
      >>> cwise.tree.select(jnp.array([False, True]), initial, state)["steps"].tolist()
      [7, 0]
    """
    structure: Any
    (xs, structure), (ys, other) = jax.tree.flatten(x), jax.tree.flatten(y)
    if structure != other:
        raise ValueError(f"tree.select: x and y must have one structure; {_difference(x, y)}")
    if int in map(type, xs + ys):
        for i, path in enumerate(_paths(x)):
            xs[i] = typed_int("tree.select", f"x{path}", xs[i], ys[i])
            ys[i] = typed_int("tree.select", f"y{path}", ys[i], xs[i])
        x, y = structure.unflatten(xs), structure.unflatten(ys)
    return _select(cond, x, y, implementation, reuse)


@inline_jit("implementation", "reuse")
def _select(
    cond: Any, x: PyTree, y: PyTree, implementation: Implementation, reuse: ReusedBranch
) -> Any:
    if getattr(cond, "ndim", 0) > 0:  # A scalar picks a whole tree, however that is stored.
        refuse_packed("tree.select", "x", x)
    branches = list(zip(_paths(x), jax.tree.leaves(x), jax.tree.leaves(y), strict=True))
    arguments.check_implementation("tree.select", implementation)
    policy = cost.policy_of_a_tree_op(implementation)
    chosen = select_leaves("tree.select", cond, branches, policy, reuse)
    return jax.tree.unflatten(jax.tree.structure(x), chosen)


def _paths(tree: PyTree) -> list[str]:
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def _difference(x: PyTree, y: PyTree) -> str:
    for in_x, in_y in itertools.zip_longest(_paths(x), _paths(y)):
        if in_x != in_y:
            own, other = ("no leaf" if path is None else f"leaf {path!r}" for path in (in_x, in_y))
            return f"x has {own} where y has {other}"
    return f"got {jax.tree.structure(x)} and {jax.tree.structure(y)}"
