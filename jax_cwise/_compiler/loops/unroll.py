"""Follows a nest for one row, and so writes a thread's program."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jax_cwise._compiler.ir import faults
from jax_cwise._compiler.ir.graph import Node, Value
from jax_cwise._compiler.loops import arrays, rules, together
from jax_cwise._compiler.loops.arrays import Array, Held, Stored
from jax_cwise._compiler.loops.nest import Carry, Choice, Loop, Step
from jax_cwise._compiler.loops.plan import Refusal
from jax_cwise._compiler.loops.program import (
    POSITION,
    Case,
    ExitUnless,
    Repeat,
    Scalar,
    Switch,
    Variable,
)
from jax_cwise._compiler.loops.thread import BOOL, Thread
from jax_cwise._core import dtypes


def unroll(
    thread: Thread,
    loop: Loop,
    operands: Mapping[Value, Stored],
    results: Mapping[Value, Stored],
    failures: Stored | None,
) -> None:
    if failures is not None:
        thread.failure = thread.copied(thread.from_own((), [thread.code.literal(False, BOOL)]))
        thread.time_spent = thread.copied(thread.from_own((), [thread.code.literal(0, POSITION)]))
    unroller = _Unroller(thread, dict(operands), dict(results))
    unroller.run([loop])
    thread.wait_for_the_team()  # A result may take the place of what another thread still reads.
    for value, target in results.items():
        thread.write(target, unroller.shares[value])
    if failures is not None and thread.failure is not None:
        Thread.write(thread, failures, thread.failure)


@dataclasses.dataclass
class _Unroller:
    thread: Thread
    shares: dict[Value, Array]
    destinations: dict[Value, Stored]  # Where a stream that is bound for a result is written.

    def run(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if isinstance(step, Loop):
                self._run_loop(step)
            elif isinstance(step, Choice):
                self._run_choice(step)
            else:
                self._run_node(step)

    def _define(self, values: Iterable[Value], shares: Iterable[Array]) -> None:
        for value, share in zip(values, shares, strict=True):
            dtype = arrays.dtype_in(share)
            wanted = self.thread.rows.shape_in_a_row(value), self.thread.dtype_of(value)
            faults.require((share.shape, dtype) == wanted, f"a row's share of {value.aval} fits it")
            self.shares[value] = share

    def _as_a_term_of(self, total: Value, term: Value) -> Array:
        """If the total has parts along an axis that the term lacks, only the first gets it."""
        thread, share = self.thread, self.shares[term]
        if total in thread.rows.dtypes_of_parts:
            share = self._in_the_precision_of(total, share)
        lacking = sorted(thread.rows.sums_of(total).difference(thread.rows.spanned_by(term)))
        if not lacking:
            return share
        positions = map(thread.position_in_the_whole, lacking)
        is_first = [thread.code.compute("{0} == 0", [x], BOOL) for x in positions]
        zero = thread.code.literal(0, arrays.dtype_in(share))
        return thread.mapped(lambda x: thread.where(is_first, x, zero), share)

    def _in_the_precision_of(self, total: Value, share: Array) -> Array:
        given, real = arrays.dtype_in(share), dtypes.wide_real(self.thread.dtype_of(total))
        dtype = np.promote_types(real, np.complex64) if given.kind == "c" else real
        if given == dtype:
            return share
        return self.thread.mapped(lambda x: self.thread.convert(x, dtype), share)

    def _run_node(self, node: Node) -> None:
        rule = rules.of(node)
        terms = rule.linearity(node).terms
        try:
            operands = [
                self._as_a_term_of(node.outputs[0], x) if i in terms else self.shares[x]
                for i, x in enumerate(node.inputs)
            ]
            results = together.way_to_run(self.thread, node)(self.thread, node, *operands)
        except Refusal as refusal:
            raise dataclasses.replace(refusal, node=node) from None
        self._define(node.outputs, results if isinstance(results, list) else [results])

    def _fresh(self, value: Value) -> Array:
        shape = self.thread.rows.shape_in_a_row(value)
        self.thread.code.make_room(count := self.thread.rows.elements_in_a_thread(value))
        return self.thread.from_own(
            shape, (Scalar(self.thread.dtype_of(value)) for _ in range(count))
        )

    def _flat(self, shares: Iterable[Array]) -> list[Scalar]:
        return [x for share in shares for x in self.thread.own(share)]

    def _scalars_for(self, pairs: Iterable[tuple[Value, Value]]) -> list[Scalar]:
        """The elements of each source, as its target takes them."""
        shares = (self._as_a_term_of(target, source) for source, target in pairs)
        return self._flat(shares)

    def _run_loop(self, loop: Loop) -> None:
        thread, code = self.thread, self.thread.code
        in_place = [x for x in loop.carries if arrays.is_updated_in_place(self.shares[x.first])]
        held = [x for x in loop.carries if x not in in_place]
        firsts = self._scalars_for((x.first, x.current) for x in held)
        currents, lasts = ([self._fresh(x.current) for x in held] for _ in range(2))
        for carry in in_place:
            self._define([carry.current, carry.last], [self.shares[carry.first]] * 2)
        self._define((x.current for x in held), currents)
        sources = [thread.stored(self.shares[x.whole]) for x in loop.reads]
        targets = [self._destination_of(x.whole) for x in loop.writes]

        counter = Scalar(POSITION, below=loop.length)
        with code.block(is_a_loop=True, given=[counter, *self._flat(currents)]) as body:
            goes_on = self._test(loop)
            self._define((x.item for x in loop.reads), (x.item(counter) for x in sources))
            items = [target.item(counter) for target in targets]
            self._aim_inner_streams(loop, items)
            self.run(loop.body)
            for stream, item in zip(loop.writes, items, strict=True):
                thread.write(item, self.shares[stream.item])
            nexts = self._flat(self._next_of(carry, goes_on) for carry in held)

        variables = list(map(Variable, firsts, self._flat(currents), nexts, self._flat(lasts)))
        is_a_scan, reverse = loop.length is not None, loop.node.eqn.params.get("reverse", False)
        code.add(Repeat(variables, body, counter if is_a_scan else None, reverse))
        self._define((x.last for x in held), lasts)
        self._define((x.whole for x in loop.writes), targets)

    def _test(self, loop: Loop) -> Held | None:
        """Leaves a while_loop once the thread's share is done. Gives its flags, if several."""
        if loop.predicate is None:
            return None
        self.run(loop.test)
        goes_on = self.thread.held(self.shares[loop.predicate])
        either = functools.partial(self.thread.apply, "or")
        has_work = functools.reduce(either, goes_on.flat)
        if self.thread.failure is not None:  # The check may be all that would end the loop.
            is_sound = self.thread.apply("not", self.thread.read(self.thread.failure, ()))
            has_work = self.thread.apply("and", has_work, is_sound)
        self.thread.code.add(ExitUnless(has_work))
        return goes_on if goes_on.size > 1 else None

    def _next_of(self, carry: Carry, goes_on: Held | None) -> Array:
        new = self._as_a_term_of(carry.current, carry.next)
        if goes_on is None:
            return new
        flags = goes_on.reshape(goes_on.shape + (1,) * (len(new.shape) - goes_on.ndim))
        old = self.shares[carry.current]
        return self.thread.mapped(
            lambda flag, *pair: self.thread.where([flag], *pair), flags, new, old
        )

    def _destination_of(self, stream: Value) -> Stored:
        shape = self.thread.rows.shape_in_a_row(stream)
        return self.destinations.get(stream) or self.thread.local(
            shape, self.thread.dtype_of(stream)
        )

    def _aim_inner_streams(self, loop: Loop, items: Sequence[Stored]) -> None:
        """An inner scan's stream that is only passed on goes straight to where it is bound."""
        read = [x for step in loop.steps for x in step.inputs]
        uses = collections.Counter([*read, *loop.results_of_a_step])
        transposes = {
            x.outputs[0]: x for x in loop.body if isinstance(x, Node) and x.name == "transpose"
        }
        for stream, target in zip(loop.writes, items, strict=True):
            value = stream.item
            while uses[value] == 1 and value in transposes:
                order = np.argsort(transposes[value].eqn.params["permutation"]).tolist()
                target = target.viewed(order, tuple(target.shape[i] for i in order))
                value = transposes[value].inputs[0]
            if uses[value] == 1:
                self.destinations[value] = target

    def _run_choice(self, choice: Choice) -> None:
        cases, held = [], list(choice.outputs)
        for steps, results in choice.branches:
            with self.thread.code.block(is_a_loop=False) as body:
                self.run(steps)
                pairs = list(zip(results, choice.outputs, strict=True))
                for x, output in pairs:
                    if arrays.is_updated_in_place(self.shares[x]):
                        self._define([output], [self.shares[x]])
                        held = [own for own in held if own is not output]
                cases.append(Case(body, self._scalars_for(x for x in pairs if x[1] in held)))
        outputs = list(map(self._fresh, held))
        number = self.thread.held(self.shares[choice.index]).item()
        self.thread.code.add(Switch(self._flat(outputs), number, cases))
        self._define(held, outputs)
