"""Times whole programs with loops on this machine's CPU. docs/performance.md gives the method."""

import argparse
import dataclasses
import json
import pathlib
from collections.abc import Mapping
from typing import Any

import contest
import cpu_settings
import jax
import library_table
import loop_contest
import loop_tables
import numpy as np
import pages
import selection
import timing
import workers
from contenders import OURS, PLAIN, estimates_in
from loop_contest import Entry
from programs import parts
from programs.variants import Variant

_ON_A_LAPTOP = (
    "eight-schools eight-schools-4 logistic varying-intercepts one-solve one-gradient "
    "ode-posterior one-filter hidden-states"
)
PROGRAMS = loop_contest.PROGRAMS | {
    name: Entry(f"laptop.{name.replace('-', '_')}", 1, "") for name in _ON_A_LAPTOP.split()
}
# Speeds against `jax.jit` on two cores. Any other program should be no slower than it.
TARGETS: dict[str, float] = {}
TARGETS |= {"ensemble": 22, "kalman": 14, "chains": 15, "policy-search": 10, "weather": 10}
TARGETS |= {"newton": 7, "monte-carlo": 3, "adaptive-ensemble": 20, "saved-ensemble": 16}
TARGETS |= {"robertson": 25, "sde": 18, "curve-fits": 6, "eight-schools": 12, "eight-schools-4": 20}
TARGETS |= {"ode-posterior": 10, "one-solve": 7, "one-gradient": 6, "one-filter": 35}
TARGETS |= {"hidden-states": 5}
TARGETS |= {
    "logistic": 3,
    "varying-intercepts": 4,
    "blackjax-nuts": 6,
    "small-rnn": 3,
    "neural-ode": 1.5,
}
SUITES = loop_contest.SUITES | {"loops": PROGRAMS}
ENTRIES = loop_contest.ENTRIES | PROGRAMS
_HEADER = ["Program", f"{PLAIN}, ms", OURS, "Target", "Estimate", "Best free setting", "Spread"]
_HEADER += ["Temporary MB", "First call, s"]


def measure(name: str, variant: Variant, seconds: float) -> dict[str, contest.Figures]:
    compiled, figures = {}, {}
    for label in PLAIN, OURS:
        parts.reseed()
        function, arguments = ENTRIES[name].build(variant)
        jitted = loop_contest.CONTENDERS[label].jit(function)
        first_call, compiled[label] = timing.first_call(jitted, arguments)
        figures[label] = contest.Figures(*contest.memory_of(compiled[label]), first_call=first_call)

    figures[OURS].estimates = estimates_in(jitted.explain(*arguments))

    def call(label: str, count: int) -> Any:
        for _ in range(count):
            result = compiled[label](*arguments)
        return jax.tree.leaves(jax.block_until_ready(result))[0]

    expected = call(PLAIN, 1)
    if not (error := np.abs(call(OURS, 1) - expected).max() / np.abs(expected).max()) < 0.1:
        raise AssertionError(f"{name}: {OURS} differs from {PLAIN} by {error:.1%}")
    contest.take_turns(call, figures, seconds)
    return figures


def speeds(results: Mapping[str, Mapping[str, contest.Figures]]) -> str:
    return pages.table(_HEADER, map(_row, results, results.values()))


def _row(name: str, figures: Mapping[str, contest.Figures]) -> list[str]:
    """A figure that misses its target is bold."""
    plain, ours = figures[PLAIN], figures[OURS]
    free = {x: plain.wall / own.wall for x, own in figures.items() if x not in (PLAIN, OURS)}
    best = max(free, key=free.__getitem__, default="")
    speed, target = ours.speed_against(plain), TARGETS.get(name, loop_contest.NO_SLOWER)
    memory = " : ".join(f"{x.temporary_bytes / 1e6:.1f}" for x in (plain, ours))
    first_calls = f"{plain.first_call:.1f} : {ours.first_call:.1f}"
    cells = [
        (f"`{name}`", True),
        (f"{plain.wall:.2f}", True),
        (loop_tables.speed_text(speed, target), True),
        (f"{target}", True),
        (loop_tables.estimate_of(ours), True),
        (best and f"{free[best]:.1f}, {best}", speed >= free.get(best, 0)),
        (f"{ours.spread:.0%}", True),
        (memory, ours.temporary_bytes <= plain.temporary_bytes),
        (first_calls, ours.first_call <= 1.2 * plain.first_call + 0.5),
    ]
    return [text if is_met else f"**{text}**" for text, is_met in cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["loops"])
    parser.add_argument("--tiny", action="store_true", help="shrink the programs")
    parser.add_argument("--seconds", type=float, default=1, help="the longest to time a program")
    parser.add_argument("--settings", action="store_true", help="time jax.jit's free settings too")
    parser.add_argument("--json", type=pathlib.Path, help="write every figure to this file")
    given = parser.parse_args()
    known = [name for suite in given.suites for name in SUITES[suite]]
    names = selection.matching(given.filter, known, parser)

    jax.config.update("jax_platforms", "cpu")
    variant, results = Variant(given.tiny, is_for_a_cpu=True), {}
    with_targets = {x: ENTRIES[x] for x in names if x in TARGETS and given.settings}
    free = cpu_settings.times(with_targets, variant)
    for name in names:
        with jax.enable_x64(ENTRIES[name].needs_float64):
            results[name] = measure(name, variant, given.seconds)
        results[name] |= {x: contest.Figures(0, 0, [ms]) for x, ms in free.get(name, {}).items()}
        print(f"[{len(results)}/{len(names)}]", *_row(name, results[name]), sep=" | ", flush=True)
    print(speeds(results))
    if given.json:
        stored = {
            "cpu": results,
            "versions": library_table.versions_for(names),
            **workers.setting(),
        }
        given.json.write_text(json.dumps(stored, default=dataclasses.asdict))


if __name__ == "__main__":
    main()
