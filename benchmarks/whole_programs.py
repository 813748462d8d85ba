"""Times whole programs under jax.jit and cwise.jit. docs/performance.md gives the method."""

import argparse
import concurrent.futures
import dataclasses
import datetime
import json
import multiprocessing
import os
import pathlib
import re
from collections.abc import Iterator

import jax
import targets
from contest import BY_HAND, FLAGGED, FRAMEWORK, OURS, PACKED, PLAIN, Contest, Figures
from programs import PROGRAMS

_contest: Contest  # That of this worker process.


def _prepare(name: str, tiny: bool) -> str:
    global _contest
    _contest = Contest(name, tiny)
    return jax.devices()[0].device_kind


def _run(seconds: float) -> dict[str, Figures]:
    return _contest.run(seconds)


def describe(name: str, figures: dict[str, Figures]) -> Iterator[str]:
    yield f"{name:18}      ms  speed  spread  busy ms  launches  first call s  temporary MB"
    for label in PLAIN, OURS, PACKED, BY_HAND, PLAIN + FLAGGED, OURS + FLAGGED, FRAMEWORK:
        if own := figures.get(label):
            yield (
                f"  {label:16}{own.wall:8.3f}{own.speed_against(figures[PLAIN]):7.3f}"
                f"{own.spread:8.0%}{own.busy:9.3f}{own.launches:10}{own.first_call / 1e3:14.2f}"
                f"{own.temporary_bytes / 1e6:14.1f}"
            )
    for miss in targets.missed(name, figures):
        yield (
            f"  MISS: {miss.figure} of {miss.contender} over {miss.peer} is "
            f"{miss.measured(figures):.3f}, for a target of {miss.ratio:.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--tiny", action="store_true", help="shrink the programs, for a CPU")
    parser.add_argument("--seconds", type=float, default=12, help="the longest to time a program")
    parser.add_argument("--json", type=pathlib.Path, help="write every figure to this file")
    options = parser.parse_args()
    if not (names := [name for name in PROGRAMS if re.search(options.filter, name)]):
        parser.error(f"no program matches {options.filter!r}; there are {', '.join(PROGRAMS)}")

    # Compiling takes most of the time, so each program has a process, and they all compile at once.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    spawn = multiprocessing.get_context("spawn")
    workers = {name: concurrent.futures.ProcessPoolExecutor(1, spawn) for name in names}
    print(f"Compiling {len(names)} programs.", flush=True)
    prepared = {
        name: worker.submit(_prepare, name, options.tiny) for name, worker in workers.items()
    }
    concurrent.futures.wait(prepared.values())

    results, failed = {}, []
    for name, worker in workers.items():
        try:
            device = prepared[name].result()
            figures = worker.submit(_run, options.seconds).result()
        except Exception as error:  # The other programs have taken minutes to compile.
            print(f"{name} FAILED: {error!r}", flush=True)
            failed.append(name)
            continue
        finally:
            worker.shutdown()
        print(*describe(name, figures), sep="\n", flush=True)
        results[name] = {label: dataclasses.asdict(own) for label, own in figures.items()}
        if options.json:
            setting = {"device": device, "jax": jax.__version__, "date": str(datetime.date.today())}
            options.json.write_text(json.dumps({**setting, "results": results}))
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
