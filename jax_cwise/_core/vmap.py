"""Where an elementwise op puts the batch axis."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jax_cwise._core import shapes


def result_dim(leaf: Sequence[tuple[Array, int | None]]) -> int | None:
    """The batch axis of a leaf's result, given its operands and their batch axes.

    It stays where the operand of highest rank has it, which saves a transpose, unless some other
    operand would then have to be broadcast in memory.
    """
    batched = [(x.ndim, dim) for x, dim in leaf if dim is not None]
    if not batched:
        return None
    _, kept = max(batched)
    placed = [_placed_shape(x.shape, dim, kept) for x, dim in leaf]
    result = shapes.result_shape(placed)
    return kept if all(shapes.without_gaps(shape, result) == shape for shape in placed) else 0


def place(x: Array, dim: int | None, target: int | None) -> Array:
    """An operand with its batch axis at `target`. An unbatched one gets size 1 there."""
    if target is None:
        return x
    shape = _placed_shape(x.shape, dim, target)
    if dim is None:
        return x.reshape(shape)
    return jnp.moveaxis(shapes.pad_trailing(x, len(shape)), dim, target)


def _placed_shape(shape: shapes.Shape, dim: int | None, target: int) -> shapes.Shape:
    if dim is None:
        return shape if len(shape) <= target else (*shape[:target], 1, *shape[target:])
    rest = shapes.padded((*shape[:dim], *shape[dim + 1 :]), target)
    return (*rest[:target], shape[dim], *rest[target:])
