"""A `Packed` that is given where its tree was meant raises an error that says to unpack."""

import io

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.flatten_util import ravel_pytree
from optional import nnx

import jax_cwise as cwise

pytestmark = pytest.mark.usefixtures("standard_promotion")

TREES = {
    "small": lambda: {"w": jnp.ones((2, 3)), "b": jnp.ones(3)},
    "large": lambda: {"w": jnp.ones((600, 600)), "b": jnp.ones(300_000)},
}


@pytest.fixture(params=TREES)
def tree(request):
    return TREES[request.param]()


def loss(packed):
    return packed.unpack()["w"].sum()


def each(f):
    return lambda packed: list(map(f, jax.tree.leaves(packed)))


def trained_by(optimizer):
    def train(packed):
        updates, _ = optimizer.update(packed, optimizer.init(packed), packed)
        return optax.apply_updates(packed, updates)

    return train


def only_matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


USES = {
    "arithmetic": lambda packed: jax.tree.map(lambda x: x + 100, packed),
    "a method": each(lambda x: x.min()),
    "a cast": each(lambda x: x.astype("f2")),
    "jnp": each(jnp.mean),
    "NumPy": each(np.asarray),
    "ravel_pytree": ravel_pytree,
    "optax's norm": optax.tree.norm,
    "a mask": trained_by(optax.add_decayed_weights(1.0, only_matrices)),
    "LAMB": trained_by(optax.lamb(0.1)),
    "grad": jax.grad(loss),
    "a gradient's norm": lambda packed: optax.tree.norm(jax.grad(loss, allow_int=True)(packed)),
    "Equinox's grad": lambda packed: eqx.filter_grad(loss)(packed),
    "NNX's grad": lambda packed: nnx.grad(loss)(packed),
    "tree.norm": cwise.tree.norm,
    "tree.l2_loss": cwise.tree.l2_loss,
    "tree.all_finite": lambda packed: cwise.tree.all_finite({"state": packed}),
    "tree.clip": lambda packed: cwise.tree.clip(packed, 1, 2),
    "tree.clip_by_global_norm": lambda packed: cwise.tree.clip_by_global_norm(packed, 1),
    "tree.select": lambda packed: cwise.tree.select(jnp.ones(12, bool), packed, packed),
    "our optimiser": trained_by(cwise.optax.clip_by_global_norm(1)),
}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eagerly", "under jit"])
@pytest.mark.parametrize("name", USES)
def test_a_use_of_its_leaves(tree, name, wrap):
    with pytest.raises((TypeError, ValueError), match=r"unpack\(\) first"):
        wrap(USES[name])(cwise.pack(tree))


def test_counting_its_parameters(tree):
    with pytest.raises(TypeError, match=r"unpack\(\) first"):
        optax.tree.size(cwise.pack(tree))


def test_a_steps_result_refuses_as_clearly(tree):
    step = jax.jit(lambda packed: cwise.pack(packed.unpack()), donate_argnums=0)
    with pytest.raises(TypeError, match=r"unpack\(\) first"):
        optax.tree.norm(step(step(cwise.pack(tree))))


def within(mode):
    def twice(packed):
        step = cwise.jit(lambda packed: cwise.pack(packed.unpack()))
        with mode(True):
            return step(step(packed))

    return twice


KEEPING = {
    "where": lambda packed: jax.tree.map(lambda x: jnp.where(True, x, x), packed),
    "tree.select": lambda packed: cwise.tree.select(True, packed, packed),
    "copy": lambda packed: jax.tree.map(jnp.copy, packed),
    "the host": lambda packed: jax.device_put(jax.device_get(jax.block_until_ready(packed))),
    "a loop": lambda packed: jax.lax.fori_loop(0, 2, lambda _, x: cwise.pack(x.unpack()), packed),
    "no jit": within(jax.disable_jit),
    "debug_nans": within(jax.debug_nans),
    "debug_key_reuse": within(jax.debug_key_reuse),
    "another device": lambda packed: jax.device_put(
        jax.device_put(packed, jax.devices("cpu")[1]), jax.devices()[0]
    ),
    "a constant": lambda packed: jax.jit(lambda: packed)(),
    "filter_jit": eqx.filter_jit(lambda packed: packed),
    "nnx.jit": lambda x: nnx.jit(cwise.fuse(lambda packed: packed))(x),
    "a stack": lambda packed: jax.tree.map(
        lambda x: x[0], jax.pmap(lambda x: x)(jax.tree.map(lambda x: x[None], packed))
    ),
}


@pytest.mark.parametrize("name", KEEPING)
def test_what_only_moves_it_still_works(tree, name):
    assert eqx.tree_equal(KEEPING[name](cwise.pack(tree)).unpack(), tree)


@pytest.mark.parametrize("is_partial", [False, True])
def test_orbax(tree, tmp_path, is_partial):
    packed = {"state": cwise.pack(tree), "step": 1}
    with ocp.PyTreeCheckpointer() as checkpointer:
        with pytest.raises(ValueError, match=r"unpack\(\) first"):
            checkpointer.save(tmp_path / "packed", packed)
        checkpointer.save(tmp_path / "tree", {"state": tree, "step": 2})
        target = ocp.args.PyTreeRestore(packed, partial_restore=is_partial)
        with pytest.raises(ValueError, match=r"unpack\(\) first"):
            checkpointer.restore(tmp_path / "tree", args=target)


def test_equinox_files(tree):
    with pytest.raises(RuntimeError, match=r"unpack\(\) first"):
        eqx.tree_serialise_leaves(io.BytesIO(), cwise.pack(tree))
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, [*jax.tree.leaves(tree), jnp.ones(())])
    with pytest.raises(RuntimeError, match=r"unpack\(\) first"):
        eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), cwise.pack(tree))
