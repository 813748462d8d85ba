"""The ops under jit, grad and vmap, and then `cwise.jit` on a small network and on a loop."""

import timeit
from collections.abc import Callable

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


def fit_a_sensor() -> None:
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


def network_loss(layers: list[Params], x: jax.Array) -> jax.Array:
    y = x
    for layer in layers:
        y = jnp.tanh(y @ layer["w"] + layer["b"])
    return jnp.mean((y - jnp.sin(x)) ** 2)


@cwise.jit(donate_argnums=0)  # In place of jax.jit.
def clipped_step(layers: list[Params], x: jax.Array) -> tuple[list[Params], jax.Array]:
    value, grads = jax.value_and_grad(network_loss)(layers, x)
    norm = jnp.sqrt(sum(jnp.sum(g * g) for g in jax.tree.leaves(grads)))
    rate = 0.5 / jnp.maximum(norm, 1)
    return jax.tree.map(lambda p, g: p - rate * g, layers, grads), value


def train_a_network() -> None:
    layers = [{"w": jnp.eye(16), "b": jnp.zeros(16)} for _ in range(6)]
    x = jax.random.normal(jax.random.key(0), (256, 16))
    print(
        f"\nWhat cwise.jit makes of a training step on a GPU:\n{clipped_step.explain(layers, x)}\n"
    )
    losses = []
    for _ in range(100):
        layers, value = clipped_step(layers, x)
        losses.append(value)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    assert losses[-1] < losses[0]


def spread_of_pendulums(angles: jax.Array) -> jax.Array:
    """How far apart damped pendulums are after ten seconds."""

    def swing(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        angle, speed = state
        speed -= 0.01 * (jnp.sin(angle) + 0.1 * speed)
        return angle + 0.01 * speed, speed

    return jax.lax.fori_loop(0, 1000, swing, (angles, jnp.zeros_like(angles)))[0].std()


def simulate_pendulums() -> None:
    angles = jnp.linspace(-2, 2, 10_000)
    plain, ours = jax.jit(spread_of_pendulums), cwise.jit(spread_of_pendulums)
    print(f"\nWhat cwise.jit makes of a loop:\n{ours.explain(angles)}\n")
    assert jnp.allclose(ours(angles), plain(angles), rtol=1e-3)

    def milliseconds(jitted: Callable[[jax.Array], jax.Array]) -> float:
        return 1e3 * min(timeit.repeat(lambda: jitted(angles).block_until_ready(), number=1))

    print(f"jax.jit takes {milliseconds(plain):.2f} ms, cwise.jit {milliseconds(ours):.2f} ms")


if __name__ == "__main__":
    fit_a_sensor()
    train_a_network()
    simulate_pendulums()
