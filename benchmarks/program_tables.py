"""The tables and the chart of whole programs."""

import pathlib
from collections.abc import Callable, Mapping

import targets
from contest import BY_HAND, FRAMEWORK, OURS, PACKED, PLAIN, Figures
from pages import table
from programs import UPDATES
from timing import FLAGGED

Results = Mapping[str, dict[str, Figures]]

_FIGURES = {
    "speed": "speed",
    "busy": "GPU's busy time",
    "first_call": "first call",
    "peak_bytes": "peak memory",
}
_BARS = {OURS: "#2a78b5", PACKED: "#12324d", PLAIN + FLAGGED: "#d9a441"}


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
        "First call, s": lambda own: f"{own.first_call / 1e3:.1f}",
        "Temporary MB": lambda own: f"{own.temporary_bytes / 1e6:.0f}",
    }

    def row(name: str, own: dict[str, Figures]) -> list[str]:
        three = own[PLAIN], own[OURS], own[PACKED]
        return [f"`{name}`", *(" : ".join(map(cell, three)) for cell in columns.values())]

    return table(["Program", *columns], (row(name, own) for name, own in results.items()))


def misses(results: Results) -> str:
    rows = (
        [
            f"`{name}`",
            f"{_FIGURES[miss.figure]}: {miss.contender} over {miss.peer}",
            f"{miss.measured(own):.3f}",
            f"{miss.ratio:.2f}",
        ]
        for name, own in results.items()
        for miss in targets.missed(name, own)
    )
    return table(["Program", "Ratio", "Measured", "Target"], rows)


def draw(results: Results, device: str, file: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    shown = {name: own for name, own in results.items() if name not in UPDATES}
    figure = Figure(figsize=(7.5, 1.2 + 0.42 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for number, (label, color) in enumerate(_BARS.items()):
        rows = {row: own for row, own in enumerate(shown.values()) if label in own}
        ratios = [own[label].speed_against(own[PLAIN]) for own in rows.values()]
        places, lengths = [row + 0.28 * (number - 1) for row in rows], [x - 1 for x in ratios]
        bars = axes.barh(places, lengths, 0.27, left=1, color=color, label=label)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
    axes.set_yticks(range(len(shown)), list(shown))
    axes.minorticks_off()
    axes.set(xlim=(0.45, 11), ylim=(len(shown) - 0.5, -0.5))
    axes.set_xlabel(f"Speed of a whole step relative to {PLAIN}, {device}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(file, dpi=130)
