"""The tables and the chart of updates, trees and ops."""

import pathlib
from collections.abc import Sequence

import chart
from case import Result
from pages import table
from timing import FLAGGED


def listing(results: Sequence[Result]) -> str:
    """A row for each case."""

    def row(result: Result) -> dict[str, str]:
        first, *others = result.peers or [""]
        flagged = first + FLAGGED
        return {
            "Case": ", ".join(result.name.split("/")[1:]),
            f"Ours, {result.unit}": _amount(result, "ours"),
            "Plain JAX": _against(result, first),
            "With the flag": _against(result, flagged),
            "Others": ", ".join(f"{x} {_against(result, x)}" for x in others if x != flagged),
            "Spread": f"{result.spread():.0%}" if len(result.runs["ours"]) > 1 else "",
            **{name.capitalize(): " : ".join(map(str, x)) for name, x in result.facts.items()},
        }

    rows = list(map(row, results))
    header = [title for title in max(rows, key=len) if any(own.get(title) for own in rows)]
    return table(header, ([own.get(title, "") for title in header] for own in rows))


def grid(results: Sequence[Result]) -> str:
    """For cases named group/row/column. A cell has our time, and our speed against each peer."""
    cells = {tuple(result.name.split("/")[1:]): result for result in results}
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    peers = max((result.peers for result in results), key=len)

    def cell(row: str, column: str) -> str:
        if (result := cells.get((row, column))) is None:
            return ""
        ratios = " / ".join(_against(result, peer) or "-" for peer in peers)
        return f"{_amount(result, 'ours')}: {ratios}"

    lines = ([f"`{row}`", *(cell(row, column) for column in columns)] for row in rows)
    spread = max(result.spread() for result in results)
    unit, against = results[0].unit, " / ".join(peers)
    if unit == "MB":
        key = f"A cell has our MB, and then those of {against}."
    else:
        key = f"A cell has our time in {unit}, and then our speed against {against}."
    key += f" Spreads reach {spread:.0%}." if spread else ""
    return f"{key}\n\n{table(['Case', *columns], lines)}"


def draw(results: Sequence[Result], device: str, file: pathlib.Path) -> None:
    """A bar for each case that is timed against plain JAX, which is the first peer."""
    timed = [result for result in results if result.peers and result.unit != "MB"]
    rows = {result.name: {"ours": result.ratio(result.peers[0])} for result in timed}
    chart.draw(rows, f"Speed relative to plain JAX, {device}", file)


def _amount(result: Result, contender: str) -> str:
    amount = result.median(contender)
    return f"{amount:.{0 if amount >= 100 or result.unit == 'MB' else 1}f}"


def _against(result: Result, peer: str) -> str:
    if peer not in result.runs:
        return ""
    return _amount(result, peer) if result.unit == "MB" else f"{result.ratio(peer):.2f}"
