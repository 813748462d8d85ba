"""Steps on a packed state: their values, in frameworks and on meshes, and what they launch."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import training
from flax import linen
from flax.training import train_state
from gpu_compiler import Optimised, h100_mesh, placed
from half_integers import assert_same, choose, draw
from helpers import assert_trees_close, cuda_text, kernels_in
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import collectives
from optional import nnx
from regular_steps import SHAPES, STEPS

import jax_cwise as cwise
from jax_cwise._core import cost

pytestmark = pytest.mark.usefixtures("standard_promotion", "packing_as_on_a_gpu")


def on_packed(step):
    def packed_step(packed, *args):
        state, value = step(packed.unpack(), *args)
        return cwise.pack(state), value

    return packed_step


def train(step, state, batch):
    losses = []
    for _ in range(3):
        state, loss = step(state, batch)
        losses.append(loss)
    return state, losses


def check_training(step, state, batch, plain_jit=jax.jit, jit=cwise.jit):
    expected = train(plain_jit(step), state, batch)
    packed = cwise.pack(state)
    packed_step = jit(on_packed(step), donate_argnums=0)
    result, losses = train(packed_step, packed, batch)
    assert jax.tree.structure(result) == jax.tree.structure(packed)
    assert_trees_close(losses, expected[1], rtol=1e-4)
    return result.unpack(), expected[0]


@pytest.mark.cuda
@pytest.mark.parametrize("step", [training.step, training.steps])
@pytest.mark.parametrize(
    "jit", [cwise.jit, jax.jit, lambda f, **options: jax.jit(cwise.fuse(f), **options)]
)
def test_optax(step, jit, loops_stay_with_xla):
    assert_trees_close(*check_training(step, *training.start(), jit=jit), rtol=1e-3, atol=1e-5)


@pytest.mark.cuda
def test_a_training_loop_that_is_one_kernel(kernels_for_short_loops):
    assert "loop 1: " in cwise.jit(training.steps).explain(*training.start())
    assert_trees_close(*check_training(training.steps, *training.start()), rtol=1e-3, atol=1e-5)


OPTIMIZERS = {
    "adafactor": optax.adafactor(0.01, min_dim_size_to_factor=4),
    "lbfgs": optax.lbfgs(0.01, linesearch=None, memory_size=2),
    "MultiSteps": optax.MultiSteps(optax.adam(0.01, mu_dtype="bfloat16"), 2),
    "novograd": optax.novograd(0.01),
    "sm3": optax.sm3(0.01),
    "noisy_sgd": optax.noisy_sgd(0.01, key=0),
}


@pytest.mark.cuda
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_states_with_totals_histories_scalars_and_keys(name):
    def step(state, batch):
        loss, grads = jax.value_and_grad(training.loss)(state[0], batch)
        return training.update_with(OPTIMIZERS[name])(*state, grads), loss

    (params, _), batch = training.start()
    state, _ = jax.jit(step)((params, OPTIMIZERS[name].init(params)), batch)
    actual, expected = check_training(step, state, batch)
    assert_trees_close(actual[0], expected[0], rtol=1e-2, atol=1e-4)


@pytest.mark.cuda
def test_a_cast_that_is_kept_in_the_vector_of_what_it_replaces(rng):
    def step(state, x):
        weights, previous = state
        halves = [w.astype("bfloat16") for w in weights]
        products = [x @ h + h @ x + p for h, p in zip(halves, previous, strict=True)]
        return ([-w for w in weights], halves), sum(y.astype("f4").sum() for y in products)

    state = [[draw(rng, (4, 4), dtype) for _ in range(6)] for dtype in ("f4", "bfloat16")]
    assert_same(*check_training(step, tuple(state), draw(rng, (4, 4), "bfloat16")), "")


@pytest.mark.cuda
@pytest.mark.parametrize("keeps", [False, True])
def test_a_step_that_may_keep_its_packed_state(keeps):
    def step(packed, batch, keeps):
        new, _ = on_packed(training.step)(packed, batch)
        return lax.cond(keeps, lambda: packed, lambda: new), packed

    state, batch = training.start()
    new, old = cwise.jit(step, donate_argnums=0)(cwise.pack(state), batch, keeps)
    assert_trees_close(old.unpack(), state, 0, 0)
    assert_trees_close(new.unpack(), state if keeps else training.step(state, batch)[0], 1e-3, 1e-5)


@pytest.mark.cuda
def test_seeds_round_a_packed_step():
    state, batch = training.start()
    states = jax.tree.map(lambda x: jnp.stack([x, x * 2]), state)
    step = cwise.jit(jax.vmap(on_packed(training.step), (0, None)))
    packed, losses = step(jax.vmap(cwise.pack)(states), batch)
    expected = jax.vmap(training.step, (0, None))(states, batch)
    assert_trees_close((jax.vmap(cwise.Packed.unpack)(packed), losses), expected, 1e-3, 1e-5)


@pytest.mark.cuda
def test_a_packed_carry():
    def steps(packed, batch):
        return lax.scan(lambda state, _: on_packed(training.step)(state, batch), packed, length=3)

    state, batch = training.start()
    packed, losses = cwise.jit(steps)(cwise.pack(state), batch)
    assert_trees_close((packed.unpack(), losses), training.steps(state, batch), 1e-3, 1e-5)


@pytest.mark.cuda
def test_linen():
    model, x = linen.Sequential([linen.Dense(5), linen.relu, linen.Dense(3)]), jnp.ones((4, 3))
    params = model.init(jax.random.key(0), x)
    state = train_state.TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.1))

    def step(state, x):
        loss, grads = jax.value_and_grad(lambda p: (state.apply_fn(p, x) ** 2).sum())(state.params)
        return state.apply_gradients(grads=grads), loss

    assert check_training(step, state, x)[0].step == 3


@pytest.mark.cuda
def test_nnx_with_tied_weights():
    def start():
        rngs = nnx.Rngs(0)
        tied = nnx.Linear(3, 3, rngs=rngs)
        layers = tied, nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.2, rngs=rngs), tied
        model = nnx.Sequential(*layers)
        return model, nnx.Optimizer(model, optax.sgd(0.01, 0.9), wrt=nnx.Param)

    def step(state, x):
        model, optimizer = state
        loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).sum())(model)
        optimizer.update(model, grads)
        return state, loss

    x = jnp.arange(12.0).reshape(4, 3)
    _, expected = train(nnx.jit(step), start(), x)
    packed = cwise.pack(start())
    result, losses = train(cwise.jit(on_packed(step), donate_argnums=0), packed, x)
    assert_trees_close(losses, expected, rtol=1e-4)
    assert jax.tree.structure(result) == jax.tree.structure(packed)
    model, optimizer = result.unpack()
    assert model.layers[0] is model.layers[3] and optimizer.step[...] == 3


@pytest.mark.cuda
def test_equinox_with_functions_and_numbers_for_leaves():
    mlp, adam = eqx.nn.MLP(3, 3, 5, 2, key=jax.random.key(0)), optax.adam(0.1)
    model = eqx.nn.Sequential([mlp, eqx.nn.Dropout(0.5, inference=True)])

    def step(state, x):
        model, moments = state
        loss, grads = eqx.filter_value_and_grad(lambda model: (model(x) ** 2).sum())(model)
        updates, moments = adam.update(grads, moments)
        return (eqx.apply_updates(model, updates), moments), loss

    state = model, adam.init(eqx.filter(model, eqx.is_array))
    (model, _), _ = check_training(step, state, jnp.ones(3), plain_jit=eqx.filter_jit)
    assert model.layers[1].p == 0.5 and type(model.layers[1].p) is float


@pytest.mark.parametrize("scheme", training.SCHEMES)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.sweep(every=3)
def test_on_a_mesh(kernel_calls, kind, scheme):
    if kind == AxisType.Explicit and scheme != "data-parallel":
        step, batch_spec = update_alone, P()
    else:
        step, batch_spec = training.step, P("data")
    mesh = Mesh(np.array(jax.devices("cpu")), ("data",), axis_types=(kind,))
    state, batch = training.start()
    shardings = jax.tree.map(lambda x: NamedSharding(mesh, training.SCHEMES[scheme](x)), state)
    state, batch = jax.device_put((state, batch), (shardings, NamedSharding(mesh, batch_spec)))
    with jax.set_mesh(mesh):
        actual, expected = check_training(step, state, batch)
        ours = cwise.jit(on_packed(step)).lower(cwise.pack(state), batch).compile()
        plain = jax.jit(step).lower(state, batch).compile()
    assert_trees_close(actual, expected, rtol=1e-3, atol=1e-5)
    assert "fuse" in kernel_calls and collectives(ours).total() <= collectives(plain).total()
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(state), strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)


def update_alone(state, batch):
    grads = jax.tree.map(jnp.sin, state[0])
    return training.update_with(training.OPTIMIZER)(*state, grads), batch.sum()


@pytest.mark.cuda
def test_inside_shard_map():
    mesh = Mesh(np.array(jax.devices("cpu")), ("data",))
    state, batch = training.start()

    def step(state, batch):
        mean = jax.value_and_grad(lambda p: lax.pmean(training.loss(p, batch), "data"))
        loss, grads = mean(state[0])
        return training.update_with(training.OPTIMIZER)(*state, grads), loss

    mapped = jax.shard_map(on_packed(step), mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    args = jax.device_put((cwise.pack(state), batch), NamedSharding(mesh, P()))
    packed, loss = cwise.jit(mapped)(*args)
    assert_trees_close((packed.unpack(), loss), training.step(state, batch), 1e-3, 1e-5)


@pytest.mark.parametrize("number", range(30))
@pytest.mark.sweep(every=5)
def test_random_program(fuse, seed, number):
    """Both trees are in one vector, and each result goes to any place of its shape."""
    rng = np.random.default_rng([seed, number, 1])
    kinds = [choose(rng, SHAPES) for _ in range(3)]
    shapes, dtype = [choose(rng, kinds) for _ in range(5)], choose(rng, ["f4", "bfloat16"])
    state = [[draw(rng, shape, dtype) for shape in shapes] for _ in "ab"]
    steps = [(choose(rng, STEPS), *rng.integers(0, 9, 2).tolist()) for _ in range(number % 4)]
    kept, shown = rng.integers(0, len(steps) + 2, 2).tolist()

    def step(state, s):
        trees = list(state)
        for name, i, j in steps:
            trees.append(STEPS[name](trees[-1 - i % len(trees)], trees[j % len(trees)], s))
        new = [trees[-1], trees[kept]][:: 1 if number % 3 else -1]
        return [[x.astype(dtype) for x in tree] for tree in new], trees[shown][0].max()

    s, implementation = draw(rng, ()), choose(rng, ["cuda", None])
    fused = fuse(on_packed(step), implementation=implementation)
    packed, value = jax.jit(fused, donate_argnums=(0,) * (number % 2))(cwise.pack(state), s)
    description = f"steps {steps} on {dtype}{shapes}, keeping {kept}, with {implementation}"
    assert_same((packed.unpack(), value), jax.jit(step)(state, s), description)


@pytest.mark.cuda
@pytest.mark.parametrize("donated", [(), 0])
def test_a_leaf_that_is_filled_with_a_computed_scalar(rng, donated):
    def step(state, _):
        tree, record = state
        total = sum((x * x).sum() for x in tree)
        return ([x * total for x in tree], jnp.full_like(record, 2 * total)), ()

    state = [draw(rng, 5 + i) for i in range(14)], np.zeros(5, "f4")
    packed, _ = cwise.jit(on_packed(step), donate_argnums=donated)(cwise.pack(state), 0)
    assert_same(packed.unpack(), jax.jit(step)(state, 0)[0], "")


@pytest.mark.cuda
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_cast_of_a_traced_row_of_each_leaf(rng, is_packed):
    def rows(packed, i):
        tree, (own, _) = packed.unpack()
        return [x[own if is_packed else i].astype("bfloat16") for x in tree]

    tree = [draw(rng, (3, 5 + i)) for i in range(14)]
    actual = cwise.jit(rows)(cwise.pack((tree, [1, 2])), np.int32(1))
    assert_same(actual, [x[1].astype("bfloat16") for x in tree], "")


def clipped_average(state, _):
    old, new = state
    scale = 1 / (1 + sum(abs(x).sum() for x in new))
    return ([x / 2 + y * scale for x, y in zip(old, new, strict=True)], [y / y for y in new]), ()


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["f4", "bfloat16"])
def test_neighbours_are_one_job_that_leaves_the_gaps_alone(rng, monkeypatch, dtype):
    monkeypatch.setattr(cost, "MOST_LEAVES", 4)
    shapes = [(8,), (4, 4), (1029,), (16,), (3, 8000), (5,), (1,), (), (8,), (24,), (2, 4)]
    state = [[jnp.asarray(rng.integers(1, 3, shape), dtype) for shape in shapes] for _ in "ab"]
    packed, _ = cwise.jit(on_packed(clipped_average), donate_argnums=0)(cwise.pack(tuple(state)), 0)
    assert_trees_close(packed.unpack(), jax.jit(clipped_average)(state, 0)[0], rtol=1e-2)
    assert cwise.tree.all_finite(jax.tree.leaves(packed))  # In a gap, y / y would be a NaN.


@pytest.mark.kernels
def test_what_the_host_passes_does_not_grow_with_the_leaves():
    def tables(count):
        tree = [jax.ShapeDtypeStruct((16,), "f4")] * count
        step = cwise.fuse(on_packed(clipped_average))
        text = cuda_text(step, jax.eval_shape(cwise.pack, (tree, tree)), 0, donate_argnums=0)
        return kernels_in(text), re.findall(r"argument_words = (\d+)", text)

    assert tables(30) == tables(1100) == (["fuse"] * 3, ["32"] * 3)


def compiled(step, state, *args, mesh=None):
    args = placed((jax.eval_shape(cwise.pack, state), *args), mesh)
    return Optimised(cwise.jit(on_packed(step), donate_argnums=0), *args)


@pytest.mark.gpu_compiler
def test_an_update_works_where_the_leaves_lie():
    def update(state, grads):
        return training.update_with(training.OPTIMIZER)(*state, grads.unpack()), ()

    params = [jax.ShapeDtypeStruct((64, 9 + i), "f4") for i in range(40)]
    state = params, jax.eval_shape(training.OPTIMIZER.init, params)
    program = compiled(update, state, jax.eval_shape(cwise.pack, params))
    assert (program.launches, program.copies) == (3, 0) and program.temporary_bytes < 4000


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("kind", [None, AxisType.Auto, AxisType.Explicit])
def test_the_weights_of_products_cost_one_launch(kind):
    state, batch = jax.eval_shape(training.start)
    mesh = kind and h100_mesh(kind)
    unpacked = Optimised(cwise.jit(training.step, donate_argnums=0), *placed((state, batch), mesh))
    packed = compiled(training.step, state, batch, mesh=mesh)
    assert packed.kernels["fuse"] == unpacked.kernels["fuse"] + 1 and packed.array_copies == 0
    assert mesh or packed.launches == unpacked.launches + 1
    assert packed.collectives == unpacked.collectives


@pytest.mark.gpu_compiler
def test_they_cost_none_where_they_are_cast():
    def step(params, x):
        def loss(params):
            h = x
            for layer in params:
                h = jnp.tanh(h @ layer["w"].astype(h.dtype) + layer["b"].astype(h.dtype))
            return h.astype("f4").sum()

        return jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params)), ()

    layer = {"w": jax.ShapeDtypeStruct((64, 64), "f4"), "b": jax.ShapeDtypeStruct((64,), "f4")}
    args = [layer] * 8, jax.ShapeDtypeStruct((32, 64), "bfloat16")
    unpacked = Optimised(cwise.jit(step, donate_argnums=0), *placed(args))
    assert compiled(step, *args).launches <= unpacked.launches


@pytest.mark.kernels
def test_each_direction_alone_is_one_kernel_unless_xla_is_asked_for():
    tree = [jnp.ones(i) for i in range(1, 20)]
    assert kernels_in(cuda_text(cwise.pack, tree)) == ["fuse"]
    assert kernels_in(cuda_text(cwise.Packed.unpack, cwise.pack(tree))) == ["fuse"]
    assert kernels_in(cuda_text(cwise.fuse(cwise.pack, implementation="xla"), tree)) == []


def test_explain_counts_buffers_and_says_when_to_pack():
    def step(tree, x):
        return [2 * y for y in tree], x @ x

    tree, advice = (
        [jax.ShapeDtypeStruct((8,), "f4")] * 99,
        "cwise.pack(state)",
    )
    small, large = (jax.ShapeDtypeStruct((n, n), "f4") for n in (8, 8192))
    report = cwise.jit(step).explain(tree, small)
    assert "buffers: 100 in, 100 out" in report and advice in report
    assert advice not in cwise.jit(step).explain(tree, large)
    report = cwise.jit(on_packed(step)).explain(jax.eval_shape(cwise.pack, tree), small)
    assert report.endswith("buffers: 2 in, 3 out") and "unpack" not in report


@pytest.mark.cuda
def test_neighbours_that_are_treated_alike_keep_their_own_scalars():
    def scale(packed):
        return cwise.pack([(2 + i) * x for i, x in enumerate(packed.unpack())])

    packed = cwise.pack([jnp.ones(8) for _ in range(6)])
    scaled = cwise.jit(scale, donate_argnums=0, implementation="cuda")(packed).unpack()
    assert [x.tolist() for x in scaled] == [[2 + i] * 8 for i in range(6)]
