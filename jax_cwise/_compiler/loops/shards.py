"""On a mesh, each device runs the rows that it has."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from jax_cwise._compiler.ir.graph import Value, reachable
from jax_cwise._compiler.ir.setting import Axes, Setting
from jax_cwise._compiler.loops import rules
from jax_cwise._compiler.loops.border import Border
from jax_cwise._compiler.loops.grid import Axis, Rows
from jax_cwise._compiler.loops.plan import Obstacle, Refusal, loop_p
from jax_cwise._compiler.loops.rows import Place, labelled_places
from jax_cwise._compiler.loops.surroundings import Surroundings
from jax_cwise._core import sharding


def split_rows(rows: Rows, border: Border, setting: Setting) -> Rows:
    """Any split gives the right values. This one is the arrays' own, so that none has to move."""
    if setting.on_unknown_mesh or any(sharding.owes_a_sum(x.aval) for x in rows.axes):
        raise Refusal(Obstacle.UNKNOWN_SHARDING)
    if setting.mesh is None:
        return rows

    splits = [(x, _as_axes(sharding.spec_of(x.aval))) for x in rows.axes]
    guesses = {
        x: [() if i is None else _guess((port.array, i), border.surroundings) for i in port.view]
        for x, port in (border.operands.items() if setting.has_auto_axes else ())
    }
    splits += [(x, tuple(names or () for names in own)) for x, own in guesses.items()]

    mesh_axes: dict[Axis, tuple[Any, ...]] = {}
    for x, split in splits:
        for axis, names in zip(rows.axes[x], split, strict=False):
            if names and (axis is None or mesh_axes.setdefault(axis, names) != names):
                raise Refusal(Obstacle.SPLITS_A_ROW)
    if not mesh_axes and any(None in own for own in guesses.values()):
        raise Refusal(Obstacle.UNKNOWN_SHARDING)

    def names_on(axes: Iterable[Axis | None]) -> list[Any]:
        return [name for axis in filter(None, axes) for name in mesh_axes.get(axis, ())]

    # A result would have to be gathered, if its type lacks an Explicit axis that splits its rows.
    for x in border.results:
        explicit = set(names_on(rows.axes[x])).intersection(setting.mesh.explicit_axes)
        if not explicit.issubset(sharding.mesh_axes(sharding.spec_of(x.aval))):
            raise Refusal(Obstacle.SPLITS_A_ROW)

    shards = {
        x: math.prod(setting.mesh.shape[name] for name in own) for x, own in mesh_axes.items()
    }
    for spanned in map(rows.spanned_by, rows.axes):
        used = names_on(spanned)
        is_uneven = any(axis.size % shards.get(axis, 1) for axis in spanned)
        if is_uneven or len(set(used)) < len(used):
            raise Refusal(Obstacle.SPLITS_A_ROW)
    return dataclasses.replace(rows, shards=shards, mesh_axes=mesh_axes)


def _as_axes(spec: Any) -> Axes:
    return tuple(sharding.mesh_axes([entry]) for entry in spec)


def _guess(place: Place, surroundings: Surroundings) -> tuple[Any, ...] | None:
    """XLA splits an axis as it does the axes that it is made from. None if those are unknown."""

    def sources(place: Place) -> list[Place]:
        maker = surroundings.makers.get(place[0])
        if maker is None or rules.objection_to(maker) or _stated(place[0], surroundings):
            return []
        labels = {own: label for label, own in labelled_places(maker)}
        same = (own for own, label in labels.items() if label == labels[place] is not None)
        return [(x, axis) for x, axis in same if x.shape[axis] != 1]

    stated = ((_stated(x, surroundings), axis) for x, axis in reachable([place], sources))
    found = [own[axis] if axis < len(own) else () for own, axis in stated if own is not None]
    return max(found, key=len, default=None)


def _stated(x: Value, surroundings: Surroundings) -> Axes | None:
    if x in surroundings.arguments:
        spread = surroundings.arguments[x].spread
        return spread and spread.axes
    maker = surroundings.makers.get(x)
    if maker and maker.eqn.primitive is loop_p:
        return maker.eqn.params["plan"].results[maker.outputs.index(x)].split
    if maker and maker.name == "sharding_constraint" and not maker.eqn.params["unconstrained_dims"]:
        spec = getattr(maker.eqn.params["sharding"], "spec", None)
        return None if spec is None else _as_axes(spec)
    return None
