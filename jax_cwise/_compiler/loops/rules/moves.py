"""The primitives that only move elements, which costs a thread nothing."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jax_cwise._compiler.ir.graph import Node
from jax_cwise._compiler.loops import arrays
from jax_cwise._compiler.loops.arrays import Array, Stored, View
from jax_cwise._compiler.loops.rules.rule import Labels, Rule, all_but, along, along_param, linear
from jax_cwise._compiler.loops.thread import Thread, dtype_of

_VIEWS = "broadcast_in_dim", "reshape", "squeeze", "transpose"


def view_by(node: Node) -> View | None:
    """That which the node takes of its operand, if that is all that it does."""
    if node.name not in _VIEWS or (node.name == "reshape" and node.eqn.params["dimensions"]):
        return None
    view, source = _kept_axes(node), node.inputs[0].shape
    keeps_all = all(axis in view for axis, size in enumerate(source) if size != 1)
    return view if keeps_all else None


def _kept_axes(node: Node) -> View:
    source, result, params = node.inputs[0].shape, node.outputs[0].shape, node.eqn.params
    if node.name == "transpose":
        found = dict(enumerate(params["permutation"]))
    elif node.name == "broadcast_in_dim":
        found = {to: axis for axis, to in enumerate(params["broadcast_dimensions"])}
    else:  # An axis survives a reshape if as many elements come before it.
        old = {(math.prod(source[:axis]), size): axis for axis, size in enumerate(source)}
        new = {(math.prod(result[:axis]), size): axis for axis, size in enumerate(result)}
        found = {new[place]: old[place] for place in new if place in old}
    return [
        int(found[i]) if i in found and source[found[i]] != 1 else None for i in range(len(result))
    ]


def _labels_of_a_view(node: Node) -> Labels:
    view, is_whole = _kept_axes(node), view_by(node) is not None
    operand = [axis if axis in view else None for axis in range(len(node.inputs[0].shape))]
    result = [("new", i) if axis is None and is_whole else axis for i, axis in enumerate(view)]
    return Labels([operand], [result])


def _view(thread: Thread, node: Node, x: Array) -> Array:
    shape, view = thread.rows.shape_in_a_row(node.outputs[0]), view_by(node)
    return thread.from_own(shape, thread.own(x)) if view is None else thread.viewed(x, view, shape)


def resized_axes(node: Node) -> list[int]:
    sizes = zip(node.inputs[0].shape, node.outputs[0].shape, strict=True)
    return [axis for axis, (before, after) in enumerate(sizes) if before != after]


def _slice(thread: Thread, node: Node, x: Array) -> Array:
    shape, starts = thread.rows.shape_in_a_row(node.outputs[0]), node.eqn.params["start_indices"]
    steps = node.eqn.params["strides"] or [1] * len(shape)
    if not isinstance(x, np.ndarray):
        x = thread.stored(x)
        strides = tuple(int(step) * stride for step, stride in zip(steps, x.strides, strict=True))
        return dataclasses.replace(x.window(starts, shape), strides=strides)
    ranges = zip(starts, shape, steps, strict=True)
    kept: Any = (*(slice(start, start + count * step, step) for start, count, step in ranges), ...)
    return x[kept]


def _padded_axes(node: Node) -> list[int]:
    return [axis for axis, widths in enumerate(node.eqn.params["padding_config"]) if any(widths)]


def _pad(thread: Thread, node: Node, x: Array, filler: Array) -> Array:
    shape = thread.rows.shape_in_a_row(node.outputs[0])
    thread.code.make_room(math.prod(shape))
    result = np.full(shape, thread.held(filler))
    for index, element in np.ndenumerate(thread.held(x)):
        widths = zip(index, node.eqn.params["padding_config"], strict=True)
        place = tuple(low + i * (between + 1) for i, (low, _, between) in widths)
        if all(0 <= i < size for i, size in zip(place, shape, strict=True)):
            result[place] = element
    return result


def _with_an_axis(axis: int, rank: int) -> Sequence[Hashable]:
    return [*range(axis), None, *range(axis, rank)]


def _labels_of_a_stack(node: Node) -> Labels:
    rank = len(node.inputs[0].shape)
    return Labels([range(rank)] * len(node.inputs), [_with_an_axis(node.eqn.params["axis"], rank)])


def _labels_of_an_unstack(node: Node) -> Labels:
    rank = len(node.outputs[0].shape)
    return Labels([_with_an_axis(node.eqn.params["axis"], rank)], [range(rank)] * len(node.outputs))


def _stack(thread: Thread, node: Node, *parts: Array) -> Array:
    return np.stack(list(map(thread.held, parts)), node.eqn.params["axis"])


def _unstack(thread: Thread, node: Node, x: Array) -> list[Array]:
    parts = np.moveaxis(thread.held(x), node.eqn.params["axis"], 0)
    return [parts[i, ...] for i in range(len(parts))]


def _concatenate(thread: Thread, node: Node, *parts: Array) -> Array:
    return np.concatenate(list(map(thread.held, parts)), node.eqn.params["dimension"])


def _split(thread: Thread, node: Node, x: Array) -> list[Array]:
    ends = np.cumsum(node.eqn.params["sizes"])
    return list(np.split(thread.held(x), ends[:-1], node.eqn.params["axis"]))


def _tile(thread: Thread, node: Node, x: Array) -> Array:
    thread.code.make_room(math.prod(thread.rows.shape_in_a_row(node.outputs[0])))
    return np.tile(thread.held(x), node.eqn.params["reps"])


def _reverse(thread: Thread, node: Node, x: Array) -> Array:
    return np.flip(thread.held(x), node.eqn.params["dimensions"])


def _labels_of_a_source(node: Node) -> Labels:
    return Labels([], [all_but((), node.outputs[0])])


def _iota(thread: Thread, node: Node) -> Array:
    (result,), axis = node.outputs, node.eqn.params["dimension"]
    shape = thread.rows.shape_in_a_row(result)
    line = [size if i == axis else 1 for i, size in enumerate(shape)]
    thread.code.make_room(shape[axis])
    positions = arrays.filled(line, lambda index: thread.index_in(result, index)[axis])
    numbers = arrays.mapped(lambda x: thread.convert(x, dtype_of(result)), positions)
    return np.broadcast_to(numbers, shape)


def _empty(thread: Thread, node: Node) -> Array:
    shape = thread.rows.shape_in_a_row(node.outputs[0])
    return Stored(thread.code.literal(0, dtype_of(node.outputs[0])), shape, (0,) * len(shape))


RULES = {
    "broadcast_in_dim": Rule(_labels_of_a_view, _view, linear),
    "reshape": Rule(_labels_of_a_view, _view, linear),
    "squeeze": Rule(_labels_of_a_view, _view, linear),
    "transpose": Rule(_labels_of_a_view, _view, linear),
    "slice": Rule(along(resized_axes), _slice, linear),
    "pad": Rule(along(_padded_axes), _pad, linear),
    "tile": Rule(along(resized_axes), _tile, linear),
    "rev": Rule(along_param("dimensions"), _reverse, linear),
    "concatenate": Rule(along_param("dimension"), _concatenate, linear),
    "split": Rule(along_param("axis"), _split, linear),
    "stack": Rule(_labels_of_a_stack, _stack, linear),
    "unstack": Rule(_labels_of_an_unstack, _unstack, linear),
    "iota": Rule(_labels_of_a_source, _iota),
    "empty": Rule(_labels_of_a_source, _empty),
}
