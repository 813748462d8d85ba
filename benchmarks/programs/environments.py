"""Policies that act in gymnax's environments."""

import itertools
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import optax
from jax import Array, random
from models import update_by

from programs.parts import normal
from programs.variants import Call, Variant

Layers = list[tuple[Array, Array]]


def _layers(sizes: list[int], *members: int) -> Layers:
    return [
        (normal(*members, before, after, scale=before**-0.5), normal(*members, after, scale=0.01))
        for before, after in itertools.pairwise(sizes)
    ]


def _network(layers: Layers, x: Array) -> Array:
    for weights, bias in layers[:-1]:
        x = jnp.tanh(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def rollouts(variant: Variant) -> Call:
    """A generation of an evolution strategy on CartPole. Each member has two layers of 32."""
    environment, settings = gymnax.make("CartPole-v1")
    members, width = variant.rows(4096), variant.width(32)

    def mean_length(policy: Layers, key: Array) -> Array:
        def act(carry: Any, key: Array) -> tuple[Any, Array]:
            seen, state = carry
            action = _network(policy, seen).argmax()
            seen, state, *_ = environment.step(key, state, action, settings)
            return (seen, state), state.time

        first, rest = random.split(key)
        keys = random.split(rest, variant.steps(500))
        return variant.scan(act, environment.reset(first, settings), keys)[1].mean()

    arguments = _layers([4, width, width, 2], members), random.split(random.key(0), members)
    return Call(lambda *args: jax.vmap(mean_length)(*args).mean(), arguments)


def _ppo(variant: Variant, width: int) -> Call:
    environment, settings = gymnax.make("CartPole-v1")
    count, steps, epochs, minibatches = variant.rows(256), variant.steps(128), 4, 4
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2.5e-4, eps=1e-5))

    def judge(params: Any, seen: Array) -> tuple[Array, Array]:
        logits, value = (_network(params[name], seen) for name in ("actor", "critic"))
        return jax.nn.log_softmax(logits), value[..., 0]

    def chosen(log_odds: Array, action: Array) -> Array:
        return jnp.take_along_axis(log_odds, action[..., None], -1)[..., 0]

    def look_back(later: Any, now: Any) -> tuple[Any, Array]:
        (estimate, next_value), (reward, value, goes_on) = later, now
        estimate = reward + 0.99 * goes_on * (next_value + 0.95 * estimate) - value
        return (estimate, value), estimate

    def loss(params: Any, batch: Any) -> Array:
        seen, action, old_log_odds, advantage, target = batch
        log_odds, value = judge(params, seen)
        ratio = jnp.exp(chosen(log_odds, action) - old_log_odds)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
        entropy = -(jnp.exp(log_odds) * log_odds).sum(-1)
        return (0.25 * (value - target) ** 2 - gain - 0.01 * entropy).mean()

    def learn(state: Any, batch: Any) -> tuple[Any, Array]:
        value, grads = jax.value_and_grad(loss)(state[0], batch)
        return update_by(optimizer)(*state, grads), value

    def iteration(params: Any, moments: Any, world: Any, key: Array) -> Any:
        def act(world: Any, key: Array) -> tuple[Any, Any]:
            (seen, state), (for_action, for_step) = world, random.split(key)
            log_odds, value = judge(params, seen)
            action = random.categorical(for_action, log_odds)
            following, state, reward, *ends, _ = jax.vmap(environment.step, (0, 0, 0, None))(
                random.split(for_step, count), state, action, settings
            )
            goes_on = ~jnp.any(jnp.stack(ends), 0)
            return (following, state), (
                seen,
                action,
                chosen(log_odds, action),
                reward,
                value,
                goes_on,
            )

        def epoch(state: Any, key: Array) -> tuple[Any, Array]:
            order = random.permutation(key, steps * count).reshape(minibatches, -1)
            shuffled = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[order], experience)
            return jax.lax.scan(learn, state, shuffled)

        for_acting, for_learning = random.split(key)
        world, (*acts, reward, value, goes_on) = variant.scan(
            act, world, random.split(for_acting, steps)
        )
        last = jnp.zeros(count), judge(params, world[0])[1]
        _, advantage = variant.scan(look_back, last, (reward, value, goes_on), reverse=True)
        experience = *acts, advantage, advantage + value
        state, losses = jax.lax.scan(epoch, (params, moments), random.split(for_learning, epochs))
        return losses.mean(), state, world

    params = {"actor": _layers([4, width, width, 2]), "critic": _layers([4, width, width, 1])}
    world = jax.vmap(environment.reset, (0, None))(random.split(random.key(1), count), settings)
    return Call(iteration, [params, optimizer.init(params), world, random.key(0)])


def ppo_iteration(variant: Variant) -> Call:
    """A rollout in 256 CartPoles, and four epochs on it. Actor and critic have two layers of 64."""
    return _ppo(variant, variant.width(64))


def wide_ppo_iteration(variant: Variant) -> Call:
    """The same with layers of 512, whose products are for cuBLAS."""
    return _ppo(variant, variant.width(512))
