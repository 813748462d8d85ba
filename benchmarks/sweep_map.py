"""The sweep's speeds as a picture: a grid of rows by steps, for each body and size of state."""

import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np


def draw(cells: Sequence[Sequence[Any]], caption: str, file: pathlib.Path) -> None:
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    bodies, states, rows, steps = (list(dict.fromkeys(x[i] for x in cells)) for i in range(4))
    figure = Figure(figsize=(2.3 * len(states) + 0.8, 2.3 * len(bodies)), layout="constrained")
    panels = figure.subplots(len(bodies), len(states), sharex=True, sharey=True, squeeze=False)
    speeds = np.full((*panels.shape, len(rows), len(steps)), np.nan)
    for body, state, own_rows, own_steps, speed in cells:
        panel = bodies.index(body), states.index(state)
        y, x = rows.index(own_rows), steps.index(own_steps)
        speeds[*panel, y, x] = speed or 1
        text = "=" if speed is None else f"{speed:.{2 if speed < 1.5 else int(speed < 10)}f}"
        color = "white" if (speed or 1) > 30 else "black"
        panels[panel].text(x, y, text, ha="center", va="center", fontsize=9, color=color)
    for (i, j), axes in np.ndenumerate(panels):
        axes.imshow(speeds[i, j], cmap="Blues", norm=LogNorm(0.5, 500), aspect="auto")
        axes.set_title(f"{bodies[i]}, a state of {states[j]:,}", fontsize="medium")
        axes.set_xticks(range(len(steps)), [f"{x:,}" for x in steps], fontsize=8)
        axes.set_yticks(range(len(rows)), [f"{x:,}" for x in rows], fontsize=8)
    figure.supylabel("Rows", fontsize="medium")
    figure.supxlabel(f"Steps. {caption}", fontsize="medium")
    figure.savefig(file, dpi=100)
