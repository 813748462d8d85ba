"""One posterior at a time, by NumPyro and BlackJAX."""

import functools
import itertools
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpyro
from jax import Array, random
from numpyro import distributions, infer

from programs import parts
from programs.parts import Program, normal, repeated


def _regression(tiny: bool) -> tuple[list[int], tuple[Array, Array]]:
    rows, width = (8, 4) if tiny else (512, 64)
    x = normal(rows, 16)
    return [16, width, width, 1], (x, jnp.sin(x[:, 0]))


def variational_network(tiny: bool) -> Program:
    """Steps of SVI on a network of three layers, whose weights have learnt prior scales."""
    widths, data = _regression(tiny)

    def model(x: Array, y: Array) -> None:
        layers = []
        for i, shape in enumerate(itertools.pairwise(widths)):
            scale = numpyro.sample(f"scale{i}", distributions.HalfNormal(1.0))
            weights = distributions.Normal(0, scale).expand(shape).to_event(2)
            biases = distributions.Normal().expand(shape[1:]).to_event(1)
            layers.append(
                {"w": numpyro.sample(f"w{i}", weights), "b": numpyro.sample(f"b{i}", biases)}
            )
        noise = numpyro.sample("noise", distributions.HalfNormal(1.0))
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", distributions.Normal(parts.mlp(layers, x)[:, 0], noise), obs=y)

    guide = infer.autoguide.AutoNormal(model)
    svi = infer.SVI(model, guide, numpyro.optim.ClippedAdam(1e-3), infer.Trace_ELBO())
    program = Program(
        lambda _: lambda state, data: svi.update(state, *data), svi.init(random.key(0), *data), data
    )
    return repeated(program, 2 if tiny else 50)


def _from_the_start(draws: Program) -> Program:
    """Rounding sends two runs of a chain apart, so each call starts where the last one did."""

    def step(state: Any, data: Any) -> tuple[Any, Array]:
        return state, draws.make_step(lambda f: f)(state, data)[1]

    return draws._replace(make_step=lambda _: step)


def hierarchical_chain(tiny: bool) -> Program:
    """NUTS on a regression with an intercept and a slope for each group."""
    rows, groups = (16, 3) if tiny else (20_000, 200)
    data = parts.labels(groups, rows), normal(rows), normal(rows)

    def model(group: Array, x: Array, y: Array) -> None:
        effects = []
        for name in "intercept", "slope":
            mean = numpyro.sample(f"{name} mean", distributions.Normal())
            spread = numpyro.sample(f"{name} spread", distributions.HalfNormal(1.0))
            with numpyro.plate("groups", groups):
                effects.append(numpyro.sample(name, distributions.Normal(mean, spread))[group])
        noise = numpyro.sample("noise", distributions.HalfNormal(1.0))
        numpyro.sample("y", distributions.Normal(effects[0] + effects[1] * x, noise), obs=y)

    fixed = {"adapt_step_size": False, "adapt_mass_matrix": False}
    sampler = infer.NUTS(model, step_size=1e-5, max_tree_depth=5, **fixed)

    def draw(state: Any, data: Any) -> tuple[Any, Array]:
        state = sampler.sample(state, data, {})
        return state, state.potential_energy

    start = jax.tree.map(jnp.asarray, sampler.init(random.key(0), 0, None, data, {}))
    return _from_the_start(repeated(Program(lambda _: draw, start, data), 2))


def _log_density(layers: Any, data: Any) -> Array:
    misfit = ((parts.mlp(layers, data[0])[:, 0] - data[1]) ** 2).sum()
    return -(misfit + sum((x**2).sum() for x in jax.tree.leaves(layers))) / 2


def network_chain(tiny: bool) -> Program:
    """NUTS on the weights of a network."""
    widths, data = _regression(tiny)
    layers = parts.new_mlp(*widths)
    masses = jnp.ones(sum(x.size for x in jax.tree.leaves(layers)))

    def sampler(data: Any) -> Any:
        density = functools.partial(_log_density, data=data)
        return blackjax.nuts(density, 1e-4, masses, max_num_doublings=5)

    def draw(state: Any, data: Any) -> tuple[Any, Array]:
        key, own = random.split(state[1])
        point, _ = sampler(data).step(own, state[0])
        return (point, key), point.logdensity

    start = sampler(data).init(layers), random.key(0)
    return _from_the_start(repeated(Program(lambda _: draw, start, data), 2))


def langevin(tiny: bool) -> Program:
    """Stochastic gradient Langevin dynamics on the same network."""
    widths, data = _regression(tiny)
    sampler = blackjax.sgld(jax.grad(_log_density))

    def draw(state: Any, data: Any) -> tuple[Any, Array]:
        key, for_rows, for_noise = random.split(state[1], 3)
        rows = random.randint(for_rows, [len(data[0]) // 4], 0, len(data[0]))
        layers = sampler.step(for_noise, state[0], (data[0][rows], data[1][rows]), 1e-5)
        return (layers, key), (layers[0]["w"] ** 2).sum()

    start = parts.new_mlp(*widths), random.key(0)
    return repeated(Program(lambda _: draw, start, data), 2 if tiny else 50)
