import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import trees
from helpers import Bound, assert_bits, assert_trees_close, random
from jax import lax

DTYPES = ("float32", "uint8", "bool", "int32", "bfloat16", "complex64")


def check(actual, cond, x, y):
    jax.tree.map(lambda r, x, y: assert_bits(r, reference.select(cond, x, y)), actual, x, y)


@pytest.mark.parametrize("reuse", [None, "y"])
@pytest.mark.parametrize("count", [0, 1, 25])
def test_values(ops, rng, count, reuse):
    x, y = (trees.generated(rng, count, DTYPES, rows=(13,)) for _ in range(2))
    one_row = trees.generated(rng, count, DTYPES)
    for cond, first in (random(rng, 13, bool), x), (np.True_, x), (random(rng, 13, bool), one_row):
        check(ops.tree.select(cond, first, y, reuse=reuse), cond, first, y)


@pytest.mark.cuda
def test_more_leaves_than_a_table_holds(rng):
    x, y = ([random(rng, (3, 1 + i % 9), "f4") for i in range(1000)] for _ in range(2))
    cond = np.array([True, False, True])
    check(Bound("cuda").tree.select(cond, x, y, reuse="y"), cond, x, y)


def test_keys_python_ints_and_float0(ops):
    keys, no_data = jax.random.split(jax.random.key(0), 2), np.zeros(2, jax.dtypes.float0)
    x, y = [keys[0], 2**32 - 1, no_data], [keys, np.zeros(2, "u4"), no_data]
    key, count, nothing = ops.tree.select(np.array([False, True]), x, y)
    assert (key == keys[0]).all() and count.tolist() == [0, 2**32 - 1]
    assert nothing.dtype == jax.dtypes.float0


TANGLES = {
    "swapped leaves": lambda s: (s["done"], {**s, "a": s["b"], "b": s["a"]}),
    "cond is a leaf": lambda s: (s["done"], {**s, "done": ~s["done"], "a": s["a"] + 1}),
    "a branch is a view": lambda s: (
        s["done"],
        {**s, "a": s["c"].reshape(s["a"].shape), "c": -s["c"]},
    ),
    "one array twice": lambda s: (s["done"], {**s, "a": s["b"]}),
}


@pytest.mark.parametrize("tangle", TANGLES)
def test_reuse_when_leaves_read_each_other(ops, rng, tangle):
    def run(state, reuse):
        def step(_, state):
            return ops.tree.select(*TANGLES[tangle](state), state, reuse=reuse)

        return lax.fori_loop(0, 3, step, state)

    a, b = random(rng, (2, 3000, 1024), "f4")
    state = {"a": a, "b": b, "c": a.reshape(3000, 2, 512) * 3, "done": random(rng, 3000, bool)}
    run = jax.jit(run, static_argnums=1, donate_argnums=0)
    actual, expected = (run(jax.device_put(state), reuse) for reuse in ("y", None))
    assert all(np.array_equal(actual[k], expected[k]) for k in state)


def test_integers_and_keys_pass_through_grad(ops):
    def f(w):
        x = {"key": jax.random.key(1), "n": jnp.int32(3), "w": w}
        y = {"key": jax.random.key(2), "n": jnp.int32(5), "w": 2 * w}
        chosen = ops.tree.select(w > 0, x, y)
        return chosen["w"] * chosen["n"].astype("f4"), chosen["key"]

    gradient, key = jax.grad(f, has_aux=True)(-1.0)
    assert gradient == 10 and key == jax.random.key(2)


def test_gradients_match_jnp(ops, rng):
    cond = random(rng, 4, bool)
    x, y = trees.generated(rng, 9, ["f4"]), trees.generated(rng, 9, ["f4"], rows=(4,))

    def plain(cond, x, y):
        def where(x, y):
            return jnp.where(cond.reshape(4, *[1] * x.ndim), x[None], y)

        return jax.tree.map(where, x, y)

    def gradient(select):
        return jax.jit(jax.grad(lambda x, y: ops.tree.l2_loss(select(cond, x, y)), (0, 1)))(x, y)

    assert_trees_close(gradient(ops.tree.select), gradient(plain))


def test_vmap_of_a_scalar_condition(ops, rng):
    cond = random(rng, 3, bool)
    x, y = [random(rng, 5, "f4"), np.int32(1)], [random(rng, (5, 3), "f4"), random(rng, 3, "i4")]
    result = jax.vmap(ops.tree.select, (0, None, [1, 0]))(cond, x, y)
    check(result, cond, x, [y[0].T, y[1]])


def test_vmap_leaves_an_unbatched_leaf_alone(ops):
    f = jax.vmap(lambda a, b: ops.tree.select(True, (a, b), (-a, -b)), (0, None), (0, None))
    assert f(jnp.ones((3, 2)), jnp.ones(4))[1].shape == (4,)


def test_linear_transpose_with_a_constant_leaf(ops):
    def f(t):
        linear, constant = ops.tree.select(
            np.array([True, False]), (t, 3.0), (2 * t, jnp.full(2, 5.0))
        )
        return linear * constant

    assert jax.linear_transpose(f, jnp.ones(2))(jnp.ones(2))[0].tolist() == [3, 10]
