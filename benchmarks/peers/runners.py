"""A contender of any library, as the clock sees it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from contenders import OURS, PLAIN
from programs.variants import Call

import jax_cwise as cwise


class Runner(NamedTuple):
    run: Callable[[int], Any]  # Makes so many calls, and waits.
    result: Callable[[], Any]  # That of the last call.


def repeating(launch: Callable[[], Any], wait: Callable[[], Any]) -> Callable[[int], None]:
    def run(count: int) -> None:
        for _ in range(count):
            launch()
        wait()

    return run


def of_a_jit(jitted: Any, *arguments: Any) -> Runner:
    last: list[Any] = [None]

    def launch() -> None:
        last[0] = jitted(*arguments)

    wait = repeating(launch, lambda: jax.block_until_ready(last))
    return Runner(wait, lambda: jax.tree.leaves(last)[0])


def in_jax(call: Call) -> dict[str, Runner]:
    jits: dict[str, Any] = {OURS: cwise.jit, PLAIN: jax.jit}
    return {label: of_a_jit(jit(call.function), *call.arguments) for label, jit in jits.items()}
