"""A change to a Flax NNX variable that a traced function would drop is an error."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax import lax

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


def only_uses_the_new_weights(state):
    layer = state.unpack()[0].layers[0]
    layer.kernel[...] *= 2
    return layer(X)


def drops_statistics(state):
    return state.unpack()[0](X)


def returns_the_new_state(state):
    unpacked = state.unpack()
    loss = train(*unpacked)
    return cwise.pack(unpacked), loss


def in_a_loop(step):
    return lambda state: lax.scan(lambda state, _: step(state), state, length=2)


@pytest.mark.parametrize("wrap", [cwise.jit, cwise.fuse])
@pytest.mark.parametrize(
    "step",
    [
        returns_the_old_state,
        packs_and_drops,
        only_uses_the_new_weights,
        drops_statistics,
        in_a_loop(returns_the_old_state),
        lambda state: jax.jit(lambda state: returns_the_old_state(state))(state),
    ],
)
def test_a_change_to_what_was_unpacked(step, wrap):
    with pytest.raises(ValueError, match=LOST):
        wrap(step)(cwise.pack(objects()))


def test_an_optimiser_that_is_left_behind():
    def step(state):
        model, optimizer = state.unpack()
        train(model, optimizer)
        return cwise.pack(model)

    with pytest.raises(ValueError, match=r"OptState at \[1\].step"):
        cwise.jit(step)(cwise.pack(objects()))


@pytest.mark.parametrize("step", [train, lambda model, _: model(X)])
def test_a_change_to_an_argument(step):
    with pytest.raises(ValueError, match=LOST + r".*nnx.jit\(cwise.fuse"):
        cwise.jit(step)(*objects())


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
    [returns_the_new_state, unless_it_diverges, then_evaluates, in_a_loop(returns_the_new_state)],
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
        nnx.jit,
        nnx.remat,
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
        return transform(lambda model, x: model(x))(model, X)

    assert cwise.jit(evaluate)(cwise.pack(objects())).shape == X.shape


def test_a_clone_may_be_changed_and_dropped():
    state = cwise.pack(objects())
    loss = cwise.jit(lambda state: train(*nnx.clone(state.unpack())))(state)
    assert loss.item() == pytest.approx(train(*objects()).item(), rel=1e-3, abs=1e-4)
