"""What packing gains on a CPU, where a step costs mostly the host's time for each buffer."""

import argparse
import time
from typing import Any

import jax
import jax.numpy as jnp
import timing
from models import ADAM, adam, packed_adam
from pages import table

import jax_cwise as cwise

CALLS = 200


def _microseconds(step: Any, state: Any, *others: Any, runs: int) -> float:
    """The quickest run of calls, each of which donates its state to the next."""
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        for _ in range(CALLS):
            state = step(state, *others)
        jax.block_until_ready(state)
        times.append((time.perf_counter() - start) / CALLS * 1e6)
    return min(times)


def _adam_on(size: int, runs: int) -> list[str]:
    params, grads = ([jnp.ones(size) for _ in range(100)] for _ in range(2))
    unpacked = (params, ADAM.init(params)), grads
    packed = [cwise.pack(x) for x in unpacked]
    calls, first_calls = [], []
    for jit, step, args in (jax.jit, adam, unpacked), (cwise.jit, packed_adam, packed):
        jitted = jit(step, donate_argnums=0)
        first_calls.append(f"{timing.first_call(jitted, args)[0]:.1f}")
        calls.append(f"{_microseconds(jitted, *args, runs=runs):.0f}")
    return [f"{4 * size:,} B", " : ".join(calls), " : ".join(first_calls)]


def _cost_of_the_seal(runs: int) -> float:
    passed_on = jax.jit(lambda state: state, donate_argnums=0)
    sealed = cwise.pack([jnp.ones(2), jnp.ones(3)])
    _, *bare = jax.tree.leaves(cwise.pack(sealed.unpack()))
    return _microseconds(passed_on, sealed, runs=runs) - _microseconds(passed_on, bare, runs=runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[16, 128, 1024], help="of a leaf")
    parser.add_argument("--runs", type=int, default=20, help=f"of {CALLS} calls each")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    header = ["Adam on 100 leaves of", "A call, us", "First call, s"]
    print(table(header, (_adam_on(size, options.runs) for size in options.sizes)))
    print(f"The seal costs {_cost_of_the_seal(options.runs):.0f} us a call.")


if __name__ == "__main__":
    main()
