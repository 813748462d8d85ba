"""Ensembles, samplers and filters, each a loop over rows that never meet."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from programs.parts import normal
from programs.variants import Call, Variant


def ensemble(variant: Variant) -> Call:
    """The Lorenz system at many values of rho, by the classic Runge-Kutta method."""

    def end_point(rho: Array, dt: float = 1e-3) -> Array:
        def velocity(p: Array) -> Array:
            x, y, z = p[0], p[1], p[2]
            return jnp.array([10 * (y - x), x * (rho - z) - y, x * y - 8 / 3 * z])

        def advance(point: Array, _: None) -> tuple[Array, None]:
            k1 = velocity(point)
            k2 = velocity(point + dt / 2 * k1)
            k3 = velocity(point + dt / 2 * k2)
            k4 = velocity(point + dt * k3)
            return point + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4), None

        return variant.scan(advance, jnp.array([1.0, 0, 0]), length=variant.steps(1000))[0]

    return Call(jax.vmap(end_point), [jnp.linspace(0, 21, variant.rows(32768))])


def weather(variant: Variant) -> Call:
    """Lorenz's rings of 40 variables, by the midpoint method, with each step's mean."""

    def tendency(ring: Array) -> Array:
        return jnp.roll(ring, 1) * (jnp.roll(ring, -1) - jnp.roll(ring, 2)) - ring + 8

    def advance(ring: Array, _: None, dt: float = 2e-3) -> tuple[Array, Array]:
        return ring + dt * tendency(ring + dt / 2 * tendency(ring)), ring.mean()

    def forecast(ring: Array) -> Any:
        return variant.scan(advance, ring, length=variant.steps(500))

    return Call(jax.vmap(forecast), [8 + normal(variant.rows(2048), variant.width(40))])


def monte_carlo(variant: Variant) -> Call:
    """The price of an Asian call under Heston's model, and its derivatives by three parameters."""
    paths, days = variant.rows(65536), variant.steps(252)

    def value(model: dict[str, Array], key: Array) -> Array:
        def trade(state: Any, key: Array) -> tuple[Any, None]:
            log_price, variance, running_sum = state
            shock, other = random.normal(key, (2, paths))
            deviation = jnp.sqrt(jnp.maximum(variance, 1e-6) / days)
            log_price += (0.03 - variance / 2) / days + deviation * shock
            pull = 2 * (model["long_run"] - variance) / days
            variance += pull + model["vol_of_vol"] * deviation * (0.7 * other - 0.7 * shock)
            return (log_price, variance, running_sum + jnp.exp(log_price)), None

        today = [jnp.full(paths, x) for x in (jnp.log(model["price"]), 0.04, 0.0)]
        (*_, running_sum), _ = variant.scan(trade, tuple(today), random.split(key, days))
        return jnp.maximum(running_sum / days - 1, 0).mean()

    model = {"price": 1.0, "long_run": 0.04, "vol_of_vol": 0.2}
    return Call(jax.value_and_grad(value), [jax.tree.map(jnp.float32, model), random.key(0)])


def kalman(variant: Variant) -> Call:
    """The log likelihoods of many series, under one model with four hidden states."""
    transition, emission = 0.9 * jnp.eye(4) + normal(4, 4, scale=0.03), normal(4)

    def observe(belief: Any, seen: Array) -> tuple[Any, Array]:
        mean = transition @ belief[0]
        covariance = transition @ belief[1] @ transition.T + 0.1 * jnp.eye(4)
        error, spread = seen - emission @ mean, emission @ covariance @ emission + 1
        gain = covariance @ emission / spread
        belief = mean + gain * error, covariance - spread * jnp.outer(gain, gain)
        return belief, -(jnp.log(spread) + error**2 / spread) / 2

    def log_likelihood(series: Array) -> Array:
        prior = jnp.zeros(4), jnp.eye(4) + 0 * series[0]
        return variant.scan(observe, prior, series)[1].sum()

    return Call(jax.vmap(log_likelihood), [normal(variant.rows(4096), variant.steps(500))])


def chains(variant: Variant) -> Call:
    """The posterior mean of a hierarchical model of eight groups, by Hamiltonian Monte Carlo."""
    observed, noise = normal(8, scale=10), 10 + jnp.abs(normal(8, scale=4))

    def potential(position: Array) -> Array:
        centre, log_scale, offsets = position[0], position[1], position[2:]
        residuals = (observed - centre - jnp.exp(log_scale) * offsets) / noise
        return (centre**2 / 25 + (position[1:] ** 2).sum() + (residuals**2).sum()) / 2

    def leap(point: Any, _: None) -> tuple[Any, None]:
        position, momentum = point
        momentum -= 0.1 * jax.grad(potential)(position)
        position += 0.2 * momentum
        return (position, momentum - 0.1 * jax.grad(potential)(position)), None

    def hamiltonian(position: Array, momentum: Array) -> Array:
        return potential(position) + momentum @ momentum / 2

    def transition(position: Array, key: Array) -> tuple[Array, Array]:
        for_momentum, for_test = random.split(key)
        start = position, random.normal(for_momentum, position.shape)
        end, _ = variant.scan(leap, start, length=10)
        accepts = jnp.log(random.uniform(for_test)) < hamiltonian(*start) - hamiltonian(*end)
        position = jnp.where(accepts, end[0], position)
        return position, position

    def sample(key: Array) -> Array:
        return lax.scan(transition, jnp.zeros(10), random.split(key, variant.steps(100)))[1]

    keys = random.split(random.key(0), variant.rows(1024))
    return Call(lambda keys: jax.vmap(sample)(keys).mean((0, 1)), [keys])


def policy_search(variant: Variant) -> Call:
    """The mean reward of a population of small networks, each of which drives a pendulum."""
    population = variant.rows(4096)

    def reward(hidden: Array, output: Array, key: Array) -> Array:
        def control(state: Any, key: Array) -> tuple[Any, Array]:
            angle, velocity = state
            reading = jnp.array([jnp.cos(angle), jnp.sin(angle), velocity / 8])
            reading += 0.01 * random.normal(key, (3,))
            torque = 2 * jnp.tanh(jnp.tanh(reading @ hidden) @ output)
            velocity = jnp.clip(velocity + (15 * jnp.sin(angle) + 3 * torque) * 0.05, -8, 8)
            return (angle + velocity * 0.05, velocity), jnp.cos(angle) - 0.01 * velocity**2

        hanging = jnp.float32(3), jnp.float32(0)
        return variant.scan(control, hanging, random.split(key, variant.steps(200)))[1].mean()

    weights = [normal(population, *shape, scale=0.1) for shape in ((3, 16), (16,))]
    keys = random.split(random.key(0), population)
    return Call(lambda *members: jax.vmap(reward)(*members).mean(), [*weights, keys])


def newton(variant: Variant) -> Call:
    """Kepler's equation for many orbits, by Newton's method until each has converged."""

    def solve(mean_anomaly: Array, eccentricity: Array) -> Array:
        def correct(state: Any) -> Any:
            guess, _, tries = state
            residual = guess - eccentricity * jnp.sin(guess) - mean_anomaly
            correction = residual / (1 - eccentricity * jnp.cos(guess))
            return guess - correction, correction, tries + 1

        def goes_on(state: Any) -> Array:
            return (jnp.abs(state[1]) > 1e-5) & (state[2] < 50)

        return lax.while_loop(goes_on, correct, (jnp.pi + 0 * mean_anomaly, 1.0, 0))[0]

    orbits = variant.rows(262144)
    eccentricities = jnp.asarray(np.random.default_rng(0).uniform(0, 0.95, orbits), np.float32)
    return Call(jax.vmap(solve), [jnp.linspace(0.1, 6, orbits), eccentricities])
