"""Times jax_cwise beside plain JAX, PyTorch and a copy. docs/performance.md gives the method."""

import argparse
import dataclasses
import datetime
import importlib.metadata
import itertools
import json
import os
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import array_cases
import fuse_cases
import jax
import tree_cases
from case import Case, Result, prepare

BATCH = 8  # Cases that compile side by side.


def gpu_cases() -> Iterator[Case]:
    yield from itertools.chain(array_cases.on_gpu(), tree_cases.on_gpu(), fuse_cases.on_gpu())
    yield from itertools.chain(tree_cases.compile_times(), fuse_cases.first_calls())


def measure(cases: Sequence[Case]) -> Iterator[Result]:
    def in_its_precision(case: Case) -> Any:
        return jax.enable_x64(case.name.endswith("64"))

    for start in range(0, len(cases), BATCH):
        prepared = []
        for case in cases[start : start + BATCH]:
            with in_its_precision(case):
                prepared.append(prepare(case))
        for case in cases[start : start + BATCH]:
            with in_its_precision(case):
                yield prepared.pop(0)()


def describe(result: Result) -> str:
    peers = [
        f"{peer} {result.median(peer):.4g} ({result.ratio(peer):.2f}x"
        + (f", MISSES {result.targets[peer]:.2f})" if peer in result.misses() else ")")
        for peer in result.runs
        if peer != "ours"
    ]
    facts = "".join(f" | {name}: {value}" for name, value in result.facts.items())
    ours = f"{result.median('ours'):.4g} {result.unit}"
    return f"{result.name}: {ours} | {' | '.join(peers)} | spread {result.spread():.0%}{facts}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for case names")
    parser.add_argument("--json", type=pathlib.Path, help="write every run's time to this file")
    options = parser.parse_args()

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too.
    on_gpu = jax.default_backend() == "gpu"
    cases = gpu_cases() if on_gpu else array_cases.on_cpu()
    chosen = [case for case in cases if re.search(options.filter, case.name)]
    if not chosen:
        parser.error(f"no case matches {options.filter!r}")

    setting = {
        "device": jax.devices()[0].device_kind,
        "jax": importlib.metadata.version("jax"),
        "date": str(datetime.date.today()),
    }
    print(*setting.values(), sep=", ")
    results = []
    for result in measure(chosen):
        results.append(result)
        print(f"[{len(results)}/{len(chosen)}] {describe(result)}", flush=True)
        if options.json:
            report = {**setting, "results": [dataclasses.asdict(result) for result in results]}
            options.json.write_text(json.dumps(report))
    print(f"{sum(bool(result.misses()) for result in results)} of {len(results)} miss a target")


if __name__ == "__main__":
    main()
