"""A flat graph of equations, each sorted by what a kernel could do with it.

An array that holds one value throughout, such as a broadcast scalar, is represented by that
scalar, and a reshape that moves nothing by its operand. So a value's shape need not be the one that
an equation expects. Whatever needs that shape broadcasts or reshapes the value again.
"""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.source_info_util import SourceInfo

from jax_cwise._core import dtypes
from jax_cwise._core.sharding import Aval
from jax_cwise._fuse.codegen.patterns import Pattern
from jax_cwise._fuse.planner import primitives

T = TypeVar("T")

Jaxpr = Any  # Closed. JAX 0.12 has one class where earlier versions have two.

# Its rules are in `frontend/primitive.py`.
fuse_p = Primitive("cwise_fuse")

BROADCASTS = "broadcasts an array that is sharded, or along too many separate axes"


class Kind(enum.Enum):
    MAP = enum.auto()  # Elementwise, with at least one array.
    REDUCE = enum.auto()  # Over all of an array's axes, or some.
    PUT = enum.auto()  # Replaces one row of a buffer.
    SCALAR = enum.auto()  # Elementwise, on scalars.
    FOLD = enum.auto()  # The equation's primitive, repeated over any number of scalars.
    STACK = enum.auto()  # From scalars to a vector.
    OTHER = enum.auto()


# Printing a value would print every path that leads to it.
@dataclasses.dataclass(eq=False, repr=False)
class Value:
    aval: Aval
    node: "Node | None" = None
    constant: Any = None

    @property
    def shape(self) -> tuple[Any, ...]:
        """A token has none, and passes for an empty array, which no kernel touches."""
        return getattr(self.aval, "shape", (0,))

    @property
    def is_scalar(self) -> bool:
        return self.shape == ()


class Read(NamedTuple):
    """How a kernel comes by an operand: as `source`, a broadcast of it, or one of its rows."""

    source: Value
    pattern: Pattern | None = None
    row: Value | None = None

    @property
    def is_whole(self) -> bool:
        return self.pattern is None and self.row is None


class Destination(NamedTuple):
    buffer: Value
    row: Value
    clamps: bool  # Otherwise nothing is written to a row that does not exist.


@dataclasses.dataclass(eq=False)
class Node:
    kind: Kind
    eqn: JaxprEqn
    inputs: list[Value]
    position: int
    origin: SourceInfo  # The outermost of the inlined calls round it, with the scopes of them all.
    outputs: list[Value] = dataclasses.field(default_factory=list)
    reason: str = ""  # Why an OTHER is not in a region.
    # What a region needs. XLA runs the equation on `inputs`.
    reads: Sequence[Read] = ()
    kept: Pattern | None = None  # The axes of a REDUCE's result, unless that is a scalar.
    destination: Destination | None = None  # That of a PUT.

    @property
    def name(self) -> str:
        """That of the primitive, if it is one of JAX's."""
        return primitives.name_of(self.eqn.primitive)

    @property
    def in_a_region(self) -> bool:
        return self.kind in (Kind.MAP, Kind.REDUCE, Kind.PUT)

    @property
    def streamed(self) -> list[Value]:
        """The arrays of which it needs just the element at hand, which may be in a register."""
        return [x.source for x in self.reads if x.is_whole and not x.source.is_scalar]

    @property
    def may_round(self) -> bool:
        source, result = self.inputs[0].aval.dtype, self.outputs[0].aval.dtype
        if self.name == "convert_element_type" and source in dtypes.FLOAT.members:
            return result.itemsize <= source.itemsize
        return result in dtypes.FLOAT.members and self.name not in ("abs", "neg")

    @property
    def is_elementwise(self) -> bool:
        """True also of work that kernels could do, but for a broadcast."""
        return self.kind is Kind.MAP or self.reason == BROADCASTS


class Move(NamedTuple):
    """Says of a node that it only copies an array into the buffer of the argument `old`."""

    old: Value
    waits: bool  # Otherwise it may share a pass with the last work on `old`.


@dataclasses.dataclass
class Graph:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    has_expanded_ops: bool  # Whether any op of ours has become its jnp definition.
    moves: dict[Node, Move] = dataclasses.field(default_factory=dict)
    in_packs: frozenset[Value] = frozenset()  # The inputs and outputs that are packed leaves.

    def most_before(self, counts: Callable[[Node], bool]) -> dict[Node, int]:
        """For each node, the most nodes that count on any path to it."""
        most: dict[Node, int] = {}
        for node in self.nodes:
            sources = (x.node for x in node.inputs if x.node is not None)
            most[node] = max((most[source] + counts(source) for source in sources), default=0)
        return most


def types_in(eqn: JaxprEqn) -> list[Aval]:
    """Those of the operands, and then of the results."""
    return [atom.aval for atom in (*eqn.invars, *eqn.outvars)]


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> list[T]:
    """The starts, and all that steps to a neighbour lead to, nearest first."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for item in found:  # It grows as we go.
        for neighbour in neighbours(item):
            if neighbour not in seen:
                seen.add(neighbour)
                found.append(neighbour)
    return found


def literal(value: Value) -> np.ndarray | None:
    """The value of a scalar that is known now."""
    if value.is_scalar and isinstance(value.constant, int | float | np.ndarray | np.generic):
        with np.errstate(over="ignore"):
            return np.asarray(value.constant).astype(value.aval.dtype)
    return None


def identity_of(value: Value) -> Hashable:
    """The value, or its bits if it is a literal, since each use of one is a value of its own."""
    return value if (x := literal(value)) is None else (x.dtype, x.tobytes())
