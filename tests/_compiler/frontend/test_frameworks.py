"""Flax NNX, Flax linen and Equinox train as in plain JAX, in our kernels and with no added copy."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from gpu_compiler import Optimised, placed
from helpers import assert_trees_close, random
from optional import nnx

import jax_cwise as cwise

pytestmark = pytest.mark.usefixtures("standard_promotion")

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.01))
X = random(np.random.default_rng(0), (6, 8), "f4")


def unchanged(f):
    return f


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(8, 8, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.second = nnx.Linear(8, 8, rngs=rngs)

    def __call__(self, x):
        return self.second(self.dropout(nnx.relu(self.norm(self.first(x)))))


def nnx_step(round_update):
    update = round_update(lambda model, optimizer, grads: optimizer.update(model, grads))

    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - x) ** 2))(model)
        update(model, optimizer, grads)
        return loss

    return step


def nnx_objects():
    model = Model()
    return model, nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)


def with_nnx(round_step, round_update):
    step = nnx.jit(round_step(nnx_step(round_update)), donate_argnums=(0, 1))
    return step, nnx_objects(), lambda args, loss: (args, loss)


def with_linen(round_step, round_update):
    model = nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(8), nn.LayerNorm()])
    params = model.init(jax.random.key(0), X)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=OPTIMIZER)
    update = round_update(lambda state, grads: state.apply_gradients(grads=grads))

    def step(state, x):
        loss, grads = jax.value_and_grad(lambda p: jnp.mean((state.apply_fn(p, x) - x) ** 2))(
            state.params
        )
        return update(state, grads), loss

    args = (state.replace(step=jnp.int32(0)),)
    return (
        jax.jit(round_step(step), donate_argnums=0),
        args,
        lambda _, result: (result[:1], result[1]),
    )


def with_equinox(round_step, round_update):
    layers = [eqx.nn.MLP(8, 8, 8, 2, key=jax.random.key(0)), eqx.nn.Dropout(inference=True)]
    model = eqx.nn.Sequential(layers)

    @round_update
    def update(grads, state, model):
        updates, state = OPTIMIZER.update(grads, state)
        return eqx.apply_updates(model, updates), state

    def step(model, state, x):
        loss, grads = eqx.filter_value_and_grad(lambda m: jnp.mean((jax.vmap(m)(x) - x) ** 2))(
            model
        )
        return *update(grads, state, model), loss

    args = model, OPTIMIZER.init(eqx.filter(model, eqx.is_array))
    return (
        eqx.filter_jit(round_step(step), donate="all"),
        args,
        lambda _, result: (result[:2], result[2]),
    )


FRAMEWORKS = {"nnx": with_nnx, "linen": with_linen, "equinox": with_equinox}
PLACES = {"round the step": (cwise.fuse, unchanged), "round the update": (unchanged, cwise.fuse)}


def train(step, args, unpack):
    losses = []
    for _ in range(4):
        args, loss = unpack(args, step(*args, jnp.array(X)))
        losses.append(loss)
    arrays = [
        x
        for x in jax.tree.leaves(args)
        if isinstance(x, jax.Array) and x.dtype in ("f4", "u4", "i4")
    ]
    return losses, arrays


@functools.cache
def plain_training(framework):
    return train(*FRAMEWORKS[framework](unchanged, unchanged))


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_training(kernel_calls, framework, place):
    losses, arrays = train(*FRAMEWORKS[framework](*PLACES[place]))
    assert_trees_close((losses, arrays), plain_training(framework), rtol=1e-3, atol=1e-4)
    assert losses[-1] < losses[0] and "fuse" in kernel_calls


@pytest.mark.gpu_compiler
@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.sweep(every=3)
def test_no_added_copy(framework):
    def optimised(*wraps):
        step, args, _ = FRAMEWORKS[framework](*wraps)
        arrays, rest = eqx.partition((*args, X), eqx.is_array)
        if framework != "equinox":
            return Optimised(step, *placed(arrays))

        # filter_jit would take the types of arrays for static arguments.
        def on_arrays(*arrays):
            return eqx.filter(step.__wrapped__(*eqx.combine(arrays, rest)), eqx.is_array)

        return Optimised(jax.jit(on_arrays, donate_argnums=(0, 1)), *placed(arrays))

    plain = optimised(unchanged, unchanged)
    for wraps in PLACES.values():
        ours = optimised(*wraps)
        assert ours.kernels["fuse"] >= 1 and ours.array_copies <= plain.array_copies


def test_nnx_objects_change_without_a_jit_round_them(fuse):
    ours, plain = nnx_objects(), nnx_objects()
    fused = fuse(nnx_step(unchanged))
    for _ in range(2):
        assert_trees_close(fused(*ours, X), nnx_step(unchanged)(*plain, X), rtol=1e-4)
    assert ours[1].step[...] == 2 and ours[0].dropout.rngs.count[...] == 2
    assert_trees_close(ours[0].norm.mean[...], plain[0].norm.mean[...], rtol=1e-4)
    assert "kernel 1" in fused.explain(*ours, X) and ours[1].step[...] == 2


def test_nnx_objects_keep_their_identity_sharing_and_new_attributes():
    model = Model()
    model.second.kernel = model.first.kernel

    @cwise.fuse
    def change(*, model):
        model.first.kernel[...] *= 0
        model.sow(nnx.Intermediate, "seen", model.second.kernel[...].sum() + 1)
        model.eval()
        return model

    assert change(model=model) is model and model.second.kernel is model.first.kernel
    assert not model.second.kernel[...].any() and model.seen.get_value() == (1,)
    assert model.dropout.deterministic


def test_an_nnx_object_that_is_only_read_may_come_from_outside_a_trace():
    model = Model()
    model.eval()
    with jax.checking_leaks():
        actual = jax.jit(jax.vmap(lambda x: cwise.fuse(lambda m, x: m(x))(model, x)))(X)
    assert_trees_close(actual, model(X), rtol=1e-3, atol=1e-3)


def tied(value):
    model = Model()
    model.first.kernel = model.second.kernel = nnx.Param(jnp.full((8, 8), value))
    return model


@pytest.mark.parametrize("outer", [unchanged, lambda f: nnx.jit(f)])
def test_weights_that_are_tied_come_back_tied(outer):
    def is_tied(model):
        return model.first.kernel is model.second.kernel

    built, again = outer(cwise.fuse(lambda value: [tied(value)] * 2))(2.0)
    assert is_tied(built) and built is again
    assert is_tied(outer(cwise.fuse(lambda model: tied(model.first.kernel[0, 0])))(built))
    assert outer(cwise.fuse(unchanged))(built) is built
    other, shared = outer(cwise.fuse(lambda model: (tied(1.0), model.first.kernel)))(built)
    assert is_tied(other) and shared is built.first.kernel


def test_equinoxs_flags_and_settings_stay_pythons():
    def for_evaluation(x):
        layers = [eqx.nn.Linear(8, 8, key=jax.random.key(0)), eqx.nn.Dropout(0.25)]
        return eqx.nn.inference_mode(eqx.nn.Sequential(layers)), True, 2 * x

    model, flag, _ = eqx.filter_jit(cwise.fuse(for_evaluation))(X)
    dropout = model.layers[1]
    assert dropout.inference is True and type(dropout.p) is float and flag is True
    assert eqx.filter_jit(lambda model: model(X[0]))(model).shape == (8,)


@pytest.mark.parametrize(
    "op",
    [
        cwise.tree.norm,
        cwise.tree.l2_loss,
        cwise.tree.all_finite,
        lambda model: cwise.tree.clip(model, 0, 1),
        lambda model: cwise.tree.clip_by_global_norm(model, 1),
        lambda model: cwise.tree.select(True, model, model),
        lambda model: cwise.optax.clip_by_global_norm(1).update(model, None),
    ],
)
def test_a_tree_op_says_to_filter_a_model(op):
    with pytest.raises(TypeError, match=r"\.activation must be an array.*Filter the tree"):
        op(eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)))
