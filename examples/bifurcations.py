"""Draws the logistic map's road to chaos, with the Lyapunov exponent under it.

Each growth rate and starting point is a row of two loops, and `cwise.jit` makes each one kernel.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from comparison import time_both
from jax import Array, lax

import jax_cwise as cwise

SETTLING_STEPS, DRAWN_STEPS = 1000, 200


def orbit(rate: Array, start: Array) -> tuple[Array, Array]:
    """The populations after they have settled, and how fast nearby ones part."""

    def grow(population: Array) -> Array:
        return rate * population * (1 - population)

    def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        population, stretching = state
        following, slope = jax.value_and_grad(grow)(population)
        return (following, stretching + jnp.log(jnp.abs(slope) + 1e-9)), population

    settled = lax.fori_loop(0, SETTLING_STEPS, lambda _, x: grow(x), start)
    (_, stretching), populations = lax.scan(step, (settled, 0 * settled), length=DRAWN_STEPS)
    return populations, stretching / DRAWN_STEPS


def sweep(rates: Array, starts: Array) -> tuple[Array, Array]:
    for_each_rate = jax.vmap(orbit, (0, None), (1, 0))
    populations, exponents = jax.vmap(for_each_rate, (None, 0), (1, 0))(rates, starts)
    return populations, exponents.mean(0)


def draw(rates: np.ndarray, populations: np.ndarray, exponents: np.ndarray, file: str) -> None:
    visits = [np.histogram(own, 600, (0, 1))[0] for own in populations.reshape(-1, len(rates)).T]
    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(10, 7), height_ratios=[3, 1])
    extent = rates[0], rates[-1], 0, 1
    top.imshow(np.log1p(visits).T, "magma_r", origin="lower", extent=extent, aspect="auto", vmax=5)
    top.set_ylabel("Population")
    bottom.plot(rates, exponents, linewidth=0.7)
    bottom.axhline(0, color="grey", linewidth=0.5)
    bottom.set(xlabel="Growth rate", ylabel="Lyapunov exponent", ylim=(-1.5, 1))
    figure.savefig(file, dpi=120, bbox_inches="tight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", default="bifurcations.png", help="the file to write")
    picture = parser.parse_args().picture

    rates, starts = jnp.linspace(2.8, 4, 1200), jnp.linspace(0.11, 0.47, 32)
    print(cwise.jit(sweep).explain(rates, starts))
    jits = {"cwise.jit": cwise.jit(sweep), "jax.jit": jax.jit(sweep)}
    programs = {name: functools.partial(f, rates, starts) for name, f in jits.items()}
    (populations, ours), (_, plain) = jax.device_get(
        time_both(programs, SETTLING_STEPS + DRAWN_STEPS)
    )

    # Chaotic orbits part at the first rounding, but their exponents do not.
    assert np.median(np.abs(ours - plain)) < 0.01
    assert abs(ours[-1] - np.log(2)) < 0.05  # Its known value at a rate of 4.
    draw(np.asarray(rates), populations, ours, picture)
    print(f"The exponents match plain JAX's. Wrote {picture}")


if __name__ == "__main__":
    main()
