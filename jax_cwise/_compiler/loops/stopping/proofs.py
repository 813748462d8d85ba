"""Proves that a row which has voted to end a loop keeps doing so, and that it then only idles.

The proof runs one step symbolically, assuming that the row's flag is false, and checks that each
carry which is read afterwards comes back unchanged. Equinox masks its step by a carried flag and
tests another, so the proof also shows by induction that the two agree.

A proof follows one row, and takes all of that row's flags to be equal. So it holds only if the axes
of the flags turn out to be row axes, which `Votes.hold_for` checks.
"""

import dataclasses
from collections.abc import Hashable, Set
from typing import NamedTuple

from jax_cwise._compiler.ir.graph import Node, Value
from jax_cwise._compiler.loops.nest.structure import Carry, Loop
from jax_cwise._compiler.loops.stopping.symbolic import FALSE, TRUE, Term, Terms


class Proof(NamedTuple):
    vote: Node
    guard: Value  # The flags that mask a step. They are false once the row has voted no.
    changes_nothing: bool  # Whether the steps after that leave every result unchanged.


def is_a_vote(node: Node) -> bool:
    if node.name != "reduce_or" or not node.outputs[0].is_scalar:
        return False
    return node.inputs[0].aval.dtype == bool and node.inputs[0].aval.size != 1


def prove(loop: Loop, outside: Terms, read: Set[Value]) -> Proof | None:
    # With two votes, one row's flag in the first and another's in the second could keep it going.
    match [x for x in loop.test if isinstance(x, Node) and is_a_vote(x)]:
        case [vote] if (prover := _Prover(loop, vote, outside)).ends_with_the_vote():
            carried = [x.current for x in loop.carries if prover.follows_the_flags(x)]
            proofs = filter(None, (prover.proof_by(x, read) for x in (*carried, *vote.inputs)))
            return max(proofs, key=lambda proof: proof.changes_nothing, default=None)
    return None


@dataclasses.dataclass
class _Prover:
    loop: Loop
    vote: Node
    outside: Terms

    def ends_with_the_vote(self) -> bool:
        """Returns whether the test fails if no row votes yes."""
        assert self.loop.predicate is not None
        terms, (verdict,) = self._after_the_test(Terms(), "current"), self.vote.outputs
        after_a_no = terms.assuming(terms.of(verdict), FALSE).run(self.loop.test)
        return after_a_no.of(self.loop.predicate) == Term(FALSE, ())

    def follows_the_flags(self, carry: Carry) -> bool:
        """Returns whether the carry starts as the vote's flags, and equals them while true."""
        (flags,) = self.vote.inputs
        if carry.current.aval.dtype != bool or carry.current.shape != flags.shape:
            return False
        if self._after_the_test(self.outside, "first").of(flags) != self.outside.of(carry.first):
            return False
        terms = self._after_a_step_with(carry.current, TRUE)
        return self._after_the_test(terms, "next").of(flags) == terms.of(carry.next)

    def proof_by(self, guard: Value, read: Set[Value]) -> Proof | None:
        """Returns a proof if a step with a false guard leaves it false, and the flags unchanged."""
        (flags,), terms = self.vote.inputs, self._after_a_step_with(guard, FALSE)
        after = self._after_the_test(terms, "next")
        if after.of(guard).source != FALSE or after.of(flags) != terms.of(flags):
            return None
        kept = (x for x in self.loop.carries if x.last in read)
        return Proof(self.vote, guard, all(terms.of(x.next) == terms.of(x.current) for x in kept))

    def _after_the_test(self, terms: Terms, state: str) -> Terms:
        """Runs the test on the `first`, `current` or `next` values of the carries."""
        given = {x.current: terms.of(getattr(x, state)) for x in self.loop.carries}
        return terms.given(given).run(self.loop.test)

    def _after_a_step_with(self, guard: Value, flag: Hashable) -> Terms:
        # Equal arrays from outside may lie along different axes, and so may flags made from them.
        is_carried = any(x.current is guard for x in self.loop.carries)
        terms = self._after_the_test(self.outside if is_carried else Terms(), "current")
        return terms.assuming(terms.of(guard), flag).run(self.loop.equations)
