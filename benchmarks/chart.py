"""The README's chart: a choice of cases, with the losses beside the wins."""

import pathlib
from collections.abc import Sequence

from case import Result

SHOWN = {
    "tree/norm/LoRA/float32": "tree.norm, LoRA",
    "tree/norm/ResNet-50/float32": "tree.norm, ResNet-50",
    "tree/norm/GPT-2/float32": "tree.norm, GPT-2",
    "fuse/clip + Adam/LoRA/float32": "fuse(clip + Adam), LoRA",
    "fuse/clip + Adam/ResNet-50/float32": "fuse(clip + Adam), ResNet-50",
    "fuse/clip + Adam/GPT-2/float32": "fuse(clip + Adam), GPT-2",
    "tree/select, 1% of rows, one reset state/environment": "tree.select, 1% of rows reset",
    "large/clip/int8": "clip, int8",
    "select/rows of 1 KB/float32": "select, rows of 1 KB",
    "large/clip/float32": "clip, float32",
    "chain/tanh(clip(2x + 1))/float32": "clip inside tanh(clip(2x + 1))",
}


def draw(results: Sequence[Result], device: str, file: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    by_name = {result.name: result for result in results}
    shown = {label: by_name[name] for name, label in SHOWN.items() if name in by_name}
    # After our own runs come those of the usual way to write it.
    ratios = [result.ratio(list(result.runs)[1]) for result in shown.values()]

    figure = Figure(figsize=(7.5, 1 + 0.3 * len(shown)), layout="constrained")
    axes = figure.subplots()
    colors = ["#2a78b5" if ratio >= 0.95 else "#c8553d" for ratio in ratios]
    bars = axes.barh(list(shown), [ratio - 1 for ratio in ratios], left=1, color=colors)
    axes.bar_label(bars, [f"{ratio:#.3g}x" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks([0.25, 0.5, 1, 2, 4, 8, 16], ["0.25", "0.5", "1", "2", "4", "8", "16"])
    axes.minorticks_off()
    axes.set(xlim=(0.2, 32), xlabel=f"Speed relative to the usual jitted JAX, {device}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=130)
