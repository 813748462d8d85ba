"""What passes between a loop's kernel and the program round it."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax_cwise._compiler.ir.graph import Graph, Node, Value
from jax_cwise._compiler.ir.setting import Argument, Reuse, Setting
from jax_cwise._compiler.loops import nest, rules
from jax_cwise._compiler.loops.arrays import View
from jax_cwise._compiler.loops.nest import Carry, Loop, Step
from jax_cwise._compiler.loops.rules import indexing, moves, sums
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

    @classmethod
    def of(cls, graph: Graph[Node], setting: Setting) -> "Surroundings":
        readers: dict[Value, list[Node | None]] = collections.defaultdict(list)
        for reader, values in [
            *((node, node.inputs) for node in graph.nodes),
            (None, graph.outputs),
        ]:
            for x in values:
                readers[x].append(reader)
        return cls(graph.makers, readers, dict(zip(graph.inputs, setting.arguments, strict=True)))

    def is_spare(self, array: Value) -> bool:
        """Whether its one reader may overwrite it, without XLA having to copy it first."""
        if len(self.readers[array]) != 1:
            return False
        if (maker := self.makers.get(array)) is None:
            return self.arguments.get(array, Argument()).reuse is Reuse.YES
        return _view_by(maker) is None

    def source_of(self, value: Value) -> Port:
        """The kernel reads through transposes and broadcasts, which XLA would have to write out."""
        port = Port.plain(value)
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
    return None if compat.is_annotated(node.eqn) else moves.view_by(node)


class Border(NamedTuple):
    loop: Loop  # Each of its carries starts from a value of its own.
    lifted: Sequence[Node]  # For XLA to run first.
    surroundings: Surroundings  # With those.
    firsts: Mapping[Value, Value]  # What the carries' own values stand for.
    operands: Mapping[Value, Port]
    results: Mapping[Value, Port]
    may_overwrite: Sequence[Carry]
    repeats: Mapping[Value, Value]  # Streams that are not written, and the results that they equal.


def settle(loop: Loop, outside: Surroundings) -> Border:
    carries = [carry._replace(first=Value(carry.first.aval)) for carry in loop.carries]
    firsts = {own.first: given.first for own, given in zip(carries, loop.carries, strict=True)}
    read = [stream for stream in loop.writes if outside.readers[stream.whole]]
    written = {item: whole for whole, item in reversed(read)}
    repeats = {whole: written[item] for whole, item in read if written[item] is not whole}
    writes = [stream for stream in read if stream.whole not in repeats]
    loop = dataclasses.replace(loop, carries=carries, writes=writes)
    loop = dataclasses.replace(loop, body=nest.needed_for(loop.results_of_a_step, loop.body))
    lifted, loop = _lift_invariants(loop)

    makers = {**outside.makers, **{x: node for node in lifted for x in node.outputs}}
    outside = dataclasses.replace(outside, makers=makers)
    operands = {x: outside.source_of(firsts.get(x, x)) for x in loop.inputs}
    results = {x: outside.destination_of(x) for x in loop.outputs if outside.readers[x]}
    results |= {x: Port.plain(x) for x in repeats.values()}
    spare = [x for x in carries if x.last in results and outside.is_spare(firsts[x.first])]
    return Border(loop, lifted, outside, firsts, operands, results, spare, repeats)


def _lift_invariants(loop: Loop) -> tuple[list[Node], Loop]:
    """Gives XLA the work that is the same in every step and that a thread could not do well."""
    invariant, known = list[Node](), set(loop.constants)
    for step in loop.steps:
        if isinstance(step, Node) and _may_move(step) and known.issuperset(step.inputs):
            invariant.append(step)
            known.update(step.outputs)
    tables = {x for step in nest.walk(loop) for x in _indexed_by(step) if _is_long(x)}

    def is_for_xla(node: Node) -> bool:
        mixes_much = node.name in sums.RULES and any(map(_is_long, node.inputs))
        return mixes_much or not tables.isdisjoint(node.outputs) or bool(rules.objection_to(node))

    wanted = [x for node in invariant if is_for_xla(node) for x in node.outputs]
    lifted = dict.fromkeys(map(nest.node_of, nest.needed_for(wanted, invariant)))
    body, test = ([x for x in steps if x not in lifted] for steps in (loop.body, loop.test))
    return list(lifted), dataclasses.replace(loop, body=body, test=test)


def _may_move(node: Node) -> bool:
    """Nothing is known of a primitive without a name, which may be a callback."""
    return not node.bodies and node.name not in ("", "optimization_barrier", "rng_uniform")


def _indexed_by(step: Step) -> list[Value]:
    if isinstance(step, Loop):
        return [stream.whole for stream in step.reads]
    return step.inputs[:1] if nest.node_of(step).name in indexing.READS else []


def _is_long(value: Value) -> bool:
    size = getattr(value.aval, "size", 0)
    return not isinstance(size, int) or size > cost.MOST_LIFTED_ELEMENTS
