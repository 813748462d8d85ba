"""Fits a saturating sensor with jax_cwise's ops, under jit, grad and vmap."""

import jax
import jax.numpy as jnp

import jax_cwise as cwise

Params = dict[str, jax.Array]


def sensor(params: Params, x: jax.Array) -> jax.Array:
    """One reading: linear in `x`, until it saturates at a limit."""
    return cwise.clip(x @ params["weights"], -params["limit"], params["limit"])


def loss(params: Params, inputs: jax.Array, readings: jax.Array) -> jax.Array:
    errors = jax.vmap(sensor, (None, 0))(params, inputs) - readings
    errors = cwise.select(jnp.isnan(readings), 0, errors)  # Some readings are missing.
    return cwise.l2_loss(errors) / len(readings)


@jax.jit
def step(params: Params, inputs: jax.Array, readings: jax.Array) -> tuple[Params, jax.Array]:
    value, grads = jax.value_and_grad(loss)(params, inputs, readings)
    return jax.tree.map(lambda p, g: p - 0.5 * g, params, grads), value


def main() -> None:
    truth = {"weights": jnp.array([0.8, -0.5, 0.3]), "limit": jnp.float32(1.2)}
    inputs = jax.random.normal(jax.random.key(0), (4096, 3))
    readings = jnp.clip(inputs @ truth["weights"], -1.2, 1.2).at[::10].set(jnp.nan)
    params = {"weights": jnp.zeros(3), "limit": jnp.float32(0.5)}

    in_kernels = "@jax_cwise_" in step.lower(params, inputs, readings).as_text()
    implementation = "CUDA kernels" if in_kernels else "the jnp lowering"
    print(f"Running {implementation} on {jax.devices()[0].device_kind}")

    for i in range(201):
        params, value = step(params, inputs, readings)
        if i % 50 == 0:
            print(f"step {i:3}: loss {value:.2e}")
    for name, expected in truth.items():
        print(f"{name}: fitted {params[name].round(3)}, true {expected}")
        assert jnp.allclose(params[name], expected, atol=1e-2)


if __name__ == "__main__":
    main()
