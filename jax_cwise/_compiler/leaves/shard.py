"""The third pass: how a graph's arrays lie on the mesh, so that a kernel can run on each shard.

On Explicit axes the types say it. On Auto axes XLA decides, after we have lowered. But it keeps
elementwise work sharded alike, so an argument whose sharding we know settles that of every array
that is joined to it by such work: a parameter settles its gradient.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jax_cwise._compiler.ir import auto_sharding
from jax_cwise._compiler.ir.graph import Body, Value, connected_components
from jax_cwise._compiler.ir.printer import Printer
from jax_cwise._compiler.ir.setting import AutoSharding, Axes, Reuse, free_axes, names_in
from jax_cwise._compiler.leaves.stages import Region
from jax_cwise._compiler.leaves.work import Kind, Work, WorkGraph
from jax_cwise._compiler.reasons import Reason
from jax_cwise._core import columns, sharding
from jax_cwise._core.shapes import Shape


class Placement(NamedTuple):
    mesh: Any
    is_in_types: bool
    settled: Mapping[Value, Axes] = {}
    guessed: Mapping[Value, Axes] = {}

    def axes_of(self, x: Value) -> Axes | None:
        """Returns the mesh axes that split each of the value's axes, or None if only XLA knows."""
        if self.is_in_types or x.is_scalar:
            return auto_sharding.axes_in(sharding.spec_of(x.aval), x.aval.ndim)
        return self.settled.get(x)

    def is_split(self, x: Value) -> bool:
        return any(self.axes_of(x) or ())

    def shards_of(self, x: Value) -> int:
        return math.prod(self._parts_along_each_axis(x))

    def shape_of_a_shard(self, x: Value) -> Shape:
        pairs = zip(x.shape, self._parts_along_each_axis(x), strict=True)
        return tuple(size // parts for size, parts in pairs)

    def _parts_along_each_axis(self, x: Value) -> list[int]:
        if self.mesh is None or (axes := self.axes_of(x)) is None:
            return [1] * x.aval.ndim
        return [math.prod(self.mesh.shape[name] for name in names) for names in axes]

    def why_no_kernel(self, region: Region) -> Reason | None:
        if self.axes_of(region.leaf) is None:
            return Reason.UNKNOWN_SHARDING
        parts = zip(region.leaf.shape, self._parts_along_each_axis(region.leaf), strict=True)
        if any(count > 1 and size % count != 0 for size, count in parts):
            return Reason.UNEVEN_SHARDS  # XLA pads them.
        combines_bits = any(
            total.reduction in ("reduce_and", "reduce_or") and total.dtype.kind != "b"
            for total in region.program.totals
        )
        is_split = self.mesh is not None and self.is_split(region.leaf)
        return Reason.SHARDED_BITS if combines_bits and is_split else None

    def shardings_within(self, node: Work, body: Body) -> list[AutoSharding | None]:
        """Returns what is known of the sharding of each of a body's arguments."""
        operands = node.inputs[body.first_operand :]
        if self.is_in_types or node.name in ("shard_map", "jit"):  # These may reshard.
            return [None] * len(operands)

        def known_sharding(position: int, x: Value) -> AutoSharding | None:
            axes = self.settled.get(x, self.guessed.get(x))
            if axes is None or x.is_scalar:
                return None
            return AutoSharding(axes[1:] if position in body.sliced else axes, x in self.settled)

        return [known_sharding(position, x) for position, x in enumerate(operands)]

    def text(self, printer: Printer) -> str:
        known = (f"{printer.name(x)} on {axes}" for x, axes in self.settled.items())
        return "as the types say" if self.is_in_types else "\n".join(known)


def shard(graph: WorkGraph) -> Placement:
    mesh, stated = graph.setting.mesh, graph.arguments
    if not graph.setting.has_auto_axes:
        return Placement(mesh, is_in_types=not graph.setting.on_unknown_mesh)
    shardings = {x: given.auto_sharding for x, given in stated.items() if given.auto_sharding}
    guessed = auto_sharding.propagate(graph, {x: given.axes for x, given in shardings.items()})
    certain = {x: given.axes for x, given in shardings.items() if given.is_certain}
    for node in graph.nodes:
        if (axes := auto_sharding.constraint_of(node)) is not None:
            certain[node.outputs[0]] = axes

    settled: dict[Value, Axes] = {}
    pairs = [x for x in _joined_pairs(graph.nodes) if not (x[0].is_scalar or x[1].is_scalar)]
    for group in connected_components([*graph.inputs, *columns.join(pairs)], pairs):
        known = {certain[x] for x in group if x in certain}
        if len(known) != 1:
            continue
        (axes,) = known
        # Where the known array is replicated, XLA follows one that is not; we would gather it.
        replicated_over = set(free_axes(mesh)) - names_in(axes)
        if any(names_in(guessed.get(x, ())) & replicated_over for x in group):
            continue
        # Nothing is known of what the caller computed, unless it updates the caller's state.
        has_unknown_arguments = any(x in stated and x not in shardings for x in group)
        is_state = any(
            stated[x].reuse is not Reuse.NO for x in group if x in certain and x in stated
        )
        if not (replicated_over and has_unknown_arguments) or is_state:
            settled |= dict.fromkeys(group, axes)
    return Placement(mesh, False, settled, guessed)


def _joined_pairs(nodes: Sequence[Work]) -> Iterable[tuple[Value, Value]]:
    """Yields the pairs of values that elementwise work, or a loop's carry, keeps sharded alike."""
    for node in nodes:
        if node.kind is Kind.MAP or node.reason is Reason.ACCUMULATES:
            yield from ((node.outputs[0], x) for x in node.inputs)
        for body in node.bodies:
            for result, argument in (body.carries or {}).items():
                yield node.outputs[result], node.inputs[body.first_operand + argument]
