"""Deals the rows out to the devices of a mesh, each of which runs the rows that it holds.

Any split gives the right values. This one is the arrays' own, so that none of them has to move.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

from jax_cwise._compiler.ir.auto_sharding import axes_in
from jax_cwise._compiler.ir.graph import Value
from jax_cwise._compiler.ir.refusal import Obstacle, Refusal
from jax_cwise._compiler.ir.setting import Axes, Setting
from jax_cwise._compiler.loops.rows.layout import Axis, Rows
from jax_cwise._core import sharding


def shard_rows(
    rows: Rows, guesses: Mapping[Value, Axes | None], results: Iterable[Value], setting: Setting
) -> Rows:
    """`guesses` says how the operands lie on Auto axes, with None where that is unknown."""
    if setting.on_unknown_mesh or any(sharding.owes_a_sum(x.aval) for x in rows.axes):
        raise Refusal(Obstacle.UNKNOWN_SHARDING)
    if setting.mesh is None:
        return rows

    in_types = ((x, axes_in(sharding.spec_of(x.aval), 0)) for x in rows.axes)
    mesh_axes: dict[Axis, tuple[Any, ...]] = {}
    for x, split in [*in_types, *guesses.items()]:
        for axis, names in zip(rows.axes[x], split or (), strict=False):
            if names and (axis is None or mesh_axes.setdefault(axis, names) != names):
                raise Refusal(Obstacle.SPLITS_A_ROW)
    if not mesh_axes and None in guesses.values():
        raise Refusal(Obstacle.UNKNOWN_SHARDING)

    def names_on(axes: Iterable[Axis | None]) -> list[Any]:
        return [name for axis in filter(None, axes) for name in mesh_axes.get(axis, ())]

    # A result would have to be gathered, if its type lacks an Explicit axis that splits its rows.
    for x in results:
        explicit = set(names_on(rows.axes[x])).intersection(setting.mesh.explicit_axes)
        if not explicit.issubset(sharding.mesh_axes(sharding.spec_of(x.aval))):
            raise Refusal(Obstacle.SPLITS_A_ROW)

    counts = {x: math.prod(setting.mesh.shape[name] for name in mesh_axes[x]) for x in mesh_axes}
    for axes in map(rows.varying_axes, rows.axes):
        used = names_on(axes)
        if any(axis.size % counts.get(axis, 1) for axis in axes) or len(set(used)) < len(used):
            raise Refusal(Obstacle.SPLITS_A_ROW)
    return dataclasses.replace(rows, shard_counts=counts, mesh_axes=mesh_axes)
