"""What the programs share."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from models import update_by

Function = Callable[..., Any]
# Applied to an update that takes the parameters and the optimiser's state first.
Wrap = Callable[[Function], Function]


class Program(NamedTuple):
    # make_step(wrap)(state, batch) gives the next state, and a number to check.
    make_step: Callable[[Wrap], Function]
    state: Any
    batch: Any
    packs_batch: bool = False  # Whether one who packs the state would pack the batch too.
    # Gives a step under its framework's own `jit`, and a state for that.
    in_its_framework: Callable[[], tuple[Function, Any]] | None = None


_rng = np.random.default_rng(0)


def reseed() -> None:
    """A program that is built again after this gets the same numbers."""
    _rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


def normal(*shape: int, scale: float = 1) -> Array:
    return jnp.asarray(_rng.standard_normal(shape, np.float32) * np.float32(scale))


def filled(value: float, *shape: int) -> Array:
    return jnp.asarray(np.full(shape, value, np.float32))


def labels(classes: int, *shape: int) -> Array:
    return jnp.asarray(_rng.integers(0, classes, shape, np.int32))


def new_mlp(*widths: int) -> list[dict[str, Array]]:
    pairs = itertools.pairwise(widths)
    return [{"w": normal(m, n, scale=m**-0.5), "b": filled(0, n)} for m, n in pairs]


def mlp(layers: list[dict[str, Array]], x: Array) -> Array:
    *hidden, last = layers
    for layer in hidden:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return x @ last["w"] + last["b"]


def clipped_adamw() -> Any:
    """The usual recipe: clipping, a schedule, and weight decay on matrices alone."""
    rate = optax.warmup_cosine_decay_schedule(1e-5, 3e-4, 100, 10_000)
    adamw = optax.adamw(
        rate, weight_decay=0.1, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
    )
    return optax.chain(optax.clip_by_global_norm(1.0), adamw)


def minimising(loss: Function, params: Any, optimizer: Any, batch: Any) -> Program:
    def make_step(wrap: Wrap) -> Function:
        update = wrap(update_by(optimizer))

        def step(state: Any, batch: Any) -> tuple[Any, Array]:
            value, grads = jax.value_and_grad(loss)(state[0], batch)
            return update(*state, grads), value

        return step

    return Program(make_step, (params, jax.jit(optimizer.init)(params)), batch)


def repeated(program: Program, times: int) -> Program:
    """Several steps on one batch, in a `scan`."""

    def make_step(wrap: Wrap) -> Function:
        step = program.make_step(wrap)

        def steps(state: Any, batch: Any) -> tuple[Any, Array]:
            state, values = lax.scan(lambda state, _: step(state, batch), state, length=times)
            return state, values[-1]

        return steps

    return program._replace(make_step=make_step)
