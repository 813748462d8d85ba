"""A loop with all that is inside it. A body reads the values round it directly, as Python does."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Union

from jax_cwise._compiler.ir.graph import Node, Value
from jax_cwise._compiler.ir.primitives import fail_if_p, spend_time_p

Step = Union[Node, "Loop", "Choice"]


class Carry(NamedTuple):
    first: Value
    current: Value
    next: Value
    last: Value


class Stream(NamedTuple):
    """One of a scan's `xs` or `ys`."""

    whole: Value
    item: Value


class Flow(NamedTuple):
    """A value that control flow passes on. A stream's whole has one more axis than its item."""

    source: Value
    target: Value


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Loop:
    node: Node
    carries: Sequence[Carry]
    body: Sequence[Step]
    # Those of a scan.
    reads: Sequence[Stream] = ()
    writes: Sequence[Stream] = ()
    # Those of a while_loop. The predicate has the leading axes of the carries, or none.
    test: Sequence[Step] = ()
    predicate: Value | None = None

    @property
    def length(self) -> int | None:
        return self.node.eqn.params.get("length")

    @property
    def steps(self) -> list[Step]:
        return [*self.test, *self.body]

    @property
    def results_of_a_step(self) -> list[Value]:
        predicate = [self.predicate] if self.predicate else []
        return [*(x.next for x in self.carries), *(x.item for x in self.writes), *predicate]

    @functools.cached_property
    def constants(self) -> list[Value]:
        given = [*(x.current for x in self.carries), *(x.item for x in self.reads)]
        return _read_from_outside(given, self.steps, self.results_of_a_step)

    @property
    def inputs(self) -> list[Value]:
        return [*self.constants, *(x.first for x in self.carries), *(x.whole for x in self.reads)]

    @property
    def outputs(self) -> list[Value]:
        return [*(x.last for x in self.carries), *(x.whole for x in self.writes)]

    @property
    def flows(self) -> Iterator[Flow]:
        for first, current, following, last in self.carries:
            yield from (Flow(first, current), Flow(following, current), Flow(current, last))
        yield from (Flow(whole, item) for whole, item in self.reads)
        yield from (Flow(item, whole) for whole, item in self.writes)


class Branch(NamedTuple):
    steps: Sequence[Step]
    results: Sequence[Value]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Choice:
    """A `cond` or a `switch`."""

    node: Node
    index: Value
    branches: Sequence[Branch]

    @property
    def steps(self) -> list[Step]:
        return [step for branch in self.branches for step in branch.steps]

    @functools.cached_property
    def inputs(self) -> list[Value]:
        results = [x for branch in self.branches for x in branch.results]
        return [self.index, *_read_from_outside([], self.steps, results)]

    @property
    def outputs(self) -> list[Value]:
        return self.node.outputs

    @property
    def flows(self) -> Iterator[Flow]:
        for branch in self.branches:
            yield from map(Flow, branch.results, self.outputs)


def walk(step: Step) -> Iterator[Step]:
    """The step, and all those within it."""
    yield step
    for inner in () if isinstance(step, Node) else step.steps:
        yield from walk(inner)


def nodes_in(step: Step) -> Iterator[Node]:
    return (x for x in walk(step) if isinstance(x, Node))


def node_of(step: Step) -> Node:
    return step if isinstance(step, Node) else step.node


def values_of(step: Step) -> list[Value]:
    """Those that it takes, gives and passes on."""
    passed = () if isinstance(step, Node) else (x for flow in step.flows for x in flow)
    return [*step.inputs, *step.outputs, *passed]


def read_within(loop: Loop) -> set[Value]:
    """The values that any step takes, or that a body or a branch gives."""
    read = {x for step in walk(loop) for x in step.inputs}
    for step in walk(loop):
        if isinstance(step, Loop):
            read.update(step.results_of_a_step)
        elif isinstance(step, Choice):
            read.update(x for branch in step.branches for x in branch.results)
    return read


def may_move(step: Step) -> bool:
    """Nothing is known of a primitive without a name, which may be a callback."""
    stays = "", "optimization_barrier", "rng_uniform"
    return isinstance(step, Node) and not step.bodies and step.name not in stays


def can_fail(step: Step) -> bool:
    return any(node_of(x).eqn.primitive in (fail_if_p, spend_time_p) for x in walk(step))


def rewritten(loop: Loop, replacement: Callable[[Step], list[Step]]) -> Loop:
    """With each step within it replaced, and then those within what replaced it."""

    def each(steps: Sequence[Step]) -> list[Step]:
        return [within(x) for step in steps for x in replacement(step)]

    def within(step: Step) -> Step:
        if isinstance(step, Choice):
            branches = [x._replace(steps=each(x.steps)) for x in step.branches]
            return dataclasses.replace(step, branches=branches)
        return rewritten(step, replacement) if isinstance(step, Loop) else step

    return dataclasses.replace(loop, body=each(loop.body), test=each(loop.test))


def needed_for(results: Iterable[Value], steps: Sequence[Step]) -> list[Step]:
    wanted, needed = set(results), []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.outputs):
            wanted.update(step.inputs)
            needed.append(step)
    return needed[::-1]


def _read_from_outside(
    given: Iterable[Value], steps: Sequence[Step], results: Iterable[Value]
) -> list[Value]:
    inside = {*given, *(x for step in steps for x in step.outputs)}
    read = [*(x for step in steps for x in step.inputs), *results]
    return [x for x in dict.fromkeys(read) if x not in inside]
