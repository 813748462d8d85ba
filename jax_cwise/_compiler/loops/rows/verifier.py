"""Checks a loop's rows against its equations, and raises a `Fault` if they do not fit."""

from collections.abc import Hashable

from jax_cwise._compiler.ir.faults import require
from jax_cwise._compiler.ir.graph import Node
from jax_cwise._compiler.loops.nest import labels, structure
from jax_cwise._compiler.loops.rows.layout import Axis, Rows
from jax_cwise._compiler.loops.rows.partial_sums import axes_summed_by


def check_rows(loop: structure.Loop, rows: Rows) -> None:
    dimension_of = {axis: i for i, axes in enumerate(rows.dimensions) for axis in axes}
    for equation in structure.walk(loop):
        by_label: dict[Hashable, tuple[Axis | None, int]] = {}
        for label, (x, i) in labels.labelled_axes(equation):
            found = rows.axes[x][i], x.shape[i]
            require(label is not None or found[0] is None, "no equation mixes rows")
            if label is not None and x.shape[i] != 1:
                first = by_label.setdefault(label, found)
                require(first == found, "matching axes have the same rows")
        if isinstance(equation, Node):
            inherited = map(rows.summed_axes, equation.inputs)
            summed = axes_summed_by(equation, rows.axes).union(*inherited)
            kept = [summed == set(rows.summed_axes(x)) for x in equation.outputs]
        else:
            kept = [{*rows.summed_axes(a)} <= {*rows.summed_axes(b)} for a, b in equation.flows]
        require(all(kept), "no sum over rows is forgotten")
        for x in structure.values_of(equation):
            dimensions = [dimension_of[axis] for axis in rows.varying_axes(x)]
            is_apart = len(set(dimensions)) == len(dimensions)
            require(is_apart, "a value's row axes lie along different dimensions")
