"""Proves that a row which votes to end a loop does so from then on, and that it only idles.

It assumes that the row's flag is false, and looks whether each carry that is read comes back with
the term that it had. Equinox masks by a carried flag and tests another, so it also proves by
induction that the two agree.

A proof follows one row, and takes all of its flags to be alike. So it holds only if the axes of
those flags turn out to be row axes.
"""

import dataclasses
from collections.abc import Hashable, Set
from typing import NamedTuple

from jax_cwise._compiler.ir.graph import Node, Value
from jax_cwise._compiler.loops.nest import Carry, Loop
from jax_cwise._compiler.loops.terms import FALSE, TRUE, Term, Terms


class Proof(NamedTuple):
    vote: Node
    guard: Value  # Flags that are false from the step in which the row first votes no.
    changes_nothing: bool  # Whether the steps after that leave all that is read as it is.


def is_a_vote(node: Node) -> bool:
    if node.name != "reduce_or" or not node.outputs[0].is_scalar:
        return False
    return node.inputs[0].aval.dtype == bool and node.inputs[0].aval.size != 1


def prove(loop: Loop, outside: Terms, read: Set[Value]) -> Proof | None:
    # With two, one row's flag in the first and another's in the second could keep a loop going.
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
        """Whether the test fails if no row votes yes."""
        assert self.loop.predicate is not None
        terms, (verdict,) = self._tested(Terms(), "current"), self.vote.outputs
        after_a_no = terms.assuming(terms.of(verdict), FALSE).run(self.loop.test)
        return after_a_no.of(self.loop.predicate) == Term(FALSE, ())

    def follows_the_flags(self, carry: Carry) -> bool:
        """Whether the carry starts as the flags of the vote, and equals them while it is true."""
        (flags,) = self.vote.inputs
        if carry.current.aval.dtype != bool or carry.current.shape != flags.shape:
            return False
        if self._tested(self.outside, "first").of(flags) != self.outside.of(carry.first):
            return False
        terms = self._step_given(carry.current, TRUE)
        return self._tested(terms, "next").of(flags) == terms.of(carry.next)

    def proof_by(self, guard: Value, read: Set[Value]) -> Proof | None:
        (flags,), terms = self.vote.inputs, self._step_given(guard, FALSE)
        after = self._tested(terms, "next")
        if after.of(guard).source != FALSE or after.of(flags) != terms.of(flags):
            return None
        kept = (x for x in self.loop.carries if x.last in read)
        return Proof(self.vote, guard, all(terms.of(x.next) == terms.of(x.current) for x in kept))

    def _tested(self, terms: Terms, state: str) -> Terms:
        """After the test, on the `first`, `current` or `next` values of the carries."""
        given = {x.current: terms.of(getattr(x, state)) for x in self.loop.carries}
        return terms.given(given).run(self.loop.test)

    def _step_given(self, guard: Value, flag: Hashable) -> Terms:
        # Equal arrays from outside may lie along different axes, and so may flags made from them.
        is_carried = any(x.current is guard for x in self.loop.carries)
        terms = self._tested(self.outside if is_carried else Terms(), "current")
        return terms.assuming(terms.of(guard), flag).run(self.loop.steps)
