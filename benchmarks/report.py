"""Writes the tables and the map into the docs, from the benchmarks' JSON.

Where several files have a program or a case, the last one counts.
"""

import argparse
import collections
import functools
import json
import pathlib
import re
from collections.abc import Callable, Iterable
from typing import Any

import against_peers
import against_stan
import case_tables
import guide_scripts
import library_table
import loop_contest
import loop_tables
import on_a_cpu
import pages
import program_tables
import sweep_map
from case import Result
from contest import Figures
from programs import PROGRAMS

DOCS = pathlib.Path(__file__).parent.parent / "docs"
_OF_PLAIN_NUMBERS = "first_calls", "stan", "scripts"  # The other tables are of `Figures`.


def _setting(stored: Any) -> str:
    return f"Measured on {stored['date']}: {stored['device']}, JAX {stored['jax']}."


def _settings(runs: list[Any], key: str, names: Iterable[str]) -> str:
    """Gives the setting that most of the programs had, and names those that had another."""
    last = {name: _setting(stored) for stored in runs for name in stored[key]}
    programs = collections.defaultdict(list)
    for name in names:
        programs[last[name]].append(f"`{name}`")
    usual, *others = sorted(programs, key=lambda x: -len(programs[x]))
    return " ".join([usual, *(f"{x[:-1]}, for {', '.join(programs[x])}." for x in others)])


def _by_program(runs: list[Any], key: str, order: Iterable[str]) -> dict[str, Any]:
    measured = {name: own for stored in runs for name, own in stored[key].items()}
    return {name: measured[name] for name in order if name in measured}


def _as_figures(stored: dict[str, Any]) -> dict[str, dict[str, Figures]]:
    return {
        name: {label: Figures(**fields) for label, fields in own.items()}
        for name, own in stored.items()
    }


def _section(runs: list[Any], kind: str, suite: str) -> str | None:
    """Returns a section of the page of tables, or None if no run has figures for it."""
    if kind == "libraries":
        return _libraries(runs)
    key, order, write = _tables(suite or "loops")[kind]
    runs = [x for x in runs if isinstance(x.get(key), dict) and x[key].keys() & order]
    if not (measured := _by_program(runs, key, order)):
        return None
    text = write(measured if key in _OF_PLAIN_NUMBERS else _as_figures(measured))
    return f"{_settings(runs, key, measured)}\n\n{text}"


def _libraries(runs: list[Any]) -> str | None:
    versions = {name: x for stored in runs for name, x in stored.get("versions", {}).items()}
    cpu, gpu = (
        _as_figures(_by_program([x for x in runs if key in x], key, library_table.PROGRAMS))
        for key in ("cpu", "loops")
    )
    return library_table.libraries(cpu, gpu, versions) if versions else None


def _tables(suite: str) -> dict[str, tuple[str, Iterable[str], Callable[[Any], str]]]:
    """For each kind of table: its key in the JSON, its programs, and what writes it."""
    return {
        "speeds": ("results", PROGRAMS, program_tables.speeds),
        "costs": ("results", PROGRAMS, program_tables.costs),
        "settings": ("settings", PROGRAMS, program_tables.settings),
        "first_calls": ("first_calls", PROGRAMS, program_tables.first_calls),
        "loop_speeds": ("loops", loop_contest.SUITES[suite], loop_tables.loop_speeds),
        "loop_costs": ("loops", loop_contest.SUITES[suite], loop_tables.loop_costs),
        "peers": ("peers", against_peers.CONTESTS, against_peers.peers),
        "cpu": ("cpu", on_a_cpu.SUITES[suite], on_a_cpu.speeds),
        "cpu_peers": ("cpu_peers", against_peers.ON_A_CPU, against_peers.peers),
        "stan": ("stan", against_stan.MODELS, against_stan.table),
        "scripts": ("scripts", guide_scripts.SCRIPTS, guide_scripts.table),
    }


def _report_cases(runs: list[Any], docs: pathlib.Path) -> None:
    results = {own["name"]: Result(**own) for stored in runs for own in stored["results"]}
    settings = {own["name"]: _setting(stored) for stored in runs for own in stored["results"]}

    def section(kind: str, pattern: str) -> str | None:
        if not (names := [name for name in results if re.search(pattern, name)]):
            return None
        if kind == "setting":
            return " ".join(dict.fromkeys(settings[name] for name in names))
        return getattr(case_tables, kind)([results[name] for name in names])

    pages.rewrite(docs / "performance-of-ops.md", section)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=pathlib.Path, nargs="+", help="what --json wrote")
    parser.add_argument("--docs", type=pathlib.Path, default=DOCS, help="the folder to write in")
    options = parser.parse_args()
    runs = [json.loads(file.read_text()) for file in options.json]
    if (page := options.docs / "tables.md").exists():
        pages.rewrite(page, functools.partial(_section, runs))
    for stored in (stored for stored in runs if "sweep" in stored):
        name = "sweep-cpu.png" if stored["sweep_is_for_a_cpu"] else "sweep.png"
        sweep_map.draw(stored["sweep"], _setting(stored), options.docs / name)
    if of_cases := [stored for stored in runs if isinstance(stored.get("results"), list)]:
        _report_cases(of_cases, options.docs)


if __name__ == "__main__":
    main()
