"""Broadcasts, reductions over some axes, rows of a history and scalar kernels, against `jit`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from half_integers import assert_same, draw, wrap
from helpers import planned_kernels
from jax import lax

import jax_cwise as cwise

pytestmark = pytest.mark.filterwarnings("ignore:Some donated buffers")

# Odd and whole vectors, rows longer than a block's round, and more rows than one block takes.
SHAPES = [(2, 3, 5), (3, 4, 16), (1, 7, 1), (2, 1, 18_000), (2, 2600, 8), (3, 33, 260)]
AXES = [axes for n in (1, 2) for axes in itertools.combinations(range(3), n)]


def each(f):
    return lambda *trees: jax.tree.map(f, *trees)


def check(fuse, f, *args, leaves=None):
    fused = fuse(f)
    assert_same(
        jax.jit(fused, donate_argnums=0)(*jax.tree.map(jnp.array, args)), jax.jit(f)(*args), ""
    )
    found = sum(count for count, *_ in planned_kernels(fused.explain(*args)))
    assert leaves is None or found == leaves


def without(shape, axes):
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


@pytest.mark.parametrize("axes", AXES, ids=str)
def test_an_operand_that_is_broadcast(fuse, rng, axes):
    trees = [[draw(rng, without(shape, own)) for shape in SHAPES] for own in ((), axes)]
    check(fuse, each(lambda x, y: x * y - y), *trees, leaves=len(SHAPES))


def test_an_outer_product(fuse, rng):
    trees = [[draw(rng, without(shape, [axis]), "bfloat16") for shape in SHAPES] for axis in (1, 2)]
    check(fuse, each(jnp.multiply), *trees, leaves=len(SHAPES))


@pytest.mark.parametrize("axes", AXES, ids=str)
def test_reductions_over_some_axes(fuse, rng, axes):
    def f(x):
        return -x, (x * x).sum(axes), x.max(axes, keepdims=True), (x > 1).any(axes)

    check(fuse, each(f), [draw(rng, shape) for shape in SHAPES])


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 1), (1, 2)], ids=str)
def test_those_of_adjacent_axes_get_a_kernel(axes):
    tree = [jax.ShapeDtypeStruct((3, 4, 5 + i), "f4") for i in range(4)]
    report = cwise.jit(each(lambda x: abs(x).sum(axes))).explain(tree)
    assert planned_kernels(report) == [(4, 1, 0)]


def test_long_sums_of_half_precision_are_rounded_once(fuse):
    tree = [jnp.ones((9000, 4), "bfloat16"), jnp.ones((4, 40_000), "bfloat16").T]
    sums = fuse(each(lambda x: lax.reduce_sum(x, [0])))(tree)
    assert [x[0] for x in sums] == [jnp.bfloat16(9000), jnp.bfloat16(40_000)]


def test_sums_along_both_axes_of_one_value(fuse, rng):
    tree = [draw(rng, shape[1:]) for shape in SHAPES]
    check(fuse, each(lambda x: wrap(x * (x * x).sum(0) + (x * x).sum(1)[:, None])), tree)


def test_sums_repeat_exactly(fuse, rng):
    tree = [rng.standard_normal(shape).astype("f4") for shape in SHAPES]
    sums = jax.jit(fuse(each(lambda x: (x.sum(1), x.sum(2), x.sum()))))
    assert_same(sums(tree), sums(tree), "")


WRITES = {
    "set": lambda history, i, row: history.at[i].set(row),
    "set, clipped": lambda history, i, row: history.at[i].set(row, mode="clip"),
    "update slice": lambda history, i, row: lax.dynamic_update_index_in_dim(history, row, i, 0),
}


@pytest.mark.parametrize("write", WRITES)
def test_rows_of_a_history(fuse, rng, write):
    shapes = [(1,), (5,), (4, 8), (3, 1001)]
    histories, rows = ([draw(rng, (*lead, *shape)) for shape in shapes] for lead in ((4,), ()))

    def f(histories, rows, i):
        def leaf(history, row):
            old = history[i - 1]
            return WRITES[write](history, i, old * row), jnp.vdot(old, row), history[i] + row

        return jax.tree.map(leaf, histories, rows)

    assert not fuse(f).explain(histories, rows, np.int32(0)).startswith("no kernels")
    fused, plain = jax.jit(fuse(f), donate_argnums=0), jax.jit(f)
    for i in map(np.int32, (0, 2, 3, 4, 99, -1, -9)):
        actual = fused(jax.tree.map(jnp.array, histories), rows, i)
        assert_same(actual, plain(histories, rows, i), f"row {i}")


def test_a_row_that_is_read_and_written_in_one_pass(fuse, rng):
    def f(histories, i, j):
        return [history.at[i].set(history[j] + 1) for history in histories]

    histories = [draw(rng, (3, size)) for size in (8, 5000)]
    for i, j in (1, 1), (0, 2):
        check(fuse, f, histories, np.int32(i), np.int32(j), leaves=2)


@pytest.mark.parametrize("dtype", ["f4", "bfloat16", "i4"])
def test_scalar_arithmetic_between_passes(fuse, rng, dtype):
    def f(tree, count):
        top = jnp.stack([x.max() for x in tree]).max()
        total = sum((x > 0).sum() for x in tree)
        scale = jnp.where(total % 2 == count % 2, top, -top)
        return [x * scale for x in tree], count + 1, total

    tree = [(2 * draw(rng, shape)).astype(jnp.dtype(dtype)) for shape in SHAPES]
    assert "scalars;" in fuse(f).explain(tree, np.int32(3))
    check(fuse, f, tree, np.int32(3))


def test_a_total_that_is_also_returned_is_finished(fuse, rng):
    def f(tree):
        totals = [(x * x).sum() for x in tree]
        return [x + wrap(sum(totals)) for x in tree], totals[3]

    check(fuse, f, [draw(rng, shape) for shape in SHAPES])


def test_the_gradient_of_one_element_is_a_leaf_like_the_others(fuse, rng):
    def step(biases, xs):
        def loss(biases):
            return sum(((x + b) * x).sum() for x, b in zip(xs, biases, strict=True))

        grads = jax.grad(loss)(biases)
        return [b - g * g for b, g in zip(biases, grads, strict=True)]

    biases, xs = ([draw(rng, (*rows, size)) for size in (1, 6, 6, 1)] for rows in ((), (5,)))
    assert planned_kernels(fuse(step).explain(biases, xs)) == [(4, 1, 0), (4, 2, 1)]
    check(fuse, step, biases, xs)


def test_totals_that_replace_what_they_come_from(fuse, rng):
    def f(tops, tree):
        return [(x + top).max(0) for top, x in zip(tops, tree, strict=True)], [jnp.zeros(1)] * 2

    tree = [draw(rng, shape) for shape in [(3, 8), (2600, 4), (1, 1), (2, 1)]]
    check(fuse, f, [x[0] for x in tree], tree)


@pytest.mark.parametrize("is_written_out", [False, True])
def test_a_mask_that_leaves_of_several_sizes_share(fuse, is_written_out):
    def masked_mean(x, mask):
        mask = jnp.broadcast_to(mask, x.shape) if is_written_out else mask
        return (x * mask).sum() / (jnp.ones_like(x) * mask).sum()

    tree, mask = [np.ones((2 + i, 3), "f4") for i in range(4)], np.array([1, 0, 1], "f4")
    assert fuse(lambda tree, mask: [masked_mean(x, mask) for x in tree])(tree, mask) == [1] * 4


@pytest.mark.parametrize("reduce", [jnp.sum, jnp.max, jnp.min])
@pytest.mark.parametrize("combine", [jnp.add, jnp.maximum, jnp.minimum])
def test_totals_that_another_reduction_combines(fuse, rng, reduce, combine):
    """Each leaf takes several blocks, whose partial totals only their own reduction may combine."""
    tree = [abs(draw(rng, 40_000 + i)) + i for i in range(5)]
    check(fuse, lambda tree: functools.reduce(combine, map(reduce, tree)), tree, leaves=5)


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_literal_counts_once_however_often_it_is_used(fuse, rng, is_shared):
    def f(tree):
        for _ in range(100):
            tree = [x + (1 if is_shared else i + 1) for i, x in enumerate(tree)]
        return tree

    check(fuse, f, [draw(rng, 5 + i) for i in range(3)], leaves=3)
