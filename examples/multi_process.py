"""Trains with sharded parameters and global-norm clipping, in one process or in several.

    python multi_process.py
    python multi_process.py --coordinator localhost:7000 --processes 2 --id 0  # and --id 1

The mesh's axes are Explicit, so on GPUs the kernels run on each shard.
"""

import argparse
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cwise as cwise

SHAPES = {"hidden": (16, 64), "bias": (64,), "output": (64, 1), "offset": (1,)}
SPECS = {"hidden": P(None, "model"), "bias": P("model"), "output": P("model"), "offset": P()}
optimizer = optax.chain(cwise.optax.clip_by_global_norm(0.5), optax.sgd(0.1, momentum=0.5))


def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    hidden = jnp.tanh(x @ params["hidden"] + params["bias"])
    prediction = jnp.dot(hidden, params["output"], out_sharding=P("data")) + params["offset"]
    return cwise.l2_loss(prediction - y) / len(x) + 1e-3 * cwise.tree.l2_loss(params)


@jax.jit
def step(params: Any, state: Any, x: jax.Array, y: jax.Array) -> Any:
    value, grads = jax.value_and_grad(loss)(params, x, y)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, value, cwise.tree.norm(grads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coordinator", help="host:port of process 0")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--id", type=int)
    options = parser.parse_args()
    if options.coordinator:
        address = options.coordinator
        jax.distributed.initialize(
            address, options.processes, options.id, coordinator_bind_address=address
        )

    # Parameters are split first, so that they span the processes.
    model = 2 if jax.device_count() % 2 == 0 else 1
    mesh = jax.make_mesh(
        (model, jax.device_count() // model), ("model", "data"), (AxisType.Explicit,) * 2
    )

    def distribute(array: np.ndarray, spec: P) -> jax.Array:
        return jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, spec), array.__getitem__
        )

    rng = np.random.default_rng(0)  # Every process draws the same numbers, and keeps its shards.
    x = rng.standard_normal((256, 16), np.float32)
    batch = [distribute(array, P("data")) for array in (x, np.sin(x[:, :1]))]
    params = {
        name: distribute(rng.standard_normal(shape, np.float32) / 4, SPECS[name])
        for name, shape in SHAPES.items()
    }
    with jax.set_mesh(mesh):
        state = optimizer.init(params)
        for i in range(30):
            params, state, value, norm = step(params, state, *batch)
            print(json.dumps({"step": i, "loss": float(value), "gradient norm": float(norm)}))


if __name__ == "__main__":
    main()
