"""Reads and writes at traced indices. A table in memory is touched only where they point."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from jax_cwise._compiler.ir.graph import Node, Value
from jax_cwise._compiler.loops import arrays
from jax_cwise._compiler.loops.arrays import Array, Held, Stored
from jax_cwise._compiler.loops.plan import Obstacle, Refusal
from jax_cwise._compiler.loops.program import Scalar
from jax_cwise._compiler.loops.rules.moves import resized_axes
from jax_cwise._compiler.loops.rules.rule import Labels, Linearity, Rule, along, linear_in
from jax_cwise._compiler.loops.thread import Thread
from jax_cwise._core import dtypes

_Mode = lax.GatherScatterMode
COMBINERS = {"scatter": "", **{f"scatter-{x}": x for x in ("add", "sub", "mul", "min", "max")}}
READS, UPDATES = {"dynamic_slice", "gather"}, {"dynamic_update_slice", *COMBINERS}


def start_of(thread: Thread, index: Scalar, last: int) -> int | Scalar:
    if index.literal is not None or last == 0:
        return 0 if index.literal is None else min(max(int(index.literal), 0), last)
    return thread.clamped(index, last)


def starts_of_a_window(
    thread: Thread, table: Array, indices: Sequence[Array], shape: Sequence[int]
) -> list[int | Scalar]:
    limits = zip(indices, table.shape, shape, strict=True)
    return [start_of(thread, thread.held(i).item(), whole - part) for i, whole, part in limits]


def _window(
    thread: Thread, table: Stored, indices: Sequence[Array], shape: Sequence[int]
) -> Stored:
    return table.window(starts_of_a_window(thread, table, indices, shape), shape)


def _to_update(thread: Thread, x: Array) -> Stored:
    return thread.stored(x) if arrays.is_updated_in_place(x) else thread.copied(x)


def _dynamic_slice(thread: Thread, node: Node, x: Array, *indices: Array) -> Array:
    shape = thread.rows.shape_in_a_row(node.outputs[0])
    window = _window(thread, thread.stored(x), indices, shape)
    return thread.in_registers(window) if arrays.is_updated_in_place(x) else window


def _partly_updated_axes(node: Node) -> list[int]:
    sizes = zip(node.inputs[0].shape, node.inputs[1].shape, strict=True)
    return [axis for axis, (whole, part) in enumerate(sizes) if whole != part]


def _dynamic_update(thread: Thread, _: Node, x: Array, update: Array, *indices: Array) -> Array:
    result = _to_update(thread, x)
    thread.write(_window(thread, result, indices, update.shape), update)
    return result


def all_windows_of(node: Node) -> Value:
    return node.outputs[0] if node.name == "gather" else node.inputs[2]


class Windows(NamedTuple):
    """What gathers and scatters have in common. `many` is the array of all the windows."""

    sizes: Sequence[int]  # Of a window, on each of the table's axes.
    indexed: Sequence[int]  # The table's axis for each component of an index.
    batched: dict[int, int]  # For axes of the table, those of the indices that they go with.
    offsets: dict[int, int]  # For axes of the table, those of `many` that run along a window.

    @classmethod
    def of(cls, node: Node) -> "Windows":
        if node.eqn.params["mode"] not in (_Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS):
            raise Refusal(Obstacle.UNKNOWN_PARAMETER, node, "mode")
        numbers, rank = node.eqn.params["dimension_numbers"], len(node.inputs[0].shape)
        along_a_window, collapsed, indexed, in_the_table, in_the_indices = numbers
        spanned = [axis for axis in range(rank) if axis not in (*collapsed, *in_the_table)]
        offsets = dict(zip(spanned, along_a_window, strict=True))
        many = all_windows_of(node).shape
        sizes = [many[offsets[axis]] if axis in offsets else 1 for axis in range(rank)]
        return cls(sizes, indexed, dict(zip(in_the_table, in_the_indices, strict=True)), offsets)

    def axes(self, node: Node) -> tuple[list[int], list[int]]:
        """The table's axis that each axis of the indices, and of `many`, runs along.

        One that only counts windows has a negative number.
        """
        of_the_table = {own: axis for axis, own in self.batched.items()}
        indices = [of_the_table.get(i, ~i) for i in range(len(node.inputs[1].shape) - 1)]
        many = list(indices)
        for axis, position in self.offsets.items():
            many.insert(position, axis)
        return indices, many

    def labels(self, node: Node, mixes_windows: bool) -> list[list[Hashable]]:
        """Those of the table, the indices and `many`."""
        shape, count = node.inputs[0].shape, len(node.inputs[1].shape) - 1
        indices: list[Hashable] = [
            None if mixes_windows and axis not in self.batched.values() else ("index", axis)
            for axis in range(count)
        ]
        whole = {x for x in self.offsets if self.sizes[x] == shape[x] and x not in self.indexed}
        table = [
            indices[self.batched[axis]] if axis in self.batched else axis if axis in whole else None
            for axis in range(len(shape))
        ]
        many = list(indices)
        for axis, position in self.offsets.items():
            many.insert(position, table[axis])
        return [table, [*indices, None], many]

    def each(
        self, thread: Thread, node: Node, table: Stored, indices: Held, many: Held
    ) -> Iterator[tuple[Stored, Held, list[Scalar]]]:
        """A window of the table, its place in `many`, and what holds if it is within bounds."""
        shape = list(map(min, self.sizes, table.shape))
        by_index = np.moveaxis(many, list(self.offsets.values()), range(-len(self.offsets), 0))
        for position in np.ndindex(indices.shape[:-1]):
            starts: dict[int, int | Scalar] = {x: position[i] for x, i in self.batched.items()}
            fits = []
            for axis, index in zip(self.indexed, indices[position], strict=True):
                last = table.shape[axis] - shape[axis]
                starts[axis] = start_of(thread, index, last)
                fits.append(thread.is_within(index, last))
            window = table.window([starts.get(axis, 0) for axis in range(len(shape))], shape)
            place = by_index[(*position, ...)]
            yield window.viewed(list(self.offsets), place.shape), place, fits


def _labels_of_a_gather(node: Node) -> Labels:
    table, indices, result = Windows.of(node).labels(node, mixes_windows=False)
    return Labels([table, indices], [result])


def fills(node: Node) -> bool:
    return node.eqn.params.get("mode") is _Mode.FILL_OR_DROP


def drops(scatter: Node) -> bool:
    return scatter.eqn.params["mode"] is not _Mode.CLIP


def _linearity_of_a_gather(node: Node) -> Linearity:
    is_linear = not fills(node) or node.eqn.params["fill_value"] == 0
    return Linearity(terms=(0,) if is_linear else ())


def _gather(thread: Thread, node: Node, x: Array, indices: Array) -> Array:
    shape, dtype = thread.rows.shape_in_a_row(node.outputs[0]), thread.dtype_of(node.outputs[0])
    thread.code.make_room(int(np.prod(shape)))
    result = np.empty(shape, object)
    windows = Windows.of(node).each(thread, node, thread.stored(x), thread.held(indices), result)
    for window, place, fits in windows:
        place[...] = thread.held(window)
        if fills(node):
            filler = filler_of(thread, node, dtype)
            place[...] = arrays.mapped(
                lambda x, fits=fits, y=filler: thread.where(fits, x, y), place
            )
    return result


def filler_of(thread: Thread, node: Node, dtype: np.dtype) -> Scalar:
    value = node.eqn.params["fill_value"]
    if dtypes.is_key(node.outputs[0].aval.dtype) or value is None:
        raise Refusal(Obstacle.UNKNOWN_PARAMETER, node, "fill_value")
    return thread.code.literal(np.asarray(value).astype(dtype), dtype)


def _labels_of_a_scatter(node: Node) -> Labels:
    operands = Windows.of(node).labels(node, mixes_windows=node.name != "scatter-add")
    return Labels(operands, operands[:1])


def _scatter(thread: Thread, node: Node, x: Array, indices: Array, updates: Array) -> Array:
    result, combiner = _to_update(thread, x), COMBINERS[node.name]
    windows = Windows.of(node).each(
        thread, node, result, thread.held(indices), thread.held(updates)
    )
    for window, update, fits in windows:
        if combiner:
            update = arrays.mapped(
                lambda *pair: thread.apply(combiner, *pair), thread.held(window), update
            )
        thread.write(window, update, fits if drops(node) else ())
    return result


def _scattering(name: str) -> Rule:
    rule = Rule(_labels_of_a_scatter, _scatter)
    return (
        rule._replace(linearity=linear_in(0, 2)) if COMBINERS[name] in ("", "add", "sub") else rule
    )


RULES = {
    "dynamic_slice": Rule(along(resized_axes), _dynamic_slice, linear_in(0)),
    "dynamic_update_slice": Rule(along(_partly_updated_axes), _dynamic_update, linear_in(0, 1)),
    "gather": Rule(
        _labels_of_a_gather,
        _gather,
        _linearity_of_a_gather,
    ),
    **{name: _scattering(name) for name in COMBINERS},
}
