"""What one custom call computes. Its leaves are independent, and so share their launches."""

import math
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from jax_cwise._compiler.leaves.codegen.patterns import Pattern
from jax_cwise._compiler.leaves.codegen.program import Program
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
    """Its operands are the program's arrays, and then the buffers whose slabs it writes.

    Its results are the outputs, and then the totals if they are arrays. Arrays and outputs that
    have a place in a pack are neither.
    """

    shape: Shape
    patterns: Sequence[Pattern | None] = ()  # For each array. None is no broadcast.
    kept: Pattern | None = None  # The axes of the totals, or None if they are scalars.
    slabs: Sequence[int] = ()  # Those of each buffer with a slab that is read, and then written.
    in_place: Mapping[int, int] = {}  # For outputs, the arrays whose buffers they take.
    read_at: Mapping[int, Place] = {}  # For arrays.
    written_at: Mapping[int, Place] = {}  # For outputs.

    @property
    def size(self) -> Any:
        return math.prod(self.shape)


class Twins(NamedTuple):
    """Each of their scalar totals is one result, a vector over the leaves."""

    program: Program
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
    places = (x for leaf in leaves for own in (leaf.read_at, leaf.written_at) for x in own.values())
    return sorted({place.pack for place in places})
