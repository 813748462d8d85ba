"""Runs many foraging games inside `scan`, and restarts each one as it ends.

A step changes a few cells of each game's maps, and few games end at once. `jnp.where` still
rewrites every map, while `tree.select(..., reuse="y")` moves only the games that restart.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from comparison import time_both
from jax import lax

import jax_cwise as cwise

SIDE, STEPS = 64, 200
MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)], np.int32)


class Game(NamedTuple):
    food: jax.Array
    visits: jax.Array
    position: jax.Array
    energy: jax.Array


def new_game() -> Game:
    food = jax.random.exponential(jax.random.key(0), (SIDE, SIDE))
    return Game(food, jnp.zeros((SIDE, SIDE), jnp.int32), jnp.full(2, SIDE // 2), jnp.float32(20))


def move(game: Game, action: jax.Array) -> Game:
    row, column = position = (game.position + jnp.asarray(MOVES)[action]) % SIDE
    energy = game.energy + game.food[row, column] - 1
    food, visits = game.food.at[row, column].set(0), game.visits.at[row, column].add(1)
    return Game(food, visits, position, energy)


def restart_with_cwise(done: jax.Array, initial: Game, games: Game) -> Game:
    return cwise.tree.select(done, initial, games, reuse="y")


def restart_with_jnp(done: jax.Array, initial: Game, games: Game) -> Game:
    where = jax.vmap(jnp.where, (0, None, 0))
    return jax.tree.map(functools.partial(where, done), initial, games)


@functools.partial(jax.jit, static_argnums=0)
def play(restart: Callable[..., Game], initial: Game, actions: jax.Array) -> tuple[Game, jax.Array]:
    """Returns the games as they stand at the end, and how many ended at each step."""

    def step(games: Game, actions: jax.Array) -> tuple[Game, jax.Array]:
        games = jax.vmap(move)(games, actions)
        done = games.energy <= 0
        return restart(done, initial, games), done.sum()

    return lax.scan(step, jax.vmap(lambda _: initial)(actions[0]), actions)


def main() -> None:
    count = 4096 if jax.default_backend() == "gpu" else 128
    actions = jax.random.randint(jax.random.key(1), (STEPS, count), 0, len(MOVES))
    programs = {"jax_cwise": restart_with_cwise, "plain JAX": restart_with_jnp}
    ours, plain = time_both(
        {name: functools.partial(play, f, new_game(), actions) for name, f in programs.items()},
        STEPS,
    )
    print(f"{count} games, of which {ours[1].mean() / count:.1%} restart at a step")
    assert ours[1].sum() > 0
    jax.tree.map(np.testing.assert_array_equal, ours, plain)
    print("The games match plain JAX's")


if __name__ == "__main__":
    main()
