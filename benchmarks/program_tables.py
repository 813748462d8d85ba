"""The tables of whole programs."""

import itertools
from collections.abc import Callable, Mapping

from contenders import BY_HAND, FRAMEWORK, OURS, PACKED, PLAIN, SETTINGS, with_setting
from contest import Figures
from first_calls import LABELS, Seconds
from pages import table

Results = Mapping[str, dict[str, Figures]]


def speeds(results: Results) -> str:
    labels = [OURS, PACKED, BY_HAND]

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
    header = ["Program", f"{PLAIN}, ms", *labels, "Spread"]
    return table(header, rows) + "".join(notes)


def settings(results: Results) -> str:
    """Those of the programs that have loops."""

    def row(name: str, own: dict[str, Figures]) -> list[str]:
        def speed(label: str, setting: str) -> float:
            return own.get(with_setting(label, setting), own[PLAIN]).speed_against(own[PLAIN])

        return [f"`{name}`", *(f"{speed(PLAIN, x):.2f} : {speed(OURS, x):.2f}" for x in SETTINGS)]

    tried = {with_setting(OURS, x) for x in SETTINGS}
    rows = (row(name, own) for name, own in results.items() if tried <= own.keys())
    return table(["Program", *SETTINGS], rows)


def costs(results: Results) -> str:
    columns: dict[str, Callable[[Figures], str]] = {
        "GPU busy, ms": lambda own: f"{own.busy:.2f}" if own.launches else "?",
        "Launches": lambda own: str(own.launches or "?"),
        "Temporary MB": lambda own: f"{own.temporary_bytes / 1e6:.0f}",
    }

    def row(name: str, own: dict[str, Figures]) -> list[str]:
        three = own[PLAIN], own[OURS], own[PACKED]
        return [f"`{name}`", *(" : ".join(map(cell, three)) for cell in columns.values())]

    rows = (row(name, own) for name, own in results.items() if PACKED in own)
    return table(["Program", *columns], rows)


def first_calls(results: Mapping[str, Seconds]) -> str:
    pairs = list(itertools.pairwise(LABELS))

    def row(name: str) -> list[str]:
        own = results[name]
        figures = [*(own[x] for x in LABELS), *(own[later] / own[first] for first, later in pairs)]
        return [f"`{name}`", *(f"{x:.2f}" for x in figures)]

    ratios = [f"{contender} over {peer}" for peer, contender in pairs]
    return table(["Program", *(f"{label}, s" for label in LABELS), *ratios], map(row, results))
