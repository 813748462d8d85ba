"""Work that kernels reach beyond plain elementwise equations: views, dots, conds and copies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_compiler import Optimised, placed
from half_integers import assert_same, draw
from helpers import assert_trees_close, planned_kernels, random
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import make_mesh

import jax_cwise as cwise
from jax_cwise._compiler.cuda.target import Cuda

pytestmark = pytest.mark.usefixtures("standard_promotion")

SHAPES = [(6,), (2, 3), (4, 1, 515), (1, 1), (1030,), (8, 8)]
TREE = [jax.ShapeDtypeStruct(shape, "f4") for shape in SHAPES]
FLAG = jax.ShapeDtypeStruct((), bool)


def each(f):
    return lambda *trees: jax.tree.map(f, *trees)


def kernels(f, *args):
    return planned_kernels(cwise.jit(f).explain(*args))


def check_values(fuse, rng, f, *others):
    trees = [[draw(rng, shape, "f4") for shape in SHAPES] for _ in "ab"]
    actual = jax.jit(fuse(f), donate_argnums=0)(*jax.tree.map(jnp.array, trees), *others)
    assert_same(actual, jax.jit(f)(*trees, *others), "")


VIEWS = {
    "ravel": each(lambda x, y: ((2 * x).ravel() + y.ravel()).reshape(x.shape) - x),
    "new axes": each(lambda x, y: (x[None] * y[None, ...]).squeeze(0)),
    "in place under another shape": each(lambda x, y: (y.ravel() - x.ravel()).reshape(x.shape)),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_reshape_that_moves_nothing_is_no_cut(fuse, rng, name):
    assert kernels(VIEWS[name], TREE, TREE) == [(6, 2, 1)]
    check_values(fuse, rng, VIEWS[name])


def test_a_reshape_that_transposes_is_no_view(fuse, rng):
    def flipped(x):
        return lax.reshape(x, x.shape, dimensions=range(x.ndim)[::-1])

    check_values(fuse, rng, each(lambda x, y: flipped(2 * x) + y))


@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_two_views_of_one_array_still_broadcast(fuse, rng):
    def f(x, _):
        flat = (2 * x).ravel()[:9]
        return flat[:, None] - flat[None, :], flat - flat[None], flat[:, None] + jnp.ones((1, 3))

    check_values(fuse, rng, each(f))


@pytest.mark.gpu_compiler
def test_a_view_is_overwritten_without_a_copy():
    f = cwise.jit(VIEWS["in place under another shape"], donate_argnums=0)
    assert Optimised(f, *placed((TREE, TREE))).launches == 1


def project(a, b):
    share = sum(each(jnp.vdot)(a, b))
    return [x - share * y for x, y in zip(a, b, strict=True)]


def test_dot_products_share_a_kernel(fuse, rng):
    assert kernels(project, TREE, TREE) == [(6, 2, 0), (6, 2, 1)]
    check_values(fuse, rng, project)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_precision_dot_product_rounds_once(fuse, dtype):
    tree = [jnp.array([300, -300, 3], dtype)] * 2, [jnp.array([300, 300, 3], dtype)] * 2
    assert [x.item() for x in fuse(each(jnp.vdot))(*tree)] == [9, 9]


def test_a_product_that_pairs_other_elements_is_left_alone(fuse, rng):
    a, b = ([draw(rng, (n, n), "f4") for n in (3, 4)] for _ in "ab")
    traces = fuse(each(lambda x, y: lax.dot_general(x, y, (((0, 1), (1, 0)), ((), ())))))(a, b)
    for trace, x, y in zip(traces, a, b, strict=True):
        assert trace == np.sum(x * y.T) != np.sum(x * y)


def branching(if_true, if_false):
    return lambda a, b, flag: lax.cond(flag, each(if_true), each(if_false), a, b)


def zeros(x, _):
    return jnp.zeros_like(x)


CONDS = {
    "both are cheap": (branching(jnp.add, zeros), False, [(6, 2, 1)]),
    "one keeps its state": (branching(jnp.add, lambda x, _: x), True, [(6, 2, 1)]),
    "one is costly": (branching(lambda x, y: jnp.sort(x) + 0, zeros), True, [(6, 0, 1), (6, 1, 1)]),
    "the choice is known": (
        lambda a, b, _: branching(jnp.add, lambda x, _: jnp.sort(x))(a, b, jnp.ones((), bool)),
        False,
        [(6, 2, 1)],
    ),
}


@pytest.mark.parametrize("name", CONDS)
def test_conds(fuse, rng, name):
    f, _, expected = CONDS[name]
    assert kernels(f, TREE, TREE, FLAG) == expected
    for flag in False, True:
        check_values(fuse, rng, f, np.bool_(flag))


def in_a_scan(if_true, if_false):
    def f(a, b, flags):
        def step(trees, flag):
            a, b = lax.cond(flag, if_true, if_false, *trees)
            return (each(jnp.subtract)(a, b), b), None

        return lax.scan(step, (a, b), flags)[0]

    return f


def keep(a, b):
    return a, b


PICKS = {
    "swaps": (in_a_scan(lambda a, b: (b, a), keep), False),
    "repeats": (in_a_scan(keep, lambda a, _: (a, a)), False),
    "works in one branch": (in_a_scan(keep, lambda a, b: (a, each(jnp.add)(a, b))), True),
}


@pytest.mark.parametrize("name", PICKS)
def test_a_cond_that_only_picks_arrays_is_a_selection_in_a_loop(fuse, rng, name, monkeypatch):
    monkeypatch.setattr(Cuda, "most_equations", 0)  # The loop stays with XLA.
    (f, stays), flags = PICKS[name], np.array([True, False, False, True])
    assert ("cond, branch" in cwise.jit(f).explain(TREE, TREE, flags)) == stays
    check_values(fuse, rng, f, flags)


@pytest.mark.parametrize(
    ("size", "implementation", "stays"), [(9, None, False), (9, "xla", True), (10**6, None, True)]
)
def test_a_cond_that_picks_large_arrays_stays(size, implementation, stays, monkeypatch):
    monkeypatch.setattr(Cuda, "most_equations", 0)
    x = jax.ShapeDtypeStruct((size,), "f4")
    traced = cwise.jit(PICKS["swaps"][0], implementation=implementation).trace(
        x, x, np.ones(4, bool)
    )
    assert ("stablehlo.case" in traced.lower(lowering_platforms=("cuda",)).as_text()) == stays


SCALAR_STEPS = {
    "picks": PICKS["swaps"][0],
    "picks in a branch": in_a_scan(
        keep, lambda a, b: (lax.cond(a[0] > b[1], lambda: a, lambda: each(jnp.negative)(b)), b)
    ),
}


@pytest.mark.parametrize("dtypes", [["f4"] * 20, ["bfloat16", "i4", "f4"] * 13], ids=len)
@pytest.mark.parametrize("name", SCALAR_STEPS)
def test_many_alike_scalars_in_a_loop(fuse, rng, name, dtypes, monkeypatch):
    monkeypatch.setattr(Cuda, "most_equations", 0)
    f, flags = SCALAR_STEPS[name], np.array([True, False, False])
    trees = [[draw(rng, (), "f4").astype(jnp.dtype(dtype)) for dtype in dtypes] for _ in "ab"]
    assert "out of a vector" in cwise.jit(f).explain(*trees, flags)
    assert_same(jax.jit(fuse(f))(*trees, flags), jax.jit(f)(*trees, flags), "")


@pytest.mark.gpu_compiler
def test_launches_do_not_grow_with_the_scalars_of_a_loop(monkeypatch):
    monkeypatch.setattr(Cuda, "most_equations", 0)

    def track(averages, rows):
        return lax.scan(lambda old, row: ([x / 2 + row[0] for x in old], None), averages, rows)[0]

    def launches(scalars):
        args = placed(([np.float32(0)] * scalars, np.ones((9, 3), "f4")))
        program = Optimised(cwise.jit(track, donate_argnums=0), *args)
        return program.launches - program.copies

    assert launches(15) == launches(30) < 15


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("name", CONDS)
def test_a_cond_stays_one_exactly_where_xla_keeps_it(name):
    f, stays, _ = CONDS[name]
    args = placed((TREE, TREE, FLAG))
    ours, plain = (Optimised(jit(f, donate_argnums=0), *args) for jit in (cwise.jit, jax.jit))
    assert (" conditional(" in ours.text) == (" conditional(" in plain.text) == stays
    if not stays or jax.__version_info__ >= (0, 11):  # Before, XLA copies what any branch returns.
        assert ours.launches < plain.launches
        assert name == "one is costly" or ours.launches == 1


@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
@pytest.mark.parametrize("name", ["both are cheap", "one keeps its state"])
def test_conds_and_moves_on_a_mesh(kernel_calls, rng, kind, name):
    def f(a, b, flags):
        if kind == "manual":  # Each shard takes its own branch.
            return *rotate(CONDS[name][0](a, b, flags[0]), b), each(jnp.vdot)(a, b)[0][None]
        return *rotate(CONDS[name][0](a, b, flags.all()), b), flags

    mesh = make_mesh("explicit" if kind == "manual" else kind)
    if kind == "manual":
        f = jax.shard_map(f, mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    args = *([draw(rng, (8, n), "f4") for n in range(2, 8)] for _ in "ab"), np.arange(4) != 2
    args = jax.device_put(args, NamedSharding(mesh, P("a")))
    assert_same(cwise.jit(f)(*args), jax.jit(f)(*args), "")
    with jax.set_mesh(mesh):  # Only now are the zeros sharded.
        assert_same(cwise.jit(f)(*args), jax.jit(f)(*args), "")
    assert kernel_calls


def test_double_precision_survives_the_end_of_its_context(fuse):
    def f(tree, flag):
        with jax.enable_x64(True):
            wide = [x.astype("f8") for x in tree]
            wide = branching(jnp.multiply, zeros)(wide, wide, flag)
            return [(jnp.vdot(x, x) ** 0.25).astype("f4") for x in wide]

    roots = fuse(f)([jnp.array([1e30, 0]), jnp.array([0, 0, 2e30])], jnp.bool_(True))
    assert_trees_close(roots, [1e30, 2e30])


@pytest.mark.parametrize("taken", [False, True])
@pytest.mark.parametrize("is_known", [False, True])
def test_a_branch_with_an_effect_runs_only_when_taken(fuse, taken, is_known):
    calls = []

    def loud(tree):
        jax.debug.callback(lambda: calls.append(True), ordered=True)
        return each(jnp.sin)(tree)

    def f(tree, flag):
        return lax.cond(jnp.full((), taken) if is_known else flag, loud, each(jnp.cos), tree)

    jax.block_until_ready(fuse(f)([jnp.ones(2), jnp.ones(3)], jnp.bool_(taken)))
    jax.effects_barrier()
    assert len(calls) == taken


def rotate(a, b):
    return lax.fori_loop(0, 3, lambda _, ab: (each(jnp.subtract)(*ab), ab[0]), (a, b))


def test_a_kernel_moves_an_array_into_the_buffer_that_it_replaces(fuse, rng):
    assert kernels(rotate, TREE, TREE) == [(6, 2, 2)]
    check_values(fuse, rng, rotate)


def test_an_update_is_one_kernel_though_its_layers_are_needed_in_turn(fuse, rng):
    def f(weights, grads, x):
        weights = each(lambda w, g: w - g / 8)(weights, grads)
        for w in weights:
            x = jnp.tanh(x @ w)
        return weights, x

    args = *([random(rng, (3, 3), "f4") for _ in range(5)] for _ in "wg"), np.ones(3, "f4")
    assert kernels(f, *args) == [(5, 2, 1)]
    assert_trees_close(fuse(f)(*args), jax.jit(f)(*args), atol=1e-5)


def test_updates_that_depend_on_each_other_stay_in_order(fuse, rng):
    def f(weights, grads):
        first = each(jnp.subtract)(weights[:2], grads)
        second = each(jnp.subtract)(weights[2:], [w @ w for w in first])
        return first, second

    args = [[draw(rng, (3, 3), "f4") for _ in range(count)] for count in (4, 2)]
    assert kernels(f, *args) == [(2, 2, 1)] * 2
    assert_same(fuse(f)(*args), jax.jit(f)(*args), "")


@pytest.mark.parametrize("reduce", [jnp.max, lambda x: x])
def test_a_long_functor_is_inlined_for_few_elements(fuse, rng, reduce):
    def chain(x):
        x = x.astype("f4")
        for _ in range(20):
            x = 1.5 * jnp.sin(x)
        return reduce(x)

    tree = [random(rng, size, "bfloat16") for size in (7, 40_001)]
    source = fuse(each(chain)).generated_source(tree)
    assert "SweepLines<2, 1>" in source or "Chunk<128, 2, 1>" in source
    assert_trees_close(fuse(each(chain))(tree), each(chain)(tree))
