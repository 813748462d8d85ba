"""`cwise.jit` is `jax.jit`, and gets kernels on each shard of a mesh."""

import dataclasses
import gc
import weakref

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import training
from helpers import assert_trees_close, cuda_text, random
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import collectives, make_mesh, put

import jax_cwise as cwise

pytestmark = pytest.mark.usefixtures("standard_promotion")


def scale(tree, factor, mode="multiply"):
    return [x * factor if mode == "multiply" else x / factor for x in tree]


def tree():
    return [jnp.ones(2), jnp.ones(3)]


@pytest.mark.parametrize("static", [{"static_argnums": 2}, {"static_argnames": "mode"}])
def test_numbers_are_traced_and_only_static_arguments_are_static(static):
    traces = []

    @cwise.jit(**static)
    def f(tree, factor, mode):
        traces.append(mode)
        return scale(tree, factor, mode)

    results = [
        f(tree(), 2.0, "multiply"),
        f(tree(), 4.0, "multiply"),
        f(tree(), 4.0, mode="divide"),
    ]
    assert [result[0][0] for result in results] == [2, 4, 0.25] and len(traces) == 2
    f.clear_cache()
    f(tree(), 2.0, "multiply")
    assert len(traces) == 3


def test_it_is_jaxs_own_object():
    f = cwise.jit(scale)
    assert type(f) is type(jax.jit(scale)) and f.__name__ == "scale"
    assert f.eval_shape(tree(), 2)[1].shape == (3,) and f.trace(tree(), 2).jaxpr is not None
    assert f.lower(tree(), 2).compile()(tree(), 2)[0][0] == 2


WRAPPERS = {"jit": cwise.jit, "fuse": cwise.fuse}
wrappers = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


@wrappers
def test_wrapping_again_traces_and_compiles_nothing(wrap, caplog):
    traces = []

    def halve(tree):
        traces.append(None)
        return scale(tree, 0.5)

    leaves = tree()
    wrap(halve)(leaves)
    with jax.log_compiles():
        wrap(halve)(leaves)
    assert len(traces) == 1 and not caplog.records
    wrap(halve, implementation="xla")(leaves)
    assert len(traces) == 2


@wrappers
def test_a_function_lives_as_long_as_its_wrapper(wrap):
    def halve(tree):
        return scale(tree, 0.5)

    reference, wrapped = weakref.ref(halve), wrap(halve)
    del halve
    gc.collect()
    assert wrapped(tree())[0][0] == 0.5 and wrapped.__wrapped__ is reference()
    assert cloudpickle.loads(cloudpickle.dumps(wrapped))(tree())[0][0] == 0.5
    del wrapped
    gc.collect()
    assert reference() is None


@wrappers
def test_callables_that_are_equal_or_have_no_hash(wrap):
    @dataclasses.dataclass
    class Scaler:
        factor: float

        def __call__(self, tree):
            return scale(tree, self.factor)

    class Doubler:
        def twice(self, tree):
            return scale(tree, 2)

    doubler = Doubler()
    first, second = wrap(doubler.twice), wrap(doubler.twice)
    del first
    gc.collect()
    assert second(tree())[0][0] == 2 and wrap(Scaler(3))(tree())[0][0] == 3


@jax.tree_util.register_pytree_node_class
class Point:
    def __init__(self, position, measure=abs):
        self.position, self.measure = jnp.asarray(position), measure
        assert self.position.ndim == 1 and measure is not None

    def tree_flatten(self):
        return (self.position, self.measure), None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


@pytest.mark.parametrize("wrap, measure", [(cwise.jit, 1.0), (cwise.fuse, abs)])
def test_a_pytree_is_only_ever_rebuilt_from_real_leaves(wrap, measure):
    doubled = wrap(lambda point: Point(2 * point.position, point.measure))
    assert doubled(Point([1.0, 2.0], measure)).position.tolist() == [2, 4]
    assert "no kernels" in doubled.explain(Point([1.0, 2.0], measure))


@pytest.mark.parametrize("wrap", [cwise.jit, lambda f: jax.jit(cwise.fuse(f))])
def test_a_results_layout_is_kept(wrap):
    def f(tree):
        return [with_layout_constraint(2 * x, Layout((1, 0))) for x in tree], tree[0] + 1

    leaves = [jnp.arange(6.0).reshape(2, 3), jnp.ones((4, 5))]
    ours, plain = (jax.tree.leaves(jit(f)(leaves)) for jit in (wrap, jax.jit))
    assert [x.format.layout.major_to_minor for x in ours] == [(1, 0), (1, 0), (0, 1)]
    assert_trees_close(ours, plain)


@pytest.mark.cuda
@pytest.mark.parametrize("wrap", [cwise.jit, lambda f, **own: jax.jit(cwise.fuse(f), **own)])
def test_a_token_beside_a_donated_argument(wrap):
    def f(token, tree):
        return lax.after_all(token), scale(tree, 2)

    _, result = wrap(f, donate_argnums=1)(lax.create_token(), [jnp.ones(2) + i for i in range(3)])
    assert [x[0] for x in result] == [2, 4, 6]


def test_methods():
    class Scaler:
        @cwise.jit(static_argnums=0)
        def twice(self, tree):
            return scale(tree, 2)

    assert Scaler().twice(tree())[0][0] == 2


@pytest.mark.cuda
def test_donation():
    donated = tree()
    result = cwise.jit(scale, donate_argnames="tree", implementation="cuda")(donated, 3)
    assert result[1].tolist() == [3] * 3 and all(x.is_deleted() for x in donated)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "f",
    [
        lambda a, b: (b.sum(), a.sum(), a, a),
        lambda a, b: (b.sum(), a.sum(), b, jnp.copy(b)),
        lambda a, b: (b.sum(), a.sum(), a, a * 1),
        lambda a, b: (b.sum(), a.sum(), a.T.T, (a + 1) - 1),
        lambda a, b: (b.sum(), a.sum(), a, jnp.where(True, a, b)),
        lambda a, b: (b.sum(), a.sum(), a, lax.optimization_barrier((a, b))[0]),
        lambda a, b: (b.sum(), a.sum(), jnp.zeros_like(a), jnp.zeros_like(a)),
    ],
)
@pytest.mark.parametrize("shape", [(), (50,)])
def test_a_donating_program_may_return_one_value_twice(f, shape):
    def args():
        return jnp.full(shape, 1.0), jnp.full(shape, 2.0)

    assert_trees_close(cwise.jit(f, donate_argnums=(0, 1))(*args()), f(*args()))


@pytest.mark.parametrize(
    "fn, options",
    [
        (scale, {"static_argnums": 7}),
        (scale, {"static_argnames": "absent"}),
        (scale, {"donate_argnums": 0, "static_argnums": 0}),
        (scale, {"reuse": "tree"}),
        (scale, {"in_shardings": 3}),
        ("scale", {}),
    ],
)
def test_bad_options_get_jaxs_own_errors(fn, options):
    def error_of(jit):
        with pytest.raises((TypeError, ValueError)) as caught:
            jit(fn, **options)
        return caught.type, str(caught.value)

    assert error_of(cwise.jit) == error_of(jax.jit)


@pytest.mark.parametrize("wrap", [cwise.jit, lambda f: jax.jit(cwise.fuse(f))])
def test_export_for_several_platforms(wrap):
    exported = jax.export.export(wrap(scale), platforms=["cpu", "cuda", "tpu"])(tree(), 2.0)
    assert exported.call(tree(), 2.0)[0].tolist() == [2, 2]


@pytest.mark.cuda
def test_effects_in_a_fused_loop_keep_their_order():
    seen = []

    def step(tree, _):
        jax.debug.callback(lambda x: seen.append(x.item()), tree[0][0], ordered=True)
        return scale(tree, 2), None

    cwise.jit(lambda tree: lax.scan(step, tree, length=3), implementation="cuda")(tree())
    jax.effects_barrier()
    assert seen == [1, 2, 4]


def test_without_kernels_the_program_is_jax_jits():
    args = jax.eval_shape(training.start)
    ours, plain = (
        jit(training.steps, donate_argnums=0).trace(*args) for jit in (cwise.jit, jax.jit)
    )
    for platform in "cpu", "tpu":
        texts = [traced.lower(lowering_platforms=(platform,)).as_text() for traced in (ours, plain)]
        assert texts[0] == texts[1]


@pytest.mark.kernels
def test_with_nothing_to_gain_the_gpus_program_is_jax_jits():
    (params, _), batch = jax.eval_shape(training.start)
    ours = cwise.jit(training.loss).trace(params, batch).lower(lowering_platforms=("cuda",))
    assert ours.as_text() == cuda_text(training.loss, params, batch)


def assert_like_plain_jax(f, *args, **options):
    """The same values and shardings, and no further collective."""
    ours, plain = (jit(f, **options).lower(*args).compile() for jit in (cwise.jit, jax.jit))
    for a, b in zip(*(jax.tree.leaves(g(*args)) for g in (ours, plain)), strict=True):
        assert_trees_close(a, b, rtol=1e-4, atol=1e-5)
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)
    assert collectives(ours) <= collectives(plain)


@pytest.mark.parametrize("step", [training.step, training.steps], ids=["step", "scan"])
@pytest.mark.parametrize("scheme", training.SCHEMES)
@pytest.mark.sweep(every=3)
def test_training_on_auto_axes(kernel_calls, scheme, step):
    mesh = Mesh(np.array(jax.devices("cpu")), ("data",))
    state, batch = training.start()
    state = put(mesh, state, jax.tree.map(training.SCHEMES[scheme], state))
    assert_like_plain_jax(step, state, put(mesh, batch, P("data")))
    assert kernel_calls.count("fuse") >= (2 if step is training.step else 1)


def totals(tree):
    norm = optax.tree.norm(tree)
    extremes = [(x.max(), (x > 0).any(), (x > -9).all(), (x > 0).sum()) for x in tree]
    return [jnp.tanh(x) / norm for x in tree], extremes


SPECS = [P("a", "b"), P("a"), P(), P(None, "b")]


@pytest.mark.parametrize("kind", ["explicit", "auto", "mixed"])
def test_totals_of_leaves_that_are_sharded_unalike(kernel_calls, rng, kind):
    leaves = put(make_mesh(kind), [random(rng, (8, 6), "f4") for _ in SPECS], SPECS)
    assert_trees_close(cwise.jit(totals)(leaves), totals(jax.device_get(leaves)))
    assert kernel_calls.count("fuse") >= 2


@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_a_sharded_norm_is_one_all_reduce(kernel_calls, rng, kind):
    leaves = put(make_mesh(kind), [random(rng, (8, 6), "f4") for _ in SPECS], SPECS)
    assert collectives(cwise.jit(optax.tree.norm).lower(leaves).compile()) == {"all-reduce": 1}
    assert kernel_calls == ["fuse"]


def test_in_shardings_count_as_well(kernel_calls, rng):
    rows = NamedSharding(make_mesh("auto"), P("a"))
    leaves = [random(rng, (8, 6), "f4") for _ in range(3)]
    assert_like_plain_jax(lambda t: scale(t, 2), leaves, in_shardings=rows)
    assert kernel_calls == ["fuse"]


def test_work_that_xla_would_shard_otherwise_stays_with_it(kernel_calls, rng):
    """Taking the replicated averages for the activations' sharding would gather those."""

    def f(averages, weights, x):
        return [0.5 * a + x @ w for a, w in zip(averages, weights, strict=True)]

    mesh, (x, *squares) = make_mesh("auto"), random(rng, (4, 8, 8), "f4")
    args = put(mesh, squares, [P()] * 3), put(mesh, squares, [P()] * 3), put(mesh, x, P("a"))
    assert_like_plain_jax(f, *args)
    assert not kernel_calls and "sharding is unknown" in cwise.jit(f).explain(*args)


def test_a_constraint_that_does_not_divide_a_leaf(kernel_calls, rng):
    mesh = make_mesh("auto")

    def f(tree):
        split = NamedSharding(mesh, P("a"))
        return [lax.with_sharding_constraint(jnp.cumsum(x), split) ** 2 + 1 for x in tree]

    leaves = put(mesh, [random(rng, 5 + i, "f4") for i in range(14)], [P()] * 14)
    assert_trees_close(cwise.jit(f)(leaves), jax.jit(f)(leaves))
    assert kernel_calls == ["fuse"] and "do not divide" in cwise.jit(f).explain(leaves)


def test_shard_map_inside(kernel_calls, rng):
    mesh = make_mesh("auto")

    def local(tree):
        return [x * 2 + lax.psum(x.sum(), "a") for x in tree]

    f = jax.shard_map(local, mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    assert_like_plain_jax(f, put(mesh, [random(rng, (8, 6), "f4")] * 3, [P("a")] * 3))
    assert "fuse" in kernel_calls


def test_the_recipe_for_another_librarys_jit(kernel_calls, rng):
    mesh = Mesh(np.array(jax.devices("cpu")), ("data",), axis_types=(AxisType.Auto,))
    leaves = put(mesh, [random(rng, (8, 6), "f4") for _ in range(3)], [P("data")] * 3)
    shardings = [x.sharding for x in leaves]

    def hidden(f):
        """A `jit` inside a `jit` is told nothing of its arguments."""
        return jax.jit(lambda tree: jax.jit(f)(tree))(leaves)

    hidden(cwise.fuse(lambda tree: scale(tree, 2)))
    assert not kernel_calls
    with pytest.raises(RuntimeError, match="leaves the sharding to XLA"):
        hidden(cwise.fuse(lambda tree: scale(tree, 2), implementation="cuda"))
    result = hidden(
        cwise.fuse(lambda tree: scale(lax.with_sharding_constraint(tree, shardings), 2))
    )
    assert kernel_calls == ["fuse"] and result[0].sharding.is_equivalent_to(shardings[0], 2)
