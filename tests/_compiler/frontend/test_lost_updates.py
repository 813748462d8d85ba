"""A step that changes the NNX objects that it unpacked, and returns its old state, is an error."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_trees_close
from jax import lax
from optional import nnx

import jax_cwise as cwise

pytestmark = pytest.mark.usefixtures("standard_promotion")

X = jnp.arange(160.0).reshape(40, 4) / 100
LOST = r"changes a Flax NNX variable, the \w+ at .*the change is lost"


def objects():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))
    return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)


def train(model, optimizer):
    loss, grads = nnx.value_and_grad(lambda model: (model(X) ** 3).mean())(model)
    optimizer.update(model, grads)
    return loss


def returns_the_old_state(state):
    return state, train(*state.unpack())


def packs_and_drops(state):
    unpacked = state.unpack()
    train(*unpacked)
    cwise.pack(unpacked)
    return state, 0.0


def returns_the_new_state(state):
    unpacked = state.unpack()
    loss = train(*unpacked)
    return cwise.pack(unpacked), loss


def in_a_loop(step):
    return lambda state: lax.scan(lambda state, _: step(state), state, length=2)


@pytest.mark.parametrize("wrap", [cwise.jit, cwise.fuse])
@pytest.mark.parametrize("step", [returns_the_old_state, packs_and_drops])
def test_a_change_to_what_was_unpacked(step, wrap):
    with pytest.raises(ValueError, match=LOST):
        wrap(step)(cwise.pack(objects()))


def weights_of(model):
    return jax.tree.leaves(nnx.state(model, nnx.Param))


LAYERS = {
    "RNN": lambda rngs: nnx.RNN(nnx.LSTMCell(4, 4, rngs=rngs)),
    "WeightNorm": lambda rngs: nnx.WeightNorm(nnx.Linear(4, 4, rngs=rngs), rngs=rngs),
    "SpectralNorm": lambda rngs: nnx.SpectralNorm(nnx.Linear(4, 4, rngs=rngs), rngs=rngs),
    "BatchNorm": lambda rngs: nnx.BatchNorm(4, rngs=rngs),
}


@pytest.mark.parametrize("name", LAYERS)
def test_inference_may_change_an_argument_as_under_jax_jit(name):
    model, x = LAYERS[name](nnx.Rngs(0)), X.reshape(5, 8, 4)
    expected = jax.jit(lambda model: model(x))(model)
    assert_trees_close(cwise.jit(lambda model: model(x))(model), expected, rtol=1e-2, atol=1e-2)
    packed = cwise.jit(lambda state: state.unpack()(x))(cwise.pack(model))
    assert_trees_close(packed, expected, rtol=1e-2, atol=1e-2)


def test_a_model_is_made_from_an_rngs_argument():
    ours, plain = (x(LAYERS["RNN"])(nnx.Rngs(0)) for x in (cwise.jit, jax.jit))
    assert_trees_close(weights_of(ours), weights_of(plain), rtol=1e-3, atol=1e-5)


def keeps_the_old_state_too(state):
    return returns_the_new_state(state)[0], state


def unless_it_diverges(state):
    new, loss = returns_the_new_state(state)
    return lax.cond(jnp.isfinite(loss), lambda: new, lambda: state), loss


def then_evaluates(state):
    unpacked = state.unpack()
    train(*unpacked)
    new = cwise.pack(unpacked)
    unpacked[0].eval()
    return new, nnx.jit(lambda model: model(X))(unpacked[0])


@pytest.mark.parametrize(
    "step",
    [
        returns_the_new_state,
        keeps_the_old_state_too,
        unless_it_diverges,
        then_evaluates,
        in_a_loop(returns_the_new_state),
    ],
)
def test_a_change_that_is_kept(step):
    state, _ = cwise.jit(step)(cwise.pack(objects()))
    assert state.unpack()[1].step[...] > 0


def test_an_argument_may_be_returned_or_packed():
    for keep in tuple, cwise.pack:
        kept, _ = cwise.jit(lambda *own, keep=keep: (train(*own), keep(own))[::-1])(*objects())
        assert (kept.unpack() if keep is cwise.pack else kept)[1].step[...] == 1


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: nnx.jit(f),
        lambda f: nnx.remat(f),
        lambda f: nnx.vmap(f, in_axes=(None, 0)),
        lambda f: nnx.scan(f, in_axes=(None, 0), out_axes=0),
        lambda f: nnx.grad(lambda *args: f(*args).sum(), argnums=1),
        cwise.fuse,
    ],
)
def test_variables_that_only_pass_through_a_transformation_are_unchanged(transform):
    def evaluate(state):
        model, _ = state.unpack()
        model.eval()
        return state, transform(lambda model, x: model(x))(model, X)

    assert cwise.jit(evaluate)(cwise.pack(objects()))[1].shape == X.shape


def test_a_clone_may_be_changed_and_dropped():
    state = cwise.pack(objects())
    _, loss = cwise.jit(lambda state: (state, train(*nnx.clone(state.unpack()))))(state)
    assert loss.item() == pytest.approx(train(*objects()).item(), rel=1e-3, abs=1e-4)
