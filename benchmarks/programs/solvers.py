"""Diffrax and Optimistix under `vmap`, called as their tutorials call them."""

from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix
from jax import Array, random

from programs.parts import normal
from programs.variants import Call, Variant, adam_step


def _lorenz_sweep(variant: Variant, **options: Any) -> Call:
    def velocity(t: Any, p: Array, rho: Array) -> Array:
        x, y, z = p[0], p[1], p[2]
        return jnp.array([10 * (y - x), x * (rho - z) - y, x * y - 8 / 3 * z])

    def solve(rho: Array) -> Any:
        return diffrax.diffeqsolve(
            diffrax.ODETerm(velocity),
            diffrax.Tsit5(),
            t0=0.0,
            t1=1.0,
            dt0=1e-3,
            y0=jnp.array([1.0, 0, 0]),
            args=rho,
            stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-5),
            **options,
        ).ys

    return Call(jax.vmap(solve), [jnp.linspace(0, 21, variant.rows(32768))])


def adaptive_ensemble(variant: Variant) -> Call:
    """The Lorenz system at many values of rho, by Tsit5 with adaptive steps."""
    return _lorenz_sweep(variant, throw=False)


def saved_ensemble(variant: Variant) -> Call:
    """The same, saved at 50 times, and raising an error if a solve fails."""
    return _lorenz_sweep(variant, saveat=diffrax.SaveAt(ts=jnp.linspace(0, 1, 50)))


def robertson(variant: Variant) -> Call:
    """Robertson's stiff kinetics at many values of the slow rate, by Kvaerno5.

    It needs float64. In float32, rounding makes a few solves reject step after step.
    """

    def change(t: Any, y: Array, rate: Array) -> Array:
        slow, fast, middle = rate * y[0], 3e7 * y[1] ** 2, 1e4 * y[1] * y[2]
        return jnp.stack([middle - slow, slow - fast - middle, fast])

    def solve(rate: Array) -> Any:
        return diffrax.diffeqsolve(
            diffrax.ODETerm(change),
            diffrax.Kvaerno5(),
            t0=0.0,
            t1=100.0,
            dt0=2e-4,
            y0=jnp.array([1.0, 0, 0]),
            args=rate,
            saveat=diffrax.SaveAt(ts=10.0 ** jnp.arange(-4, 3)),
            stepsize_controller=diffrax.PIDController(rtol=1e-8, atol=1e-8),
        ).ys

    return Call(jax.vmap(solve), [jnp.linspace(0.02, 0.06, variant.rows(4096))])


def sde(variant: Variant) -> Call:
    """Paths of a noisy double well by Heun's method, with a virtual Brownian tree."""
    steps = variant.steps(200)

    def solve(key: Array) -> Any:
        noise = diffrax.VirtualBrownianTree(0.0, 2.0, tol=1e-3, shape=(), key=key)
        terms: Any = diffrax.MultiTerm(
            diffrax.ODETerm(lambda t, y, _: y - y**3),
            diffrax.ControlTerm(lambda t, y, _: 0.5 + 0.1 * y, noise),
        )
        return diffrax.diffeqsolve(terms, diffrax.Heun(), 0.0, 2.0, 2 / steps, y0=1.0).ys

    return Call(jax.vmap(solve), [random.split(random.key(0), variant.rows(8192))])


def neural_ode(variant: Variant) -> Call:
    """A training step of a neural ODE with two hidden layers of 64, by the default adjoint."""
    network = eqx.nn.MLP(2, 2, variant.width(64), 2, jax.nn.softplus, key=random.key(0))
    weights, structure = eqx.partition(network, eqx.is_array)
    times = jnp.linspace(0, 4, 20)

    def loss(weights: Any, paths: Array) -> Array:
        def solve(start: Array) -> Any:
            return diffrax.diffeqsolve(
                diffrax.ODETerm(lambda t, y, _: eqx.combine(weights, structure)(y)),
                diffrax.Tsit5(),
                t0=times[0],
                t1=times[-1],
                dt0=times[1],
                y0=start,
                stepsize_controller=diffrax.PIDController(rtol=1e-3, atol=1e-6),
                saveat=diffrax.SaveAt(ts=times),
            ).ys

        return ((jax.vmap(solve)(paths[:, 0]) - paths) ** 2).mean()

    return adam_step(loss, weights, normal(variant.rows(32), len(times), 2))


def curve_fits(variant: Variant) -> Call:
    """A peak on a slope, fitted to each of many curves of 64 points by Levenberg-Marquardt."""
    x, count = jnp.linspace(-3, 3, 64), variant.rows(4096)

    def model(p: Array) -> Array:
        return p[0] * jnp.exp(-(((x - p[1]) / p[2]) ** 2)) + p[3] * x + p[4]

    def fit(curve: Array) -> Any:
        solver: Any = optimistix.LevenbergMarquardt(rtol=1e-3, atol=1e-3)
        return optimistix.least_squares(lambda p, y: model(p) - y, solver, guess, curve).value

    guess = jnp.array([2.0, 0, 1, 0, 0])
    curves = jax.vmap(model)(guess + normal(count, 5, scale=0.1)) + normal(count, 64, scale=0.02)
    return Call(jax.vmap(fit), [curves])
