"""What a loop needs to know of the program round it."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.core import Tracer

from jax_cwise._compiler.ir.graph import Graph, Node, Value, reachable
from jax_cwise._compiler.ir.primitives import Trait
from jax_cwise._compiler.ir.setting import Argument, Reuse, Setting
from jax_cwise._compiler.loops.arrays import View
from jax_cwise._compiler.loops.plan import REGION, Obstacle, Refusal, loop_p
from jax_cwise._compiler.loops.rules import moves
from jax_cwise._core import compat, cost


class Port(NamedTuple):
    """One of the loop's values, as a view of an array of the program's."""

    array: Value
    view: View

    @classmethod
    def plain(cls, array: Value) -> "Port":
        return cls(array, [None if size == 1 else i for i, size in enumerate(array.shape)])


@dataclasses.dataclass
class Surroundings:
    makers: Mapping[Value, Node]
    readers: Mapping[Value, Sequence[Node | None]]  # None is the graph's own use, as a result.
    arguments: Mapping[Value, Argument]
    positions: Mapping[Node, int]

    @classmethod
    def of(cls, graph: Graph[Node], setting: Setting) -> "Surroundings":
        readers: dict[Value, list[Node | None]] = collections.defaultdict(list)
        for node in graph.nodes:
            for x in node.inputs:
                readers[x].append(node)
        for x in graph.outputs:
            readers[x].append(None)
        arguments = dict(zip(graph.inputs, setting.arguments, strict=True))
        return cls(graph.makers, readers, arguments, {x: i for i, x in enumerate(graph.nodes)})

    def before(self, loop: Node) -> list[Node]:
        return list(self.positions)[: self.positions[loop]]

    def with_a_node_before(self, node: Node) -> "Surroundings":
        return dataclasses.replace(
            self, makers={**self.makers, **dict.fromkeys(node.outputs, node)}
        )

    def graph_for(self, results: Sequence[Value], loop: Node) -> Graph[Node]:
        """Returns the loop with the nodes that its kernel reads and writes through."""
        if loop.bodies[0].label == REGION or not all(x in self.makers for x in results):
            raise Refusal(Obstacle.NO_FALLBACK)  # XLA has no loop with these results.

        def is_inside(x: Value) -> bool:
            maker = self.makers.get(x)
            if maker is None or maker not in self.positions:
                return False
            return self.positions[maker] >= self.positions[loop] or _view_by(maker) is not None

        values = reachable(results, lambda x: self.makers[x].inputs if is_inside(x) else ())
        nodes = sorted(
            {self.makers[x] for x in values if is_inside(x)}, key=self.positions.__getitem__
        )
        return Graph([x for x in values if not is_inside(x)], nodes, list(results))

    def is_ready_for(self, loop: Node, array: Value) -> bool:
        return array not in self.makers or self.positions[self.makers[array]] < self.positions[loop]

    def is_written_anyway(self, array: Value) -> bool:
        """Whether XLA has to put it in memory, rather than compute it where it is read."""
        users = [self.makers.get(array), *self.readers[array]]
        return any(
            x is None or x.has(Trait.PRODUCT | Trait.LOOP) or x.eqn.primitive is loop_p
            for x in users
        )

    def contents_of(self, array: Value) -> np.ndarray | None:
        """Those of a small constant."""
        is_known = array.constant is not None and not isinstance(array.constant, Tracer)
        if is_known and cost.is_a_small_table(array.aval):
            return np.asarray(array.constant, array.aval.dtype)
        return self.arguments.get(array, Argument()).contents

    def is_spare(self, array: Value) -> bool:
        """Whether its one reader may overwrite it, without XLA having to copy it first."""
        if len(self.readers[array]) != 1:
            return False
        if (maker := self.makers.get(array)) is None:
            return self.arguments.get(array, Argument()).reuse is Reuse.YES
        return _view_by(maker) is None

    def source_of(self, port: Port) -> Port:
        """The kernel reads through transposes and broadcasts, which XLA would have to write out."""
        while (maker := self.makers.get(port.array)) and (view := _view_by(maker)) is not None:
            port = Port(maker.inputs[0], [None if i is None else view[i] for i in port.view])
        return port

    def destination_of(self, value: Value) -> Port:
        """It writes through a transpose too, unless that would scatter its neighbours' stores."""
        match self.readers[value]:
            case [Node() as reader] if reader.name == "transpose" and (view := _view_by(reader)):
                kept = [axis for axis in view if axis is not None]
                if kept and kept[-1] == max(kept):
                    places = [view.index(i) if i in view else None for i in range(len(view))]
                    return Port(reader.outputs[0], places)
        return Port.plain(value)


def _view_by(node: Node) -> View | None:
    if compat.is_annotated(node.eqn):
        return None
    return Port.plain(node.outputs[0]).view if node.has(Trait.IDENTITY) else moves.view_by(node)
