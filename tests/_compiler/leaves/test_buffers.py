"""Operands that are slices of an array, and results that update one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Bound, assert_trees_close
from jax import lax


def shift_rows(op):
    return lambda ops, v: v.at[1:].set(op(ops, v[:-1]))


def fused_halves(ops, v):
    halves = ops.fuse(lambda tree: [x * 2 + x.max() for x in tree])([v[1:1025], v[1025:2049]])
    return v.at[:1024].set(halves[0]).at[1024:2048].set(halves[1])


def row_by_row(ops, v):
    def step(i, v):
        row = lax.dynamic_slice_in_dim(v, 3 * i + 1, 1024)
        return lax.dynamic_update_slice_in_dim(v, ops.tanh_grad(row, row) % 7, 3 * i, 0)

    return lax.fori_loop(0, 5, step, v)


# XLA slices in place when the slice's size is a multiple of 256 bytes, whatever its offset.
SLICED = {
    "shifted clip": (shift_rows(lambda ops, x: ops.clip(x, 0.0, 9.0)), (16385, 1024)),
    "shifted select": (shift_rows(lambda ops, x: ops.select(x[:, 0] > 3, x, 0)), (4097, 1024)),
    "misaligned operand": (lambda ops, v: ops.reciprocal(v[1:]), (1025,)),
    "misaligned result": (lambda ops, v: v.at[1:].set(ops.reciprocal(v[1:] + 1)), (1025,)),
    "unravelled tree": (lambda ops, v: ops.tree.norm([v[:10], v[10:].reshape(32, 32)]), (1034,)),
    "fused halves": (fused_halves, (2049,)),
    "traced offsets": (row_by_row, (2048,)),
}


@pytest.mark.cuda
@pytest.mark.parametrize("donated", [(), (0,)])
@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("name", SLICED)
def test_slices_and_updates(rng, name, donated):
    f, shape = SLICED[name]
    v = rng.integers(1, 12, shape).astype("f4")
    actual = jax.jit(lambda v: f(Bound("cuda"), v), donate_argnums=donated)(jnp.array(v))
    expected = jax.jit(lambda v: f(Bound("xla"), v))(v)
    if not np.array_equal(actual, expected):  # Comparing in extended precision is slow.
        assert_trees_close(actual, expected)
