import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import trees
from helpers import COMPLEX, FLOATS, Bound, assert_bits, assert_close, assert_trees_close, random
from jax.test_util import check_grads


@pytest.mark.parametrize("count", [0, 1, 2, 23])
def test_values(ops, rng, count):
    tree = trees.generated(rng, count)
    loss, norm = ops.tree.l2_loss(tree), ops.tree.norm(tree)
    assert loss.dtype == norm.dtype == "float32"
    assert_close(loss, trees.squared_norm(tree) / 2)
    assert_close(norm, trees.squared_norm(tree) ** 0.5)
    assert_bits(ops.tree.all_finite(tree), np.True_)

    squares = jax.tree.map(trees.squared_norm, tree)
    losses, norms = ops.tree.l2_loss(tree, per_leaf=True), ops.tree.norm(tree, per_leaf=True)
    assert {x.dtype for x in jax.tree.leaves((losses, norms))} <= {np.dtype("f4")}
    assert_trees_close(losses, jax.tree.map(lambda s: s / 2, squares), 1e-6)
    assert_trees_close(norms, jax.tree.map(np.sqrt, squares), 1e-6)


@pytest.mark.cuda
@pytest.mark.parametrize("count", [629, 630, 5000])
def test_more_leaves_than_a_table_holds(rng, count):
    ops = Bound("cuda")
    leaves = [rng.integers(1, 4, 1 + i % 5 + 70_000 * (i % 601 == 600)) for i in range(count)]
    leaves = jax.device_put([x.astype("f4") for x in leaves])
    expected = [np.square(x).sum() / 2 for x in jax.device_get(leaves)]
    assert ops.tree.l2_loss(leaves) == sum(expected)
    assert jax.device_get(ops.tree.l2_loss(leaves, per_leaf=True)) == expected


@pytest.mark.parametrize("parameters", [trees.flax_parameters, trees.equinox_parameters])
def test_matches_optax_on_models(ops, parameters):
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        tree = parameters()
    assert_close(ops.tree.norm(tree), optax.tree.norm(tree))
    assert_trees_close(jax.grad(ops.tree.norm)(tree), jax.grad(optax.tree.norm)(tree))


def test_half_precision_neither_overflows_nor_drifts(ops, rng):
    assert_close(ops.tree.norm(np.array([256, 1], "f2")), np.hypot(256, 1))
    tiny = np.full(10**6, 1e-4, "f2")
    assert_close(ops.tree.norm(tiny), 1000 * float(tiny[0]), eps=16)
    leaves = list(rng.standard_normal((1000, 1024)).astype(jnp.bfloat16))
    norm = ops.tree.norm(leaves)
    assert_close(norm, trees.squared_norm(leaves) ** 0.5)
    assert abs(norm - 1012) < 3


def test_squares_are_not_rescaled(ops):
    assert_close(ops.tree.norm([1e19, 1e19]), 2**0.5 * 1e19)
    assert ops.tree.norm([1.5e19, 1.5e19]) == np.inf


@pytest.mark.x64
def test_only_strongly_typed_doubles_give_a_double(ops):
    single = np.full(3, 1e30, "f4")
    assert ops.tree.norm([np.ones(3, "f4"), 1.0]).dtype == "float32"
    for double in np.float64(1), np.complex128(1):
        assert_close(ops.tree.norm([single, double]), 3**0.5 * float(single[0]))
        assert ops.tree.l2_loss([single, double], per_leaf=True)[0].dtype == "float64"


def test_one_array_twice(ops, rng):
    x = jnp.asarray(random(rng, 100, "f4"))
    assert_close(jax.jit(lambda x: ops.tree.l2_loss([x, x]))(x), trees.squared_norm(x))
    assert_bits(jax.grad(lambda x: ops.tree.l2_loss([x, x]))(x), 2 * x)


def test_float0_leaves_are_skipped(ops):
    grads = jax.grad(lambda t: 3 * t["w"], allow_int=True)({"n": jnp.arange(2), "w": 1.0})
    assert ops.tree.norm(grads) == 3
    assert ops.tree.norm(grads, per_leaf=True) == {"n": 0, "w": 3}
    assert ops.tree.all_finite(grads)


@pytest.mark.parametrize("dtype", [*FLOATS, *COMPLEX, "float8_e5m2"])
def test_all_finite_looks_at_elements(ops, dtype):
    others = {"count": np.arange(3, dtype="i4"), "flag": True, "key": jax.random.key(0)}
    x = np.full(50_001, jnp.finfo(dtype).max, jnp.dtype(dtype))
    assert ops.tree.all_finite([x, others, x])
    for i, value in (0, np.inf), (25_000, -np.inf), (50_000, np.nan):
        bad = x.copy()
        bad[i] = complex(0, value) if dtype in COMPLEX else value
        assert not ops.tree.all_finite([x, others, bad])
    flags = ops.tree.all_finite([x, others, bad], per_leaf=True)
    assert flags == [True, dict.fromkeys(others, True), False]


@pytest.mark.x64
@pytest.mark.parametrize("per_leaf", [False, True])
@pytest.mark.parametrize("name", ["l2_loss", "norm"])
def test_derivatives(ops, rng, name, per_leaf):
    tree = [random(rng, (2, 3), "f8"), random(rng, 4, "c16"), random(rng, (), "f8")]
    f = jax.jit(lambda tree: getattr(ops.tree, name)(tree, per_leaf=per_leaf))
    check_grads(f, (tree,), order=2, eps=1e-6, rtol=1e-4, atol=1e-4)


def test_gradients_keep_the_leaves_dtypes(ops, rng):
    tree = trees.generated(rng, 12)
    gradient = jax.grad(ops.tree.l2_loss)(tree)
    jax.tree.map(lambda g, x: assert_bits(g, x.conj() if x.dtype == "c8" else x), gradient, tree)


def test_gradient_of_a_zero_norm_is_zero(ops):
    zeros = [jnp.zeros(3), jnp.zeros((), "f2")]
    assert_trees_close(jax.grad(ops.tree.norm)(zeros), zeros)
    assert_trees_close(jax.grad(lambda t: sum(ops.tree.norm(t, per_leaf=True)))(zeros), zeros)


@pytest.mark.parametrize("per_leaf", [False, True])
@pytest.mark.parametrize("name", ["norm", "all_finite"])
def test_vmap(ops, rng, name, per_leaf):
    def f(*leaves):
        return getattr(ops.tree, name)(leaves, per_leaf=per_leaf)

    a, b, c = random(rng, (3, 50_001), "f4"), random(rng, (5, 3), "f2"), random(rng, 7, "f4")
    b[2, 1] = np.inf
    rows = [f(a[i], b[:, i], c) for i in range(3)]
    assert_trees_close(
        jax.vmap(f, (0, 1, None))(a, b, c), jax.tree.map(lambda *x: np.stack(x), *rows)
    )


def test_vmap_leaves_an_unbatched_leaf_alone(ops):
    f = jax.vmap(lambda a, b: ops.tree.norm((a, b), per_leaf=True), (0, None), (0, None))
    assert f(jnp.ones((3, 9)), jnp.ones(4))[1] == 2


def test_axis_name_under_vmap(ops):
    x = jnp.array([[3.0], [4.0]])
    assert jax.vmap(lambda x: ops.tree.norm([x], axis_name="i"), axis_name="i")(x).tolist() == [
        5,
        5,
    ]
    # As with psum, an unbatched leaf is there once for each index.
    loss = jax.vmap(lambda x: ops.tree.l2_loss([x, 1.0], axis_name="i"), axis_name="i")
    assert loss(x).tolist() == [13.5, 13.5]
    finite = jax.vmap(lambda x: ops.tree.all_finite([x], axis_name="i"), axis_name="i")
    assert finite(x).all() and not finite(x.at[0].set(jnp.nan)).any()


@pytest.mark.parametrize("per_leaf", [False, True])
def test_several_leaves_of_several_long_rows(ops, rng, per_leaf):
    tree = [rng.integers(1, 4, (3, size)).astype("f4") for size in (40_000, 5, 70_000)]
    losses = [(x * x).sum(1) / 2 for x in tree]
    actual = jax.vmap(lambda tree: ops.tree.l2_loss(tree, per_leaf=per_leaf))(tree)
    np.testing.assert_array_equal(actual, losses if per_leaf else sum(losses))
