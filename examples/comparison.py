"""What the examples share: running a program with and without jax_cwise."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import jax


def time_both(programs: Mapping[str, Callable[[], Any]], steps: int) -> list[Any]:
    """Prints each program's best time per step, and returns what each computes."""
    print(f"On {jax.devices()[0].device_kind}:")
    results = [jax.block_until_ready(program()) for program in programs.values()]  # Compiles.
    for name, program in programs.items():
        times = []
        for _ in range(3):
            start = time.perf_counter()
            jax.block_until_ready(program())
            times.append(time.perf_counter() - start)
        print(f"  {name}: {min(times) / steps * 1e6:.0f} us per step")
    return results
