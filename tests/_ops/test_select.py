import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import COMPLEX, FLOATS, INTEGERS, assert_bits, random, random_bits

import jax_cwise as cwise

DTYPES = ["bool", *INTEGERS, *FLOATS, *COMPLEX, "float8_e4m3fn", "float8_e5m2"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_copies_bits(ops, rng, dtype):
    shape = (9, 7, 133)
    x, y = random_bits(rng, (2, *shape), dtype)
    conds = [np.True_, np.False_]
    conds += [random(rng, s, bool) for s in ((9,), (9, 7), shape, (1, 7), (1, 1, 133), (9, 1, 133))]
    for cond in conds:
        assert_bits(ops.select(cond, x, y), reference.select(cond, x, y))


def test_a_vector_picks_rows(ops):
    a, b = np.array([[1, 2], [3, 4]], "i4"), np.array([[5, 6], [7, 8]], "i4")
    assert ops.select(np.array([False, True]), a, b).tolist() == [[5, 6], [3, 4]]


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize(
    "cond, x, y",
    [
        ((6,), (), (6, 35)),
        ((6,), (35,), (6, 35)),
        ((6,), (6, 1), (35,)),
        ((6, 35), (), ()),
        ((6, 35), (6, 35), (1, 1)),
        ((), (), ()),
        ((4,), (5, 1), (4, 5, 48)),
        ((4, 5), (4, 1, 48), (5, 48)),
    ],
    ids=str,
)
def test_branches_broadcast(ops, rng, dtype, cond, x, y):
    operands = random(rng, cond, bool), random(rng, x, dtype), random(rng, y, dtype)
    assert_bits(ops.select(*operands), reference.select(*operands))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
@pytest.mark.parametrize("shapes", [((5,), (5, 3), (5, 3)), ((5,), (), (5,)), ((5, 2), (), ())])
def test_keys(ops, rng, impl, shapes):
    cond = random(rng, shapes[0], bool)
    x, y = (jax.random.split(jax.random.key(i, impl=impl), shapes[i]) for i in (1, 2))
    result = ops.select(cond, x, y)
    expected = jnp.where(cond.reshape(cond.shape + (1,) * (result.ndim - cond.ndim)), x, y)
    assert result.dtype == x.dtype
    assert_bits(jax.random.key_data(result), jax.random.key_data(expected))


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float4_e2m1fn"])
def test_packed_dtypes_take_the_jnp_lowering(dtype):
    x, y = jnp.array([1, 2, 3], dtype), jnp.array([4, 6, 0], dtype)
    assert cwise.select(np.array([True, False, True]), x, y).tolist() == [1, 6, 3]


def test_python_ints_keep_their_value(ops):
    cond = np.array([True, False])
    assert ops.select(cond, 2**32 - 1, np.zeros(2, "u4")).tolist() == [2**32 - 1, 0]
    assert ops.select(cond, np.zeros(2, "f4"), 2**40).tolist() == [0, 2**40]


def test_branch_not_taken_gets_an_exact_zero(ops):
    cond, x = np.array([True, False]), jnp.ones((2, 2))
    _, pullback = jax.vjp(lambda x, y: ops.select(cond, x, y), x, x)
    dx, dy = pullback(jnp.array([[np.inf, np.nan], [np.nan, -np.inf]]))
    assert_bits(dx[1], np.zeros(2, "f4"))
    assert_bits(dy[0], np.zeros(2, "f4"))
    np.testing.assert_array_equal([dx[0], dy[1]], [[np.inf, np.nan], [np.nan, -np.inf]])


@pytest.mark.parametrize("row_bytes", [4095, 4096, 4097])
def test_in_place_where_a_changed_row_barely_reaches_a_chunk(ops, row_bytes):
    select = jax.jit(lambda cond, y: ops.select(cond, 1, y, reuse="y"), donate_argnums=1)
    for cond in np.eye(3, dtype=bool):
        result = select(cond, jnp.zeros((3, row_bytes), "u1"))
        assert np.array_equal(result, np.broadcast_to(cond[:, None], result.shape))
