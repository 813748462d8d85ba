"""Replaces a vote among all rows, `any(active)`, with each row's own predicate.

Equinox writes a loop under `vmap` with such a vote. It is replaced where `proofs.py` shows that a
finished row would only have idled, or where a library's vote is known to be harmless.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence, Set

from jax import lax

from jax_cwise._compiler.ir.graph import Node, Value, live_among, node_like, reachable
from jax_cwise._compiler.ir.primitives import own_vote_p
from jax_cwise._compiler.loops.nest import libraries, structure
from jax_cwise._compiler.loops.nest.structure import Equation, Loop
from jax_cwise._compiler.loops.rows.layout import Rows
from jax_cwise._compiler.loops.stopping import proofs
from jax_cwise._compiler.loops.stopping.symbolic import Terms

_ROUNDED_SUMS = "reduce_sum", "reduce_prod", "dot_general"


@dataclasses.dataclass(frozen=True)
class Votes:
    proved: Mapping[Node, proofs.Proof] = dataclasses.field(default_factory=dict)
    harmless: Sequence[Node] = ()  # These are trusted without a proof.

    @property
    def flags(self) -> list[Value]:
        return [*(x.guard for x in self.proved.values()), *(x.inputs[0] for x in self.harmless)]

    @property
    def needs_lockstep(self) -> Value | None:
        """The result of the vote after which idle steps still change what is read, if any."""
        idling = (vote for vote, proof in self.proved.items() if not proof.changes_nothing)
        return next((vote.outputs[0] for vote in idling), None)

    def replace_in(self, loop: Loop) -> Loop:
        """A row votes with the guard that masks its step, so that the two cannot disagree."""

        def replacement(vote: Equation) -> list[Equation]:
            if isinstance(vote, Node) and (vote in self.proved or vote in self.harmless):
                flags = [self.proved[vote].guard] if vote in self.proved else vote.inputs
                return [node_like(vote, own_vote_p, flags, vote.outputs)]
            return [vote]

        return structure.rewrite(loop, replacement)

    def hold_for(self, loop: Loop, rows: Rows, wanted: Set[Value]) -> bool:
        """Returns whether each row has one flag, and no shared result now differs by row."""
        for vote, proof in self.proved.items():
            (flags,) = vote.inputs
            if flags in rows.axes and (
                rows.size_in_a_row(flags) > 1 or rows.axes[flags] != rows.axes[proof.guard]
            ):
                return False
        swayed = (y for x in self.harmless for y in _shared_values_swayed_by(x, loop, rows))
        return wanted.isdisjoint(swayed)


def find_votes(loop: Loop, before: Sequence[Node], wanted: Set[Value]) -> Votes:
    """`before` is the program up to the loop, and `wanted` is what the rest of it reads."""
    votes = list(filter(proofs.is_a_vote, structure.nodes_in(loop)))
    read, proved = set(wanted), dict[Node, proofs.Proof]()
    for x in structure.walk(loop):
        read.update(x.inputs, () if isinstance(x, Node) else x.inner_results)

    def visit(equations: Sequence[Equation], terms: Terms) -> None:
        for x in equations:
            proof = proofs.prove(x, terms, read) if isinstance(x, Loop) else None
            if proof and (proof.changes_nothing or x is loop):  # Only a whole kernel can run twice.
                proved[proof.vote] = proof
            if not isinstance(x, Node):
                visit(x.equations, terms.given({}))
            terms.run([x])

    if votes:
        visit([loop], Terms().run(live_among(before, loop.inputs)[0]))
    unproved = (x for x in votes if x not in proved)
    return Votes(proved, [x for x in unproved if libraries.is_a_harmless_vote(x, loop)])


def reuse_the_tests_sums(loop: Loop) -> Loop:
    """Gives a while_loop's body the sums of its test, where the body would take them again.

    A team may add in another order the second time. A body that masks a row which the test finds
    active would then never end.
    """
    if not (tested := [x for x in loop.test if isinstance(x, Node) and x.name in _ROUNDED_SUMS]):
        return loop
    terms = Terms().run(structure.nodes_in(loop))
    known = {terms.of(x.outputs[0]): x.outputs for x in tested}
    copies: dict[Equation, Equation] = {
        x: node_like(x, lax.copy_p, earlier, x.outputs)
        for x in structure.nodes_in(*loop.body)
        if x.name in _ROUNDED_SUMS and (earlier := known.get(terms.of(x.outputs[0])))
    }
    return structure.rewrite(loop, lambda x: [copies.get(x, x)])


def _shared_values_swayed_by(vote: Node, loop: Loop, rows: Rows) -> list[Value]:
    """Returns the values that depend on a row's own vote, but lack the voters' axes."""
    dependants: dict[Value, list[Value]] = collections.defaultdict(list)
    for equation in structure.walk(loop):
        read = equation.inputs if isinstance(equation, Node) else [equation.predicate]
        for x in filter(None, read):
            dependants[x] += equation.outputs
        for source, target in () if isinstance(equation, Node) else equation.flows:
            dependants[source].append(target)
    voters = set(filter(None, rows.axes.get(vote.inputs[0], ())))
    return reachable(
        vote.outputs, lambda x: (y for y in dependants[x] if not voters <= {*rows.axes[y]})
    )
