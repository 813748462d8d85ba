"""Kernels add at most 64 MB of temporary memory to what `jax.jit` needs."""

import jax
import jax.numpy as jnp
import optax
import pytest
from gpu_compiler import Optimised, h100_mesh, placed
from helpers import assert_trees_close, planned_kernels, random
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from training import update_with

import jax_cwise as cwise
from jax_cwise._core import cost

pytestmark = pytest.mark.usefixtures("standard_promotion")

WEIGHTS = [jax.ShapeDtypeStruct((1536, 1536), "f4")] * 16  # 151 MB.
OPTIMIZERS = {
    "adam": optax.adam(1e-3),
    "lamb": optax.lamb(1e-3),
    "lars": optax.lars(1e-3),
    "sm3": optax.sm3(1e-3),
    "adafactor": optax.adafactor(1e-3, min_dim_size_to_factor=8),
    "adam, then a clip": optax.chain(optax.adam(1e-3), optax.clip_by_global_norm(1.0)),
    "apply_if_finite": optax.apply_if_finite(optax.adam(1e-3), 3),
    "MultiSteps": optax.MultiSteps(optax.adam(1e-3), 3),
}


def step_with(optimizer):
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x.sum()

    return lambda weights, state, x: update_with(optimizer)(
        weights, state, jax.grad(loss)(weights, x)
    )


def both(f, *args, **options):
    ours, plain = (Optimised(jit(f, **options), *args) for jit in (cwise.jit, jax.jit))
    assert ours.temporary_bytes <= plain.temporary_bytes + 64e6
    assert ours.launches <= plain.launches
    return ours, plain


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("name", ["lamb", "sm3", "adam, then a clip", "apply_if_finite"])
def test_an_update_alone(name):
    state = jax.eval_shape(OPTIMIZERS[name].init, WEIGHTS)
    args = placed((WEIGHTS, state, WEIGHTS))
    ours, _ = both(update_with(OPTIMIZERS[name]), *args, donate_argnums=(0, 1))
    assert name == "sm3" or (ours.launches < 10 and ours.array_copies == 0)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("name", ["adam", "lamb", "lars", "adafactor", "MultiSteps"])
@pytest.mark.sweep(every=3)
def test_a_step_whose_gradients_xla_frees_one_at_a_time(name):
    state = jax.eval_shape(OPTIMIZERS[name].init, WEIGHTS)
    args = placed((WEIGHTS, state, jax.ShapeDtypeStruct((8, 1536), "f4")))
    ours, _ = both(step_with(OPTIMIZERS[name]), *args, donate_argnums=(0, 1))
    assert name == "adafactor" or ours.kernels["fuse"] >= 3


@pytest.mark.gpu_compiler
def test_a_broadcast_is_not_written_out():
    leaves = placed([jax.ShapeDtypeStruct((1024, 128), "f4")] * 4)
    both(lambda tree: [((x[:, None] - x) ** 2).sum() for x in tree], leaves)


def kernels_of(optimizer, **placement):
    args = placed((WEIGHTS, jax.eval_shape(optimizer.init, WEIGHTS)), **placement)
    x = placed(jax.ShapeDtypeStruct((8, 1536), "f4"), **placement)
    return len(planned_kernels(cwise.jit(step_with(optimizer)).explain(*args, x)))


@pytest.mark.gpu_compiler
def test_kernels_are_split_only_where_that_saves_memory():
    adam = OPTIMIZERS["adam"]
    assert kernels_of(adam) == 3
    assert kernels_of(optax.chain(optax.clip_by_global_norm(1.0), adam)) == 2
    mesh = h100_mesh(AxisType.Auto)
    assert kernels_of(adam, mesh=mesh, spec_of=lambda x: P("data") if x.ndim else P()) == 1


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_values_in_batches(kernel_calls, rng, monkeypatch, name):
    """The first batches get kernels, and the last, of one leaf, goes to XLA."""
    monkeypatch.setattr(cost, "MOST_HELD_BYTES", 5300)
    weights = [random(rng, (16, 16), "f4") / 8 for _ in range(11)]
    x, step = random(rng, (4, 16), "f4"), step_with(OPTIMIZERS[name])

    def train(step):
        carry = jax.tree.map(jnp.array, (weights, OPTIMIZERS[name].init(weights)))
        step = jax.jit(step, donate_argnums=(0, 1))
        for _ in range(4):
            carry = step(*carry, x)
        return carry

    with jax.default_device(jax.devices("cpu")[0]):
        assert_trees_close(train(cwise.fuse(step)), train(step), rtol=1e-3, atol=1e-5)
    assert kernel_calls or name in ("sm3", "adafactor")
