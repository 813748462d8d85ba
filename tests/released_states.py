"""States of each kind that users pack, for the pickles and checkpoints that a release stored.

Run as a script with version 0.2.0 installed, this writes the archive.
"""

import pathlib
import pickle
import shutil
import tempfile
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from optional import nnx

import jax_cwise as cwise
from jax_cwise._core import cost

ARCHIVE = pathlib.Path(__file__).parent / "data" / "packed_0.2.0.zip"
# What version 0.2.0 packed, by JAX's default backend.
MOST_BYTES = {"cpu": 4096, "gpu": 1_000_000}


def counting(start, shape, dtype="f4"):
    return jnp.asarray((start + np.arange(np.prod(shape, dtype=int)) % 50).reshape(shape), dtype)


def plain(start):
    """With a leaf that only a GPU packs, one that nothing does, and over ten arrays in all."""
    params = {"w": counting(start, (40, 30)), "b": counting(start + 1, (3,))}
    params |= {"halves": [counting(start + i, (5, i), "bfloat16") for i in (1, 2)]}
    large = [counting(start + i, (250_001,)) for i in range(2)]
    alone = [counting(start, (2,), dtype) for dtype in ("i1", "i2", "u1", "u2", "f2", "bool")]
    rest = {"step": start, "rate": start / 4, "name": "plain", "frozen": False, "none": None}
    keys = jax.random.key(start), jax.random.split(jax.random.key(start + 1), 3)
    adam = optax.adam(0.1).init(params)
    return {"params": params, "adam": adam, "large": large, "alone": alone, "keys": keys, **rest}


class Tied(nnx.Module):
    def __init__(self, start):
        self.first = nnx.Param(counting(start, (2, 3)))
        self.second = self.first
        self.mean = nnx.BatchStat(counting(start + 1, (5,)))


def of_nnx(start):
    model = Tied(start)
    return model, nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)


class Scaled(eqx.Module):
    weights: list
    factor: float
    name: str = eqx.field(static=True)


def of_equinox(start):
    return Scaled([counting(start, (4,)), counting(start + 1, (2, 4))], 0.5, "scaled")


STATES = {"plain": plain, "nnx": of_nnx, "equinox": of_equinox}
START = 3


def pickled(name):
    """An NNX optimiser holds closures, which cannot be pickled."""
    state = STATES[name](START)
    return state[0] if name == "nnx" else state


def write_archive():
    import released_states as importable  # A pickle must not name `__main__`.

    with tempfile.TemporaryDirectory() as temporary:
        folder = pathlib.Path(temporary)
        for name, make in importable.STATES.items():
            stored = pickle.dumps(cwise.pack(importable.pickled(name)))
            (folder / f"{name}.pickle").write_bytes(stored)
            for backend, size in MOST_BYTES.items():
                with mock.patch.object(cost, "most_bytes_to_pack", return_value=size):
                    packed = cwise.pack(make(START))
                with ocp.StandardCheckpointer() as checkpointer:
                    checkpointer.save(folder / f"{name}-{backend}.orbax", packed)
                eqx.tree_serialise_leaves(folder / f"{name}-{backend}.eqx", packed)
        for marker in folder.rglob("commit_success.txt"):
            marker.write_text("")  # It names the temporary folder.
        shutil.make_archive(ARCHIVE.with_suffix(""), "zip", folder)


if __name__ == "__main__":
    write_archive()
