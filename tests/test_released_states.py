"""What users stored of a `Packed` with a released version still opens, and is whole."""

import pickle
import shutil

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import released_states
from released_states import MOST_BYTES, START, STATES

import jax_cwise as cwise

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(released_states.ARCHIVE, folder)
    return folder


def assert_whole(actual, expected):
    def plain(x):
        is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(x) if is_key else x

    (found, paths), (wanted, own_paths) = (
        zip(*((plain(x), path) for path, x in jax.tree.leaves_with_path(tree)), strict=True)
        for tree in (actual, expected)
    )
    assert paths == own_paths
    for a, b in zip(found, wanted, strict=True):
        assert np.array_equal(a, b) and (not isinstance(b, jax.Array) or a.dtype == b.dtype)
    for module in jax.tree.leaves(actual, lambda x: isinstance(x, released_states.Tied)):
        assert not isinstance(module, released_states.Tied) or module.first is module.second


@pytest.mark.parametrize("name", STATES)
def test_a_pickle(stored, name):
    packed = pickle.loads((stored / f"{name}.pickle").read_bytes())
    assert_whole(packed.unpack(), released_states.pickled(name))


def by_orbax(path):
    def restore(target):
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(path.with_suffix(".orbax"), target)

    return restore


def by_equinox(path):
    return lambda target: eqx.tree_deserialise_leaves(path.with_suffix(".eqx"), target)


@pytest.mark.parametrize("library", [by_orbax, by_equinox])
@pytest.mark.parametrize("backend", MOST_BYTES)
@pytest.mark.parametrize("name", STATES)
def test_a_checkpoint_of_a_packed_itself(stored, name, backend, library):
    restore = library(stored / f"{name}-{backend}")
    tree = cwise.open_old_checkpoint(restore, STATES[name](0), saved_on=backend)
    assert_whole(tree, STATES[name](START))


def in_part(path):
    def restore(target):
        with ocp.PyTreeCheckpointer() as checkpointer:
            args = ocp.args.PyTreeRestore(target, partial_restore=True)
            return checkpointer.restore(path.with_suffix(".orbax"), args=args)

    return restore


@pytest.mark.parametrize("library", [by_orbax, in_part])
@pytest.mark.parametrize("name, backend", [("plain", "cpu"), ("equinox", "gpu")])
def test_a_checkpoint_of_another_tree_or_backend_is_refused(stored, library, name, backend):
    with pytest.raises(ValueError, match=r"of_cwise_layout|another tree"):
        cwise.open_old_checkpoint(library(stored / "plain-gpu"), STATES[name](0), saved_on=backend)
