"""Broadcasting from the leading axes.

Inside the package an operand lines up with the *leading* axes of the result, and broadcasts over
the rest and over its own axes of size 1. So one per-row operand serves leaves of any rank.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_cwise._core import sharding

Shape = tuple[Any, ...]  # Sizes may be symbolic.


def padded(shape: Shape, rank: int) -> Shape:
    return (*shape, *[1] * (rank - len(shape)))


def result_shape(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    sizes = zip(*(padded(shape, rank) for shape in shapes), strict=True)
    return tuple(next((size for size in along if size != 1), 1) for along in sizes)


def fits(shape: Shape, result: Shape) -> bool:
    """Whether `shape` broadcasts to `result` without enlarging it."""
    pairs = zip(shape, result, strict=False)
    return len(shape) <= len(result) and all(own in (1, size) for own, size in pairs)


def without_gaps(shape: Shape, result: Shape) -> Shape:
    """`shape`, grown so that the axes it does not broadcast over are adjacent, as kernels need."""
    own = [axis for axis, size in enumerate(shape) if size != 1]
    if not own:
        return shape
    return (*shape[: own[0]], *result[own[0] : own[-1]], *shape[own[-1] :])


def pad_trailing(x: Array, rank: int) -> Array:
    """An operand of ours, made ready for NumPy's broadcasting."""
    return x if x.ndim == 0 else x.reshape(padded(x.shape, rank))


def pad_leading(x: Array, rank: int) -> Array:
    """An array that broadcasts as in NumPy, made an operand of ours."""
    return x if x.ndim == 0 else x.reshape((*[1] * (rank - x.ndim), *x.shape))


def broadcast_to(x: Array, aval: Any) -> Array:
    """An operand of ours, written out in the shape and sharding of an array of type `aval`."""
    if x.shape == aval.shape:
        return sharding.reshard_like(x, aval)
    wanted = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return jnp.broadcast_to(pad_trailing(x, aval.ndim), aval.shape, out_sharding=wanted)


def sum_to(x: Array, aval: Any) -> Array:
    """The transpose of broadcasting from an array of type `aval`."""
    own = padded(aval.shape, x.ndim)
    axes = tuple(axis for axis, size in enumerate(x.shape) if own[axis] != size)
    total = jnp.sum(x, axes, keepdims=True) if axes else x
    return sharding.reshard_like(total.reshape(aval.shape), aval)
