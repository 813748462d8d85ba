"""Every op against its jnp twin on 8 CPU devices, by each route that a lowering can take."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Bound, assert_close, assert_trees_close, random
from jax import lax
from jax.sharding import PartitionSpec as P
from meshes import collectives, make_mesh, put


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


pytestmark = pytest.mark.usefixtures("kernels_for_small_trees")


def norm(tree):
    return jnp.sqrt(sum(jnp.sum(x * x) for x in tree))


def where_rows(cond, x, y):
    return jnp.where(cond[:, None], x, y)


def clip(x, low, high):
    return jnp.maximum(jnp.minimum(x, high), low)


def scaled(tree, limit):
    factor = jnp.minimum(1, limit / norm(tree))
    return [x * factor for x in tree]


AB, A, B, R = P("a", "b"), P("a", None), P(None, "b"), P(None, None)
M = (8, 6)
TREE = [(M, AB), (M, A), (M, R), ((16,), P(("a", "b"))), ((), P()), (M, B)]

# name: (ours, jnp's, the shape and spec of each argument)
PROGRAMS = {
    "reciprocal": (lambda o, x: o.reciprocal(x), lambda x: 1 / x, [(M, AB)]),
    "unlike specs": (
        lambda o, *a: o.tanh_grad(*a),
        lambda y, d: d * (1 - y * y),
        [(M, AB), (M, B)],
    ),
    "crossed specs": (lambda o, *a: o.sqrt_grad(*a), lambda y, d: d / (2 * y), [(M, A), (M, B)]),
    "clip scalars": (lambda o, *a: o.clip(*a), clip, [(M, AB), ((), P()), ((), P())]),
    "clip arrays": (lambda o, *a: o.clip(*a), clip, [(M, AB), (M, B), (M, R)]),
    "clip rows": (lambda o, *a: o.clip(*a), clip, [(M, AB), ((8, 1), R), ((1, 6), B)]),
    "select rows": (
        lambda o, c, x, y: o.select(c > 0, x, y, reuse="y"),
        lambda c, x, y: where_rows(c > 0, x, y),
        [((8,), P(None)), ((1, 6), R), (M, AB)],
    ),
    "select by a sharded cond": (
        lambda o, c, x: o.select(c > 0, x, 0),
        lambda c, x: where_rows(c > 0, x, 0),
        [((8,), P("a")), (M, B)],
    ),
    "l2_loss": (lambda o, x: o.l2_loss(x), lambda x: jnp.sum(x * x) / 2, [(M, AB)]),
    "vmap l2_loss": (
        lambda o, x: jax.vmap(o.l2_loss)(x),
        lambda x: jnp.sum(x * x, 1) / 2,
        [(M, AB)],
    ),
    "vmap clip": (
        lambda o, x, low: jax.vmap(o.clip, (1, 0), 1)(x, low),
        lambda x, low: jnp.maximum(x, low[None]),
        [(M, AB), ((6,), P("b"))],
    ),
    "tree.norm": (lambda o, *t: o.tree.norm(t), lambda *t: norm(t), TREE),
    "tree.norm per leaf": (
        lambda o, *t: o.tree.norm(t, per_leaf=True),
        lambda *t: tuple(norm([x]) for x in t),
        TREE,
    ),
    "vmap tree.norm": (
        lambda o, *t: jax.vmap(o.tree.norm, ((0, 0, None),))(t),
        lambda *t: jax.vmap(norm, ((0, 0, None),))(t),
        [(M, AB), (M, A), (M, B)],
    ),
    "tree.clip": (
        lambda o, low, *t: o.tree.clip(list(t), low),
        lambda low, *t: [jnp.maximum(x, low) for x in t],
        [((), P()), *TREE],
    ),
    "tree.select": (
        lambda o, c, *t: o.tree.select(c > 0, list(t[:2]), list(t[2:])),
        lambda c, *t: list(map(functools.partial(where_rows, c > 0), t[:2], t[2:])),
        [((8,), P(None)), (M, AB), (M, B), (M, A), (M, R)],
    ),
    "tree.clip_by_global_norm": (
        lambda o, *t: o.tree.clip_by_global_norm(list(t), 2.0)[0],
        lambda *t: scaled(t, 2.0),
        TREE,
    ),
}


def with_gradient(f):
    def both(*args):
        def total(*args):
            return sum(jnp.sum(jnp.sin(x)) for x in jax.tree.leaves(f(*args)))

        return f(*args), jax.grad(total, range(len(args)))(*args)

    return both


def assert_like_jnp(ours, plain, args):
    """The same values and shardings, and no further collective."""
    compiled = [jax.jit(f).lower(*args).compile() for f in (ours, plain)]
    actual, expected = (program(*args) for program in compiled)
    assert_trees_close(actual, expected, rtol=1e-4, atol=1e-4)
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)
    assert collectives(compiled[0]) <= collectives(compiled[1])
    return actual


def arguments(rng, name):
    shapes, specs = zip(*PROGRAMS[name][2], strict=True)
    return tuple(random(rng, shape, "f4") for shape in shapes), specs


@pytest.mark.parametrize("kind", ["explicit", "auto", "mixed"])
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sweep(every=2)
def test_jit(rng, kernel_calls, name, kind):
    ours, plain, _ = PROGRAMS[name]
    arrays, specs = arguments(rng, name)
    mesh = make_mesh(kind)
    with jax.set_mesh(mesh):
        ours = with_gradient(functools.partial(ours, Bound(None)))
        actual = assert_like_jnp(ours, with_gradient(plain), put(mesh, arrays, specs))
    assert bool(kernel_calls) == (kind == "explicit")
    assert_trees_close(actual, jax.jit(with_gradient(plain))(*arrays), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", PROGRAMS)
def test_jnp_lowering_on_an_explicit_mesh_that_is_not_set(rng, name):
    ours, plain, _ = PROGRAMS[name]
    args = put(make_mesh("explicit"), *arguments(rng, name))
    assert_like_jnp(functools.partial(ours, Bound(None)), plain, args)


@pytest.mark.parametrize("name", ["clip rows", "tree.clip_by_global_norm"])
def test_kernels_run_eagerly_on_a_mesh_that_is_not_set(rng, kernel_calls, name):
    ours, plain, _ = PROGRAMS[name]
    arrays, specs = arguments(rng, name)
    assert_trees_close(
        ours(Bound("cuda"), *put(make_mesh("explicit"), arrays, specs)), plain(*arrays)
    )
    assert kernel_calls


@pytest.mark.parametrize(
    "kind, manual", [("explicit", "ab"), ("auto", "ab"), ("explicit", "a"), ("mixed", "a")]
)
def test_shard_map(rng, kernel_calls, kind, manual):
    """Replicated operands meet varying ones, so their gradients need a psum."""
    ops = Bound(None)

    def ours(x, w, low):
        y = ops.select(x.max(1) > 2, ops.clip(x, low, w), ops.tanh_grad(w, x))
        return ops.tree.clip_by_global_norm([y, w], 3.0, axis_name="a")[0], ops.l2_loss(x)[None]

    def plain(x, w, low):
        y = where_rows(x.max(1) > 2, clip(x, low, w), x * (1 - w * w))
        factor = 3 / jnp.sqrt(lax.psum(jnp.sum(y * y), "a") + jnp.sum(w * w))
        return [y * factor, w * factor], jnp.sum(x * x)[None] / 2

    def mapped(f):
        specs = dict(in_specs=(A, R, P()), out_specs=([A, R], P("a")))
        return with_gradient(jax.shard_map(f, **specs, axis_names=set(manual)))

    mesh = make_mesh(kind)
    arrays = random(rng, M, "f4"), random(rng, (2, 6), "f4"), np.float32(-1)
    with jax.set_mesh(mesh):
        args = put(mesh, arrays, (A if manual == "ab" else AB, R, P()))
        assert_like_jnp(mapped(ours), mapped(plain), args)
    assert bool(kernel_calls) == (kind != "mixed")


def test_shard_map_sees_that_a_result_varies():
    with jax.set_mesh(make_mesh("auto")), pytest.raises(ValueError, match="out_specs"):
        jax.shard_map(Bound(None).l2_loss, in_specs=A, out_specs=P())(jnp.ones(M))


@pytest.mark.parametrize("per_leaf", [False, True])
@pytest.mark.parametrize("name", ["l2_loss", "norm", "all_finite"])
def test_axis_name_counts_a_replicated_leaf_once(rng, kernel_calls, name, per_leaf):
    f = functools.partial(getattr(Bound(None).tree, name), per_leaf=per_leaf)
    tree = [random(rng, shape, "f4") for shape, _ in TREE]
    tree[0][7, 5] = np.inf if name == "all_finite" else 1
    mapped = jax.shard_map(
        functools.partial(f, axis_name=("a", "b")),
        mesh=make_mesh("auto"),
        in_specs=([spec for _, spec in TREE],),
        out_specs=P(),
    )
    assert_trees_close(jax.jit(mapped)(tree), f(tree))


def test_pmap(rng, kernel_calls):
    ops = Bound("cuda")

    def step(x, w):
        def loss(w):
            return ops.l2_loss(ops.clip(x * w, -1, 1))

        return ops.tree.clip_by_global_norm(jax.grad(loss)(w), 0.5, axis_name="i")

    x, w = random(rng, (8, 6), "f4"), random(rng, 6, "f4") / 4
    actual = jax.pmap(step, "i", in_axes=(0, None), devices=jax.devices("cpu"))(x, w)
    grads = np.where(abs(x * w) <= 1, x * x * w, 0)
    total = np.linalg.norm(grads)
    assert_trees_close(actual, (grads * 0.5 / total, np.full(8, total)))


@pytest.mark.parametrize("name", ["norm", "all_finite"])
def test_a_tree_reduction_costs_one_all_reduce(rng, kernel_calls, name):
    f = getattr(Bound("cuda").tree, name)
    arrays, specs = arguments(rng, "tree.norm")
    for last in 1, np.inf:
        arrays[0][7, 5] = last
        tree = put(make_mesh("explicit"), arrays, specs)
        compiled = jax.jit(f).lower(tree).compile()
        assert collectives(compiled) == {"all-reduce": 1}
        assert_trees_close(compiled(tree), getattr(Bound("xla").tree, name)(arrays))


def test_shards_sums_are_added_before_rounding(kernel_calls):
    x = put(make_mesh("explicit"), np.full(8, 2.0**-13, "f2"), P(("a", "b")))
    assert Bound("cuda").l2_loss(x) == 2.0**-24


def test_an_axis_that_does_not_divide_evenly(rng, kernel_calls):
    mesh = make_mesh("auto")
    tree = [random(rng, (7, 5), "f4"), random(rng, 3, "f4")]

    def constrained(f):
        return with_gradient(lambda x, y: f([lax.with_sharding_constraint(x, AB), y]))

    with jax.set_mesh(mesh):
        args = put(mesh, tree, [R, P()])
        value, _ = assert_like_jnp(constrained(Bound(None).tree.norm), constrained(norm), args)
    assert_close(value, np.hypot(*map(np.linalg.norm, tree)))


def test_keys_and_scan(rng, kernel_calls):
    mesh = make_mesh("explicit")
    keys = jax.random.split(jax.random.key(0), 8)
    done = random(rng, (3, 8), bool)

    def run(select, state, done):
        def step(state, done):
            return select(done, (jax.random.key(1), jnp.zeros(6)), state), None

        keys, x = lax.scan(step, state, done)[0]
        return jax.random.key_data(keys), x

    state = keys, random(rng, M, "f4")
    expected = run(Bound("xla").tree.select, state, done)
    with jax.set_mesh(mesh):
        args = put(mesh, (state, done), ((P("a"), AB), P(None, "a")))
        compiled = jax.jit(functools.partial(run, Bound("cuda").tree.select)).lower(*args).compile()
        assert_trees_close(compiled(*args), expected)
    assert not collectives(compiled)


def test_clashing_shardings_raise_as_in_jnp():
    x, y = put(make_mesh("explicit"), [np.ones((8, 8), "f4")] * 2, [AB, P("b", "a")])
    with pytest.raises(Exception, match="incompatible shardings"):
        Bound(None).tanh_grad(x, y)


def test_reduced_and_unreduced_arrays(rng, kernel_calls):
    ops, array = Bound("cuda"), random(rng, M, "f4")
    with jax.set_mesh(make_mesh("explicit")):
        x = jax.device_put(array, P(None, "b", reduced={"a"}))
        gradient = jax.jit(jax.grad(lambda x: ops.l2_loss(ops.clip(x, -1, 1))))(x)
        assert jax.typeof(gradient).sharding.spec.unreduced == {"a"}
        assert_close(jax.reshard(gradient, B), np.where(abs(array) <= 1, array, 0))
        with pytest.raises(ValueError, match="is unreduced; reshard it first"):
            ops.tree.norm(gradient)
