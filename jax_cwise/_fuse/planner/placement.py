"""How a graph's arrays lie on the mesh, so that a kernel can run on each shard.

On Explicit axes the types say it. On Auto axes XLA decides, after we have lowered. But it keeps
elementwise work sharded alike, so an argument whose sharding we know settles that of every array
that is joined to it by such work: a parameter settles its gradient.
"""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any

from jax.sharding import AxisType

from jax_cwise._core import sharding
from jax_cwise._core.shapes import Shape
from jax_cwise._fuse.planner import bodies, guesses
from jax_cwise._fuse.planner.graph import Graph, Kind, Node, Value, reachable
from jax_cwise._fuse.planner.regions import Region
from jax_cwise._fuse.planner.setting import Axes, Reuse, Setting, Spread, names_in

UNKNOWN = "is on a mesh with Auto axes, and its sharding is unknown"
UNEVEN = "is on an array that its mesh axes do not divide evenly"
BITWISE = "combines the bits of a sharded array"


def splits(mesh: Any) -> bool:
    return bool(_free_axes(mesh))


def has_auto_axes(mesh: Any) -> bool:
    return AxisType.Auto in _free_axes(mesh).values()


def _free_axes(mesh: Any) -> dict[Any, AxisType]:
    """The axes that split arrays behind a program's back."""
    if mesh is None:
        return {}
    axes = zip(mesh.axis_names, mesh.axis_types, mesh.axis_sizes, strict=True)
    return {name: kind for name, kind, size in axes if size > 1 and kind != AxisType.Manual}


class Placement:
    def __init__(self, graph: Graph, setting: Setting) -> None:
        self.mesh = setting.mesh
        self._is_in_types = not (has_auto_axes(self.mesh) or setting.on_unknown_mesh)
        self._guessed: dict[Value, Axes] = {}
        self._settled: dict[Value, Axes] = {}
        if has_auto_axes(self.mesh):
            self._settle(graph, setting)

    def axes_of(self, x: Value) -> Axes | None:
        """None if only XLA will know."""
        if self._is_in_types or x.is_scalar:
            return guesses.axes_in(sharding.spec_of(x.aval), x.aval.ndim)
        return self._settled.get(x)

    def axes_of_region(self, region: Region) -> Axes | None:
        return self.axes_of(region.leaf)

    def shards_of(self, region: Region) -> int:
        """The number of parts in which the region's arrays lie."""
        return math.prod(self._parts_along_each_axis(region))

    def shape_of_a_shard(self, region: Region) -> Shape:
        pairs = zip(region.leaf.aval.shape, self._parts_along_each_axis(region), strict=True)
        return tuple(size // parts for size, parts in pairs)

    def _parts_along_each_axis(self, region: Region) -> list[int]:
        if self.mesh is None or (axes := self.axes_of_region(region)) is None:
            return [1] * region.leaf.aval.ndim
        return [math.prod(self.mesh.shape[name] for name in names) for names in axes]

    def why_no_kernel(self, region: Region) -> str | None:
        axes = self.axes_of_region(region)
        if axes is None:
            return UNKNOWN
        parts = zip(region.leaf.shape, self._parts_along_each_axis(region), strict=True)
        if any(count > 1 and size % count != 0 for size, count in parts):
            return UNEVEN  # XLA pads its shards.
        is_bitwise = (
            total.reduction in ("reduce_and", "reduce_or") and total.dtype.kind != "b"
            for total in region.program.totals
        )
        return BITWISE if self.mesh is not None and any(axes) and any(is_bitwise) else None

    def spreads_within(self, node: Node, body: bodies.Body) -> list[Spread | None]:
        """Those of a body's arguments."""
        operands = node.inputs[body.first_operand :]
        if self._is_in_types or node.name in ("shard_map", "jit"):  # These may reshard.
            return [None] * len(operands)

        def spread(position: int, x: Value) -> Spread | None:
            axes = self._settled.get(x, self._guessed.get(x))
            if axes is None or x.is_scalar:
                return None
            return Spread(axes[1:] if position in body.sliced else axes, x in self._settled)

        return [spread(position, x) for position, x in enumerate(operands)]

    def _settle(self, graph: Graph, setting: Setting) -> None:
        stated = dict(zip(graph.inputs, setting.arguments, strict=True))
        spreads = {x: argument.spread for x, argument in stated.items() if argument.spread}
        self._guessed = guesses.propagate(graph, {x: s.axes for x, s in spreads.items()})
        certain = {x: spread.axes for x, spread in spreads.items() if spread.is_certain}
        for node in graph.nodes:
            if (axes := guesses.constraint_of(node)) is not None:
                certain[node.outputs[0]] = axes

        for group in _sharded_alike(graph):
            known = {certain[x] for x in group if x in certain}
            if len(known) != 1:
                continue
            (axes,) = known
            # Where the known array is replicated, XLA follows one that is not; we would gather it.
            replicated_over = set(_free_axes(self.mesh)) - names_in(axes)
            if any(names_in(self._guessed.get(x, ())) & replicated_over for x in group):
                continue
            # Nothing is known of what the caller computed, unless it updates the caller's state.
            has_strangers = any(x in stated and x not in spreads for x in group)
            is_state = any(
                x in certain and x in stated and stated[x].reuse is not Reuse.NO for x in group
            )
            if not (replicated_over and has_strangers) or is_state:
                self._settled.update(dict.fromkeys(group, axes))


def _sharded_alike(graph: Graph) -> list[list[Value]]:
    """The sets of arrays that elementwise work, or a loop's carry, joins."""
    neighbours: dict[Value, list[Value]] = collections.defaultdict(list)
    for x in graph.inputs:
        neighbours[x] = []
    for pair in _joined_pairs(graph.nodes):
        if not any(x.is_scalar for x in pair):
            neighbours[pair[0]].append(pair[1])
            neighbours[pair[1]].append(pair[0])
    groups = []
    while neighbours:
        groups.append(reachable([next(reversed(neighbours))], neighbours.pop))
    return groups


def _joined_pairs(nodes: Sequence[Node]) -> Iterable[tuple[Value, Value]]:
    for node in nodes:
        if node.kind is Kind.MAP:
            yield from ((node.outputs[0], x) for x in node.inputs)
        for body in bodies.of(node):
            for result, argument in (body.carries or {}).items():
                yield node.outputs[result], node.inputs[body.first_operand + argument]
