"""One large problem at a time, each in a loop that ends by a test."""

from collections.abc import Callable
from typing import Any

import diffrax
import jax.numpy as jnp
import lineax
import optimistix
from jax import Array

from programs import parts
from programs.parts import Program, normal


def _solving(solve: Callable[[Any, Any], Array], start: Any, data: Any = None) -> Program:
    return Program(lambda _: lambda start, data: (start, solve(start, data)), start, data)


def heat(tiny: bool) -> Program:
    """Heat spreads over a plate, by Tsit5 with adaptive steps."""

    def flow(t: Any, plate: Array, _: None) -> Array:
        return sum(jnp.roll(plate, by, axis) for by in (-1, 1) for axis in (0, 1)) - 4 * plate

    def solve(plate: Array, _: None) -> Array:
        controller = diffrax.PIDController(rtol=1e-4, atol=1e-4)
        term, solver = diffrax.ODETerm(flow), diffrax.Tsit5()
        solution = diffrax.diffeqsolve(
            term, solver, 0, 10, 0.01, plate, stepsize_controller=controller
        )
        return (solution.ys**2).sum()

    return _solving(solve, normal(*[8 if tiny else 256] * 2))


def conjugate_gradients(tiny: bool) -> Program:
    """The weights of a Gaussian process."""
    points = normal(8 if tiny else 2048, 8)

    def solve(targets: Array, points: Array) -> Array:
        distances = ((points[:, None] - points) ** 2).sum(-1)
        kernel = jnp.exp(-distances / 4) + jnp.eye(len(points))
        operator = lineax.MatrixLinearOperator(kernel, lineax.positive_semidefinite_tag)
        return lineax.linear_solve(operator, targets, lineax.CG(1e-3, 1e-3)).value @ targets

    return _solving(solve, normal(len(points)), points)


def quasi_newton(tiny: bool) -> Program:
    """BFGS fits a small network, for as many steps as it is allowed."""
    x = normal(8 if tiny else 4096, 4)

    def misfit(layers: Any, x: Array) -> Array:
        return 1 + ((parts.mlp(layers, x)[:, 0] - jnp.sin(x[:, 0])) ** 2).mean()

    def solve(layers: Any, x: Array) -> Array:
        solver: Any = optimistix.BFGS(rtol=0, atol=0)
        fit: Any = optimistix.minimise(misfit, solver, layers, x, max_steps=50, throw=False)
        return misfit(fit.value, x)

    return _solving(solve, parts.new_mlp(4, *[4 if tiny else 24] * 2, 1), x)
