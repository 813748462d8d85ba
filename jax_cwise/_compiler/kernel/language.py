"""The statements of the kernel language.

A program is in SSA form, with structured control flow. Each scalar is assigned once, and a loop
passes its variables from one iteration to the next as `lax.scan` passes its carry.
"""

import collections
import dataclasses
import enum
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

BOOL = np.dtype(bool)
KEY = np.dtype(np.uint64)  # A random key is one scalar, with its first word in the low half.
POSITION = np.dtype(np.int64)  # The type of an index into a whole array.
LANE = np.dtype(np.int32)  # The type of an index that differs between the threads of a team.


@dataclasses.dataclass(frozen=True, eq=False)
class Scalar:
    dtype: np.dtype
    literal: np.ndarray | None = None
    is_constant: bool = False  # It depends only on literals, so the target's compiler will fold it.
    bound: int = 0  # If this is not 0, the scalar is an index in `range(bound)`.


class Offset(NamedTuple):
    """An affine expression: a constant, plus each index times its stride."""

    constant: int = 0
    terms: tuple[tuple[Scalar, int], ...] = ()

    def plus(self, index: "Index", stride: int = 1) -> "Offset":
        if isinstance(index, Offset):
            scaled = [(x, factor * stride) for x, factor in index.terms if stride]
            return Offset(self.constant + index.constant * stride, (*self.terms, *scaled))
        if not isinstance(index, Scalar):
            return Offset(self.constant + int(index) * stride, self.terms)
        return Offset(self.constant, (*self.terms, (index, stride))) if stride else self

    def at(self, index: Scalar, value: int) -> "Offset":
        """Returns the offset where one of its indices has this value."""
        rest = tuple(term for term in self.terms if term[0] is not index)
        return Offset(self.constant + value * self.stride_of(index), rest)

    def stride_of(self, index: Scalar) -> int:
        return sum(stride for x, stride in self.terms if x is index)

    @property
    def indices(self) -> list[Scalar]:
        return [index for index, _ in self.terms]


Index = int | Scalar | Offset


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Space(enum.Enum):
    OPERAND = enum.auto()  # Nothing writes it until the thread has finished reading it.
    RESULT = enum.auto()
    IN_PLACE = enum.auto()  # A result that holds a loop's carry throughout, and so is read too.
    LOCAL = enum.auto()  # Private to a thread.
    SHARED = enum.auto()  # Private to a team. What has been read at an offset never changes.
    SCRATCH = enum.auto()  # The same, but in a result that nothing reads afterwards.


@dataclasses.dataclass(frozen=True, eq=False)
class Memory:
    """An array that is addressed by flat offsets, in row-major order."""

    space: Space
    dtype: np.dtype
    shape: tuple[int, ...]
    contents: np.ndarray | None = None  # The elements of a constant table.
    # The dtype and shape of XLA's buffer, if it sees these bytes in another way.
    stands_for: tuple[np.dtype, tuple[int, ...]] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def type_in_xla(self) -> tuple[np.dtype, tuple[int, ...]]:
        return self.stands_for or (self.dtype, self.shape)

    def offset_at(self, *leading: Index) -> Offset:
        """Returns where the part with these leading indices starts."""
        offset = Offset()
        for index, stride in zip(leading, contiguous_strides(self.shape), strict=False):
            offset = offset.plus(index, stride)
        return offset


class Compute(NamedTuple):
    result: Scalar
    operation: str  # See `operations.py`.
    operands: Sequence[Scalar]
    params: Mapping[str, Any] = {}


class Load(NamedTuple):
    result: Scalar
    memory: Memory
    offset: Offset


class Store(NamedTuple):
    value: Scalar
    memory: Memory
    offset: Offset
    predicates: Sequence[Scalar] = ()  # Nothing is stored unless all of these are true.


class Declare(NamedTuple):
    memory: Memory


class Barrier(NamedTuple):
    """Makes each thread of a team wait for the others."""

    across_the_cluster: bool = False  # It waits for the other teams of its row too.


class Variable(NamedTuple):
    """A loop-carried scalar: before the loop, in the body, at the body's end, and afterwards."""

    first: Scalar
    current: Scalar
    next: Scalar
    last: Scalar


class Unrolling(NamedTuple):
    """Asks for a copy of a loop's body for each value of a variable in `range(limit)`."""

    variable: Variable
    limit: int


class Prefetch(NamedTuple):
    """Asks for some of a counted loop's loads to be issued ahead of their iterations."""

    loads: Sequence[Load] = ()
    depth: int = 1  # The iterations that are loaded into registers at once.
    lead: int = 0  # How many iterations beyond those the cache is filled.


class Repeat(NamedTuple):
    """A loop over `range(counter.bound)`, or with no counter, one that ends at an `ExitUnless`."""

    variables: Sequence[Variable]
    body: "Block"
    counter: Scalar | None
    reverse: bool = False
    unrolling: Unrolling | None = None
    prefetch: Prefetch = Prefetch()
    # No thread touches in the loop what another writes in it, so it needs no barrier inside.
    is_parallel: bool = False
    # If the whole team is taking sums here, their operation. Each variable starts at its identity.
    combiner: str | None = None


class ExitUnless(NamedTuple):
    predicate: Scalar


class Case(NamedTuple):
    body: "Block"
    results: Sequence[Scalar]


class Switch(NamedTuple):
    """Runs the case with this number, or the last case if there is none."""

    results: Sequence[Scalar]
    number: Scalar
    cases: Sequence[Case]


Statement = Compute | Load | Store | Declare | Barrier | Repeat | ExitUnless | Switch
Block = Sequence[Statement]


class Program(NamedTuple):
    """A body that runs once for each row of a grid, on each thread of that row's team."""

    coordinates: Sequence[Scalar]  # The row's position. Neighbouring rows differ in the last one.
    lane: Scalar  # The thread's number in its team.
    body: Block
    operands: Sequence[Memory] = ()
    results: Sequence[Memory] = ()
    overwritten: int = 0  # This many of the last results take the buffers of the last operands.
    shared_offsets: Mapping[Memory, int] = {}  # Each array's first byte in a team's shared memory.
    # The teams of one row. If there are several, the last coordinate is theirs.
    cluster_size: int = 1
    spilled_arrays: int = 0  # How many were moved to scratch, for want of shared memory.

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(x.bound for x in self.coordinates)

    @property
    def team_size(self) -> int:
        return self.lane.bound

    @property
    def threads(self) -> int:
        return math.prod(self.grid) * self.team_size

    @property
    def scratch_arrays(self) -> int:
        """They are the first of the results."""
        return sum(x.space is Space.SCRATCH for x in self.results)

    @property
    def shared_bytes(self) -> int:
        return max((start + x.bytes for x, start in self.shared_offsets.items()), default=0)


def blocks_in(statement: Statement) -> list[Block]:
    if isinstance(statement, Switch):
        return [case.body for case in statement.cases]
    return [statement.body] if isinstance(statement, Repeat) else []


def map_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    if isinstance(statement, Switch):
        return statement._replace(cases=[x._replace(body=change(x.body)) for x in statement.cases])
    if isinstance(statement, Repeat):
        return statement._replace(body=change(statement.body))
    return statement


def walk(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in blocks_in(statement):
            yield from walk(inner)


def reads_of(statement: Statement) -> list[Scalar]:
    """Returns the statement's operands and its blocks' results, but not what those blocks read."""
    match statement:
        case Compute():
            return list(statement.operands)
        case Load():
            return statement.offset.indices
        case Store():
            return [statement.value, *statement.offset.indices, *statement.predicates]
        case Repeat():
            return [x for variable in statement.variables for x in (variable.first, variable.next)]
        case ExitUnless():
            return [statement.predicate]
        case Switch():
            return [statement.number, *(x for case in statement.cases for x in case.results)]
    return []


def results_of(statement: Statement) -> list[Scalar]:
    match statement:
        case Compute() | Load():
            return [statement.result]
        case Repeat():
            return [variable.last for variable in statement.variables]
        case Switch():
            return list(statement.results)
    return []


def arguments_of_the_body(loop: Repeat) -> list[Scalar]:
    return [*filter(None, [loop.counter]), *(variable.current for variable in loop.variables)]


def declared_in(block: Block, space: Space) -> list[Memory]:
    return [x.memory for x in walk(block) if isinstance(x, Declare) and x.memory.space is space]


def count_uses(block: Block) -> collections.Counter[Scalar]:
    return collections.Counter(x for statement in walk(block) for x in reads_of(statement))
