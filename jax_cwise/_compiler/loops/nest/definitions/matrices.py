"""Factorisations of small real matrices, with LAPACK's conventions.

Each step finishes one row or column, and goes on with the smaller matrix that is left. So every
shape is static, and nothing is computed only to be masked.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cwise._compiler.ir.graph import Node

MOST_COLUMNS = 32  # A factorisation or a sort is written out for each column.


def function_for(node: Node) -> Callable[..., Any] | None:
    if node.name == "lu_pivots_to_permutation" and node.inputs[0].shape[-1] <= MOST_COLUMNS:
        one = functools.partial(_permutation, node.outputs[0].shape[-1])
        return lambda pivots, **_: over_leading_axes(one, pivots.ndim - 1)(pivots)
    if node.name not in FUNCTIONS or node.eqn.params.get("pivoting"):
        return None
    function, first = FUNCTIONS[node.name], node.inputs[0]
    if first.aval.dtype not in (jnp.float32, jnp.float64) or min(first.shape[-2:]) > MOST_COLUMNS:
        return None

    def on_each_matrix(*operands: Array, **params: Any) -> Any:
        one = functools.partial(function, **params)
        return over_leading_axes(one, len(first.shape) - 2)(*operands)

    return on_each_matrix


def over_leading_axes(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    for _ in range(count):
        function = jax.vmap(function)
    return function


def _joined(parts: Sequence[Array], axis: int = 0) -> Array:
    return jnp.concatenate([x for x in parts if x.size], axis)


def _after_zeros(x: Array, count: int) -> Array:
    return _joined([jnp.zeros(count, x.dtype), x])


def _cholesky(a: Array) -> Array:
    columns, is_definite = [], jnp.bool_(True)
    for done in range(len(a)):
        is_definite &= a[0, 0] > 0
        root = jnp.sqrt(a[0, 0])
        below = a[1:, 0] / root
        columns.append(_after_zeros(_joined([root[None], below]), done))
        a = a[1:, 1:] - below[:, None] * below
    return jnp.where(is_definite, jnp.stack(columns, 1), jnp.nan)


def _lu(a: Array) -> tuple[Array, Array, Array]:
    """Returns the factors, the row that each step swapped with, and the resulting permutation."""

    def swapped(rows: Array, other: Array) -> tuple[Array, Array]:
        """Returns the first row after the swap, and the rest."""
        is_other = jnp.arange(1, len(rows), dtype="i4") == other
        rest = jnp.where(lax.expand_dims(is_other, range(1, rows.ndim)), rows[0], rows[1:])
        return lax.dynamic_index_in_dim(rows, other, allow_negative_indices=False), rest

    finished, pivots, moved, order = [], [], [], jnp.arange(len(a), dtype="i4")
    for k in range(min(a.shape)):
        largest = lax.argmax(jnp.abs(a[:, k]), 0, "i4")
        (top, a), (origin, order) = swapped(a, largest), swapped(order, largest)
        finished.append(top)
        pivots.append(largest + k)
        moved.append(origin)
        if len(a):
            factors = a[:, k : k + 1] / jnp.where(top[0, k] == 0, 1, top[0, k])
            a = _joined([a[:, :k], factors, a[:, k + 1 :] - factors * top[:, k + 1 :]], 1)
    return _joined([*finished, a]), jnp.stack(pivots), _joined([*moved, order])


def _permutation(size: int, pivots: Array) -> Array:
    order = positions = jnp.arange(size, dtype=pivots.dtype)
    for k in range(len(pivots)):
        other = lax.dynamic_index_in_dim(order, pivots[k], allow_negative_indices=False)
        swapped = jnp.where(
            positions == k, other, jnp.where(positions == pivots[k], order[k], order)
        )
        order = jnp.where((pivots[k] >= 0) & (pivots[k] < size), swapped, order)
    return order


def _triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: Any,
) -> Array:
    if transpose_a == left_side:
        a, lower = a.T, not lower
    b = b if left_side else b.T
    solved, (end, rest) = [], (0, slice(1, None)) if lower else (len(a) - 1, slice(-1))
    while len(a):
        end = min(end, len(a) - 1)
        solved.append(b[end] if unit_diagonal else b[end] / a[end, end])
        a, b = a[rest, rest], b[rest] - a[rest, end][:, None] * solved[-1]
    return jnp.stack(solved if lower else solved[::-1], 0 if left_side else 1)


def _reflected(rows: Array, tail: Array, tau: Array) -> tuple[Array, Array]:
    """Returns the first row and the rest, after the reflection along `[1, *tail]`."""
    change = tau * (rows[0] + tail @ rows[1:] if rows[1:].size else rows[0])
    return rows[0] - change, rows[1:] - tail[:, None] * change


def _geqrf(a: Array) -> tuple[Array, Array]:
    """Returns R with the reflections' tails below it, and their factors."""
    tops, tails, taus, (height, width) = [], [], [], a.shape
    for k in range(min(height, width)):
        head, tail = a[0, 0], a[1:, 0]
        largest_below = jnp.abs(tail).max() if len(tail) else 0
        is_done, scale = largest_below == 0, jnp.maximum(largest_below, jnp.abs(head))
        length = scale * jnp.sqrt(((a[:, 0] / scale) ** 2).sum())  # Plain squares could overflow.
        diagonal = jnp.where(is_done, head, -jnp.copysign(length, head))
        tail = tail / jnp.where(is_done, 1, head - diagonal)
        taus.append(jnp.where(is_done, 0, (diagonal - head) / diagonal))
        top, a = _reflected(a[:, 1:], tail, taus[-1])
        tops.append(_after_zeros(_joined([diagonal[None], top]), k))
        tails.append(_after_zeros(tail, k + 1))
    upper = jnp.pad(jnp.stack(tops), [(0, height - len(tops)), (0, 0)])
    lower = jnp.pad(jnp.stack(tails, 1), [(0, 0), (0, width - len(tails))])
    return jnp.where(jnp.tri(height, width, -1, bool), lower, upper), jnp.stack(taus)


def _ormqr(a: Array, taus: Array, c: Array, *, left: bool, transpose: bool) -> Array:
    """Returns the product of `c` and the Q that `_geqrf` describes."""
    c, order = c if left else c.T, range(len(taus))
    for k in order if left == transpose else reversed(order):
        top, rest = _reflected(c[k:], a[k + 1 :, k], taus[k])
        c = _joined([c[:k], top[None], rest])
    return c if left else c.T


def _householder_product(a: Array, taus: Array) -> Array:
    return _ormqr(a, taus, jnp.eye(len(a), a.shape[1], dtype=a.dtype), left=True, transpose=False)


def _qr(a: Array, *, full_matrices: bool, **_: Any) -> tuple[Array, Array]:
    packed, taus = _geqrf(a)
    kept = len(a) if full_matrices else len(taus)
    q = _ormqr(packed, taus, jnp.eye(len(a), kept, dtype=a.dtype), left=True, transpose=False)
    return q, jnp.triu(packed[:kept])


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cholesky": _cholesky,
    "lu": _lu,
    "triangular_solve": _triangular_solve,
    "geqrf": _geqrf,
    "ormqr": _ormqr,
    "householder_product": _householder_product,
    "qr": _qr,
}
