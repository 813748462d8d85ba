"""A graph whose nodes are sorted by what a kernel could do with them.

A slab is `buffer[i]` for a traced `i`, as in a history. An array that holds one value throughout,
such as a broadcast scalar, is represented by that scalar, and a reshape that moves nothing by its
operand. So a value's shape need not be the one that an equation expects. Whatever needs that shape
broadcasts or reshapes the value again.
"""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax_cwise._compiler.ir.graph import Graph, Node, Value
from jax_cwise._compiler.ir.primitives import Trait
from jax_cwise._compiler.ir.printer import Printer
from jax_cwise._compiler.ir.setting import Argument, Setting
from jax_cwise._compiler.leaves.codegen.call import Pack, Place
from jax_cwise._compiler.leaves.codegen.patterns import Pattern
from jax_cwise._compiler.reasons import Reason
from jax_cwise._core import dtypes
from jax_cwise._core.sharding import Aval


class Kind(enum.Enum):
    MAP = enum.auto()  # Elementwise, with at least one array.
    REDUCE = enum.auto()  # Over all of an array's axes, or some.
    PUT = enum.auto()  # Replaces one slab of a buffer.
    SCALAR = enum.auto()  # Elementwise, on scalars.
    FOLD = enum.auto()  # The equation's primitive, repeated over any number of scalars.
    STACK = enum.auto()  # From scalars to a vector.
    OTHER = enum.auto()


class Read(NamedTuple):
    """How a kernel reads an operand: as `source`, as a broadcast of it, or as one of its slabs."""

    source: Value
    pattern: Pattern | None = None
    slab: Value | None = None

    @property
    def is_whole(self) -> bool:
        return self.pattern is None and self.slab is None


class Destination(NamedTuple):
    buffer: Value
    slab: Value
    clamps: bool  # Otherwise nothing is written to a slab that does not exist.


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Work(Node):
    kind: Kind
    position: int
    reason: Reason | None = None  # Why an OTHER is not in a region.
    # What a region needs. XLA runs the equation on `inputs`.
    reads: Sequence[Read] = ()
    kept: Pattern | None = None  # The axes of a REDUCE's result, unless that is a scalar.
    destination: Destination | None = None  # Where a PUT writes.

    @property
    def in_a_region(self) -> bool:
        return self.kind in (Kind.MAP, Kind.REDUCE, Kind.PUT)

    @property
    def streamed(self) -> list[Value]:
        """The operands that are read element by element, and so can be passed in registers."""
        return [x.source for x in self.reads if x.is_whole and not x.source.is_scalar]

    @property
    def may_round(self) -> bool:
        source, result = self.inputs[0].aval.dtype, self.outputs[0].aval.dtype
        if self.name == "convert_element_type" and source in dtypes.FLOAT.members:
            return result.itemsize <= source.itemsize
        return result in dtypes.FLOAT.members and not self.has(Trait.EXACT)

    @property
    def is_elementwise(self) -> bool:
        """Whether the node is elementwise, even if its broadcast keeps it out of kernels."""
        return self.kind is Kind.MAP or self.reason is Reason.BROADCAST


Makers = Mapping[Value, Work]


class Move(NamedTuple):
    """Marks a copy whose only purpose is to put an array into the buffer of the argument `old`."""

    old: Value
    waits: bool  # Otherwise it may share a pass with the last work on `old`.


class Member(NamedTuple):
    """A leaf in a vector, with the node that unpacks or packs it."""

    value: Value
    aval: Aval
    place: Place
    node: Work

    @property
    def is_uniform(self) -> bool:
        """Whether a scalar stands for the leaf, and so must be copied to every element."""
        return self.value.aval.size != self.aval.size


class Packs(NamedTuple):
    starts: Mapping[Pack, Value | None] = {}  # Each pack's initial argument, or None for zeros.
    ends: Mapping[Value, Pack] = {}  # For each result that is a written pack, that pack.
    unpacked: Sequence[Member] = ()
    packed: Sequence[Member] = ()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class WorkGraph(Graph[Work]):
    """A graph whose inputs and outputs are the function's, followed by the leaves in `packs`."""

    setting: Setting
    changes_nodes: bool  # Whether an op of ours became its definition, or a `cond` a selection.
    moves: Mapping[Value, Move] = dataclasses.field(default_factory=dict)  # By the copy.
    packs: Packs = dataclasses.field(default_factory=Packs)

    @property
    def arguments(self) -> dict[Value, Argument]:
        return dict(zip(self.inputs, self.setting.arguments, strict=True))

    @property
    def results(self) -> list[Value]:
        """The function's results, without the packed leaves."""
        return self.outputs[: len(self.outputs) - len(self.packs.packed)]

    def kind_of(self, x: Value) -> Kind | None:
        return self.makers[x].kind if x in self.makers else None

    def text(self, printer: Printer) -> str:
        return printer.graph(self, ((x.reason or x.kind).name.lower() for x in self.nodes))
