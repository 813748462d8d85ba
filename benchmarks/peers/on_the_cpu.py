"""Loops with few rows, beside `jax.jit` on the host's CPU."""

import jax
from programs import recurrences, simulations
from programs.variants import Call, Variant

from peers.runners import Runner, in_jax, of_a_jit

CPU = "JAX on the CPU"


def _beside_the_cpu(call: Call) -> dict[str, Runner]:
    arguments = jax.device_put(call.arguments, jax.devices("cpu")[0])
    return {**in_jax(call), CPU: of_a_jit(jax.jit(call.function), *arguments)}


def one_series() -> dict[str, Runner]:
    return _beside_the_cpu(recurrences.one_series(Variant()))


def few_rows(rows: int) -> dict[str, Runner]:
    function, (rhos,) = simulations.ensemble(Variant())
    return _beside_the_cpu(Call(function, [rhos[-rows:]]))
