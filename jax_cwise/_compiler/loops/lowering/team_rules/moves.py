"""A team joins arrays by writing them side by side, and splits them by reading windows."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_cwise._compiler.ir.graph import Node
from jax_cwise._compiler.kernel.language import Index, Scalar
from jax_cwise._compiler.loops.lowering import arrays, rules
from jax_cwise._compiler.loops.lowering.arrays import InMemory, RowArray
from jax_cwise._compiler.loops.lowering.team import Team
from jax_cwise._compiler.loops.lowering.team_rules import indexing


def _pieces(whole: InMemory, axis: int, lengths: Sequence[int]) -> list[InMemory]:
    def piece(start: int, length: int) -> InMemory:
        starts = [start * (i == axis) for i in range(len(whole.shape))]
        return whole.window(starts, (*whole.shape[:axis], length, *whole.shape[axis + 1 :]))

    return list(map(piece, np.cumsum([0, *lengths]).tolist(), map(int, lengths)))


def _layers(whole: InMemory, axis: int) -> list[InMemory]:
    others = [i for i in range(len(whole.shape)) if i != axis]
    shape = tuple(whole.shape[i] for i in others)
    return [x.view(others, shape) for x in _pieces(whole, axis, [1] * whole.shape[axis])]


def _join(team: Team, node: Node, *parts: RowArray) -> RowArray:
    whole = team.allocate_shared(*team.type_of_result(node))
    if node.name == "stack":
        places = _layers(whole, node.eqn.params["axis"])
    else:
        axis = node.eqn.params["dimension"]
        places = _pieces(whole, axis, [x.shape[axis] for x in parts])
    for place, part in zip(places, parts, strict=True):
        team.write(place, part)
    return whole


def _split(team: Team, node: Node, x: RowArray) -> list[InMemory]:
    return _pieces(team.in_memory(x), node.eqn.params["axis"], node.eqn.params["sizes"])


def _unstack(team: Team, node: Node, x: RowArray) -> list[InMemory]:
    return _layers(team.in_memory(x), node.eqn.params["axis"])


def _reverse(team: Team, node: Node, x: RowArray) -> RowArray:
    source, axes = team.in_memory(x), node.eqn.params["dimensions"]
    corner = source.window([(size - 1) * (i in axes) for i, size in enumerate(x.shape)], x.shape)
    strides = tuple(-stride if i in axes else stride for i, stride in enumerate(source.strides))
    return dataclasses.replace(corner, strides=strides)


def _pad(team: Team, node: Node, x: RowArray, filler: RowArray) -> RowArray:
    widths, shape = node.eqn.params["padding_config"], team.rows.shape_in_a_row(node.outputs[0])
    if any(low < 0 or high < 0 or between for low, high, between in widths):
        return rules.RULES[node.name](team, node, x, filler)
    background = team.view(filler, [None] * len(shape), shape)
    return indexing.overlay(team, background, x, [int(low) for low, _, _ in widths])


def _iota(team: Team, node: Node) -> RowArray:
    (result,), axis = node.outputs, node.eqn.params["dimension"]

    def element(index: Sequence[Index]) -> Scalar:
        return team.convert(team.global_index(result, index)[axis], team.rows.dtype_of(result))

    shape = team.rows.shape_in_a_row(result)
    return team.tabulate(shape, element) if shape[axis] > 1 else rules.RULES[node.name](team, node)


def _reshape(team: Team, node: Node, x: RowArray) -> RowArray:
    shape = team.rows.shape_in_a_row(node.outputs[0])
    if isinstance(x, InMemory) and x.strides == arrays.contiguous_strides(x.shape):
        return dataclasses.replace(x, shape=shape, strides=arrays.contiguous_strides(shape))
    return rules.RULES[node.name](team, node, x)


RULES: dict[str, Callable[..., Any]] = {
    "concatenate": _join,
    "stack": _join,
    "split": _split,
    "unstack": _unstack,
    "rev": _reverse,
    "pad": _pad,
    "iota": _iota,
    "reshape": _reshape,
}
