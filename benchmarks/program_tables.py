"""The tables and the chart of whole programs."""

import itertools
import pathlib
from collections.abc import Callable, Mapping

import chart
from contenders import BY_HAND, FRAMEWORK, OURS, PACKED, PLAIN
from contest import Figures
from first_calls import LABELS, Seconds
from pages import table
from programs import UPDATES
from timing import FLAGGED

Results = Mapping[str, dict[str, Figures]]

_CHARTED = OURS, PACKED, PLAIN + FLAGGED


def speeds(results: Results) -> str:
    labels = [OURS, PACKED, BY_HAND, PLAIN + FLAGGED, OURS + FLAGGED]

    def row(name: str, own: dict[str, Figures]) -> list[str]:
        ratios = [f"{own[x].speed_against(own[PLAIN]):.2f}" if x in own else "" for x in labels]
        return [f"`{name}`", f"{own[PLAIN].wall:.2f}", *ratios, f"{own[PLAIN].spread:.0%}"]

    rows = [row(name, own) for name, own in results.items()]
    notes = [
        f"\n\nUnder its framework's own `jit`, `{name}` takes {own[FRAMEWORK].wall:.2f} ms, and "
        f"packed is {own[PACKED].speed_against(own[FRAMEWORK]):.1f} times as fast as that."
        for name, own in results.items()
        if FRAMEWORK in own
    ]
    return table(["Program", f"{PLAIN}, ms", *labels, "Spread"], rows) + "".join(notes)


def costs(results: Results) -> str:
    columns: dict[str, Callable[[Figures], str]] = {
        "GPU busy, ms": lambda own: f"{own.busy:.2f}",
        "Launches": lambda own: str(own.launches),
        "Temporary MB": lambda own: f"{own.temporary_bytes / 1e6:.0f}",
    }

    def row(name: str, own: dict[str, Figures]) -> list[str]:
        three = own[PLAIN], own[OURS], own[PACKED]
        return [f"`{name}`", *(" : ".join(map(cell, three)) for cell in columns.values())]

    return table(["Program", *columns], (row(name, own) for name, own in results.items()))


def first_calls(results: Mapping[str, Seconds]) -> str:
    pairs = list(itertools.pairwise(LABELS))

    def row(name: str) -> list[str]:
        own = results[name]
        figures = [*(own[x] for x in LABELS), *(own[later] / own[first] for first, later in pairs)]
        return [f"`{name}`", *(f"{x:.2f}" for x in figures)]

    ratios = [f"{contender} over {peer}" for peer, contender in pairs]
    return table(["Program", *(f"{label}, s" for label in LABELS), *ratios], map(row, results))


def draw(results: Results, device: str, file: pathlib.Path) -> None:
    def row(own: dict[str, Figures]) -> dict[str, float]:
        return {x: own[x].speed_against(own[PLAIN]) for x in _CHARTED if x in own}

    rows = {name: row(own) for name, own in results.items() if name not in UPDATES}
    chart.draw(rows, f"Speed of a whole step relative to {PLAIN}, {device}", file)
