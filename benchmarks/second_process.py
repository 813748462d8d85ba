"""Times a new process's first call, with JAX's persistent cache filled by an earlier process."""

import argparse
import concurrent.futures
import multiprocessing
import tempfile
import time

import jax
import loop_contest
from contenders import OURS, PLAIN
from pages import table
from programs import PROGRAMS
from programs.variants import Variant

import jax_cwise as cwise

NAMES = "ensemble", "adaptive-ensemble", "equinox"


def _first_call(name: str, label: str, folder: str, is_tiny: bool) -> float:
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jit = cwise.jit if label == OURS else jax.jit
    if name in PROGRAMS:
        program = PROGRAMS[name](is_tiny)
        jitted = jit(program.make_step(lambda f: f), donate_argnums=0)
        arguments = [program.state, program.batch]
    else:
        function, given = loop_contest.PROGRAMS[name].build(Variant(is_tiny))
        jitted, arguments = jit(function), list(given)
    jax.block_until_ready(arguments)
    start = time.perf_counter()
    jax.block_until_ready(jitted(*arguments))
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help="whole programs, or those of loops")
    parser.add_argument("--tiny", action="store_true", help="shrink the programs, for a CPU")
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")

    def row(name: str) -> list[str]:
        def in_a_new_process(label: str) -> float:
            with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
                return pool.submit(_first_call, name, label, folder, options.tiny).result()

        with tempfile.TemporaryDirectory() as folder:
            seconds = [in_a_new_process(label) for label in (PLAIN, OURS) * 2]
        return [f"`{name}`", *(f"{x:.2f}" for x in seconds[2:])]

    print(table(["Program", f"{PLAIN}, s", f"{OURS}, s"], map(row, options.names)))


if __name__ == "__main__":
    main()
