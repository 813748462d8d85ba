"""NUTS on a logistic regression, with a chain in each row."""

from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpyro
from jax import Array, random
from numpyro import distributions

from programs.parts import normal
from programs.variants import Call, Variant


def _observations(variant: Variant) -> tuple[Array, Array]:
    features = normal(variant.width(500), variant.width(25))
    scores = features @ normal(features.shape[1], scale=0.3)
    return features, (scores + normal(len(scores), scale=1.7) > 0).astype(jnp.float32)


def _summary(draws: Array) -> Array:
    """Rounding sends two runs of a chain apart, so only their statistics can agree."""
    return 1 + draws.mean((0, 1))


def blackjax_nuts(variant: Variant) -> Call:
    """25 coefficients and 500 observations, with a step size that has been tuned."""
    features, labels = _observations(variant)

    def log_density(coefficients: Array) -> Array:
        logits = features @ coefficients
        return (labels * logits - jax.nn.softplus(logits)).sum() - (coefficients**2).sum() / 2

    start = jnp.zeros(features.shape[1])
    sampler = blackjax.nuts(log_density, step_size=0.05, inverse_mass_matrix=jnp.ones_like(start))

    def draw(state: Any, key: Array) -> tuple[Any, Array]:
        state, _ = sampler.step(key, state)
        return state, state.position

    def chain(key: Array) -> Array:
        return variant.scan(draw, sampler.init(start), random.split(key, variant.steps(50)))[1]

    keys = random.split(random.key(0), variant.rows(256))
    return Call(lambda keys: _summary(jax.vmap(chain)(keys)), [keys])


def numpyro_nuts(variant: Variant) -> Call:
    """The same model, with NumPyro's warm-up."""
    features, labels = _observations(variant)

    def model() -> None:
        prior = distributions.Normal().expand([features.shape[1]])
        coefficients = numpyro.sample("coefficients", prior)
        likelihood = distributions.Bernoulli(logits=features @ coefficients)
        numpyro.sample("labels", likelihood, obs=labels)

    def chain(key: Array) -> Array:
        draws = variant.steps(50)
        sampler = numpyro.infer.NUTS(model)
        run = numpyro.infer.MCMC(sampler, num_warmup=draws, num_samples=draws, progress_bar=False)
        run.run(key)
        return run.get_samples()["coefficients"]

    keys = random.split(random.key(0), variant.rows(256))
    return Call(lambda keys: _summary(jax.vmap(chain)(keys)), [keys])
