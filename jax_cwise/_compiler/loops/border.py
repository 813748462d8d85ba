"""What passes between a loop's kernel and the program round it."""

import dataclasses
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from jax_cwise._compiler.ir.graph import Node, Value
from jax_cwise._compiler.loops import nest, readers, rules
from jax_cwise._compiler.loops.nest import Carry, Loop, Step
from jax_cwise._compiler.loops.plan import REGION
from jax_cwise._compiler.loops.rules import indexing, sums
from jax_cwise._compiler.loops.surroundings import Port, Surroundings
from jax_cwise._core import cost


class Border(NamedTuple):
    loop: Loop  # Each of its carries starts from a value of its own.
    lifted: Sequence[Node]  # For XLA to run first.
    surroundings: Surroundings  # With those.
    firsts: Mapping[Value, Value]  # What the carries' own values stand for.
    operands: Mapping[Value, Port]
    results: Mapping[Value, Port]
    may_overwrite: Sequence[Carry]
    repeats: Mapping[Value, Value]  # Streams that are not written, and the results that they equal.


def settle(loop: Loop, wanted: Set[Value], outside: Surroundings) -> Border:
    carries = [carry._replace(first=Value(carry.first.aval)) for carry in loop.carries]
    firsts = {own.first: given.first for own, given in zip(carries, loop.carries, strict=True)}
    written = {item: whole for whole, item in reversed(loop.writes)}
    repeats = {whole: written[item] for whole, item in loop.writes if written[item] is not whole}
    writes = [stream for stream in loop.writes if stream.whole not in repeats]
    loop = dataclasses.replace(loop, carries=carries, writes=writes)
    lifted, loop = ([], loop) if loop.node.bodies[0].label == REGION else _lift_invariants(loop)

    # If it can fail, XLA may run it again, from the same operands to the same results.
    is_plain = nest.can_fail(loop)
    destination_of = Port.plain if is_plain else outside.destination_of
    results = {x: destination_of(x) for x in loop.outputs if x in wanted}
    results |= {x: Port.plain(x) for x in repeats.values()}
    given = {x: Port.plain(array) for x, array in firsts.items()}
    for stream in (x for x in loop.writes if x.whole not in repeats.values() and not is_plain):
        if taken := readers.take_in(stream, results[stream.whole], loop, outside):
            del results[stream.whole]
            loop, given, results = taken.loop, given | taken.operands, results | taken.results

    makers = {**outside.makers, **{x: node for node in lifted for x in node.outputs}}
    outside = dataclasses.replace(outside, makers=makers)
    operands = {x: outside.source_of(given.get(x) or Port.plain(x)) for x in loop.inputs}
    spare = [x for x in carries if x.last in results and outside.is_spare(firsts[x.first])]
    return Border(
        loop, lifted, outside, firsts, operands, results, [] if is_plain else spare, repeats
    )


def _lift_invariants(loop: Loop) -> tuple[list[Node], Loop]:
    """Gives XLA the work that is the same in every step and that a thread could not do well."""
    invariant, known = list[Node](), set(loop.constants)
    for step in loop.steps:
        if isinstance(step, Node) and nest.may_move(step) and known.issuperset(step.inputs):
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


def _indexed_by(step: Step) -> list[Value]:
    if isinstance(step, Loop):
        return [stream.whole for stream in step.reads]
    return step.inputs[:1] if nest.node_of(step).name in indexing.READS else []


def _is_long(value: Value) -> bool:
    size = getattr(value.aval, "size", 0)
    return not isinstance(size, int) or size > cost.MOST_LIFTED_ELEMENTS
