"""What one custom call computes. Its leaves are independent, and so share their launches."""

import math
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from jax_cwise._compiler.leaves.codegen.patterns import Pattern
from jax_cwise._compiler.leaves.codegen.program import LeafProgram
from jax_cwise._core.shapes import Shape


class Pack(NamedTuple):
    """A vector that holds many arrays. It is one operand, and one result if it is written."""

    number: int
    dtype: np.dtype
    size: int
    is_written: bool


class Place(NamedTuple):
    pack: Pack
    offset: int  # In elements.


class Leaf(NamedTuple):
    """One leaf of a call.

    Its operands are the program's arrays, and then the buffers whose slabs it writes. Its results
    are the outputs, and then the totals if they are arrays. An array or output that has a place in
    a pack is neither an operand nor a result.
    """

    shape: Shape
    patterns: Sequence[Pattern | None] = ()  # For each array. None is no broadcast.
    kept: Pattern | None = None  # The axes of the totals, or None if they are scalars.
    slabs: Sequence[int] = ()  # The length of each history: first those read, then those written.
    in_place: Mapping[int, int] = {}  # For outputs, the arrays whose buffers they take.
    read_at: Mapping[int, Place] = {}  # For arrays.
    written_at: Mapping[int, Place] = {}  # For outputs.

    @property
    def size(self) -> Any:
        return math.prod(self.shape)


class Twins(NamedTuple):
    """Leaves that share a program. Each scalar total is one result, a vector over the leaves."""

    program: LeafProgram
    leaves: Sequence[Leaf]
    constants: Mapping[int, np.ndarray] = {}  # Scalars that are the same literal for every leaf.
    per_leaf: Set[int] = frozenset()  # Scalars that are passed as a vector over the leaves.
    # Whether the vectors may hold any number of partial totals, as only a fold reads them.
    unfinished: bool = False

    @property
    def passed(self) -> list[int]:
        """The scalars that are operands."""
        return [k for k in range(len(self.program.scalars)) if k not in self.constants]

    @property
    def vector_dtypes(self) -> list[np.dtype]:
        return self.program.total_dtypes if self.leaves[0].kept is None else []


Call = Sequence[Twins]


def packs_of(call: Call) -> list[Pack]:
    leaves = (leaf for twins in call for leaf in twins.leaves)
    places = (x for leaf in leaves for x in (*leaf.read_at.values(), *leaf.written_at.values()))
    return sorted({place.pack for place in places})
