"""Flags that all rows vote on, as in a loop that goes on while *any* row is active.

That is how Equinox writes a loop under `vmap`. Each row is given a vote of its own where `idle.py`
proves that it would only have idled, or where a library's vote is known to be harmless.
"""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence, Set

from jax import lax

from jax_cwise._compiler.ir.graph import Node, Value, node_like, reachable
from jax_cwise._compiler.ir.primitives import own_vote_p
from jax_cwise._compiler.loops import idle, nest
from jax_cwise._compiler.loops.definitions import libraries
from jax_cwise._compiler.loops.grid import Rows
from jax_cwise._compiler.loops.idle import Proof
from jax_cwise._compiler.loops.nest import Choice, Loop, Step
from jax_cwise._compiler.loops.terms import Terms

_ROUNDED_SUMS = "reduce_sum", "reduce_prod", "dot_general"


@dataclasses.dataclass(frozen=True)
class Votes:
    proofs: Mapping[Node, Proof] = dataclasses.field(default_factory=dict)
    harmless: Sequence[Node] = ()  # Those that are only known to be.

    @property
    def flags(self) -> list[Value]:
        return [*(x.guard for x in self.proofs.values()), *(x.inputs[0] for x in self.harmless)]

    @property
    def needs_lockstep(self) -> Value | None:
        """The result of the vote after which idle steps still change what is read, if any."""
        idling = (vote for vote, proof in self.proofs.items() if not proof.changes_nothing)
        return next((vote.outputs[0] for vote in idling), None)

    def taken_by_each_row(self, loop: Loop) -> Loop:
        """A row votes with the guard that masks its step, so that the two cannot disagree."""

        def replacement(step: Step) -> list[Step]:
            if isinstance(step, Node) and (step in self.proofs or step in self.harmless):
                flags = [self.proofs[step].guard] if step in self.proofs else step.inputs
                return [node_like(step, own_vote_p, flags, step.outputs)]
            return [step]

        return nest.rewritten(loop, replacement)

    def hold_for(self, loop: Loop, rows: Rows, wanted: Set[Value]) -> bool:
        """A proof follows one row, and what differs between rows needs an axis to leave by."""
        for vote, proof in self.proofs.items():
            if (flags := vote.inputs[0]) not in rows.axes:  # Nothing needs that loop.
                continue
            if (
                math.prod(rows.shape_in_a_row(flags)) > 1
                or rows.axes[flags] != rows.axes[proof.guard]
            ):
                return False
        return all(wanted.isdisjoint(_differing_unseen(x, loop, rows)) for x in self.harmless)


def find_votes(loop: Loop, before: Sequence[Node], wanted: Set[Value]) -> Votes:
    """`before` is the program up to the loop, and `wanted` is what the rest of it reads."""
    votes = [x for x in nest.nodes_in(loop) if idle.is_a_vote(x)]
    read, proofs = {*wanted, *nest.read_within(loop)}, dict[Node, Proof]()

    def visit(steps: Sequence[Step], terms: Terms) -> None:
        for step in steps:
            if isinstance(step, Loop) and (proof := idle.prove(step, terms, read)):
                # Nothing outside an inner loop could count its steps first.
                proofs.update({proof.vote: proof} if proof.changes_nothing or step is loop else {})
            if isinstance(step, Loop | Choice):
                visit(step.steps, terms.given({}))
            terms.run([step])

    if votes:
        visit([loop], Terms().run(nest.needed_for(loop.inputs, before)))
    unproved = (x for x in votes if x not in proofs)
    return Votes(proofs, [x for x in unproved if libraries.is_a_harmless_vote(x, loop)])


def reusing_the_tests_sums(loop: Loop) -> Loop:
    """Gives a body the sums of its loop's test, where it would take them again.

    A team may add in another order the second time. A body that masks a row which the test finds
    active would then never end.
    """

    def sums_in(steps: Sequence[Step]) -> list[Node]:
        return [x for step in steps for x in nest.nodes_in(step) if x.name in _ROUNDED_SUMS]

    def reusing(step: Step) -> list[Step]:
        if not isinstance(step, Loop) or not (tested := sums_in(step.test)):
            return [step]
        terms = Terms().run(x for own in step.steps for x in nest.nodes_in(own))
        known = {terms.of(x.outputs[0]): x.outputs for x in tested if x in step.test}
        copies: dict[Step, Step] = {
            x: node_like(x, lax.copy_p, earlier, x.outputs)
            for x in sums_in(step.body)
            if (earlier := known.get(terms.of(x.outputs[0])))
        }
        return [nest.rewritten(step, lambda x: [copies.get(x, x)])]

    (changed,) = reusing(nest.rewritten(loop, reusing))
    assert isinstance(changed, Loop)
    return changed


def _differing_unseen(vote: Node, loop: Loop, rows: Rows) -> list[Value]:
    """The values that a row's own vote sways, but which lack the axes of the rows that voted."""
    swayed: dict[Value, list[Value]] = collections.defaultdict(list)
    for step in nest.walk(loop):
        if isinstance(step, Node):
            sources = step.inputs
        else:
            sources = (
                [step.index] if isinstance(step, Choice) else [*filter(None, [step.predicate])]
            )
            for source, target in step.flows:
                swayed[source].append(target)
        for x in sources:
            swayed[x] += step.outputs
    voters = set(filter(None, rows.axes.get(vote.inputs[0], ())))
    return reachable(
        vote.outputs, lambda x: (y for y in swayed[x] if not voters <= {*rows.axes[y]})
    )
