"""What one thread does, in single numbers. Only a loop's carries ever change their values."""

import collections
import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jax_cwise._core import cost

POSITION = np.dtype(np.int64)
LANE = np.dtype(np.int32)  # That of the indices that differ between the threads of a team.


@dataclasses.dataclass(frozen=True, eq=False)
class Scalar:
    dtype: np.dtype
    literal: np.ndarray | None = None
    is_constant: bool = False  # Whether the C++ compiler can work it out.
    below: int | None = None  # For an index: it is less than this, and not negative.

    @property
    def registers(self) -> int:
        return 0 if self.is_constant else -(-self.dtype.itemsize // 4)


class Offset(NamedTuple):
    """A constant, plus multiples of indices."""

    constant: int = 0
    terms: tuple[tuple[Scalar, int], ...] = ()

    def plus(self, index: "Index", stride: int) -> "Offset":
        if isinstance(index, Offset):
            scaled = [(x, own * stride) for x, own in index.terms if stride]
            return Offset(self.constant + index.constant * stride, (*self.terms, *scaled))
        if not isinstance(index, Scalar):
            return Offset(self.constant + int(index) * stride, self.terms)
        return Offset(self.constant, (*self.terms, (index, stride))) if stride else self

    @property
    def indices(self) -> list[Scalar]:
        return [index for index, _ in self.terms]


Index = int | Scalar | Offset


class Space(enum.Enum):
    OPERAND = enum.auto()  # Nothing writes it before the thread has done with it.
    RESULT = enum.auto()
    IN_PLACE = enum.auto()  # A result that starts as an operand, and holds a carry throughout.
    LOCAL = enum.auto()
    SHARED = enum.auto()  # A team's own. Each element is written once, before any is read.


@dataclasses.dataclass(frozen=True, eq=False)
class Memory:
    space: Space
    dtype: np.dtype
    size: int
    contents: np.ndarray | None = None  # Those of a constant, which the source then holds.

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


class Compute(NamedTuple):
    result: Scalar
    text: str  # C++, with `{0}` for the first operand.
    operands: Sequence[Scalar]
    size: int  # Roughly, in instructions.
    primitive: str = ""


class Load(NamedTuple):
    result: Scalar
    memory: Memory
    offset: Offset


class Store(NamedTuple):
    value: Scalar
    memory: Memory
    offset: Offset
    conditions: Sequence[Scalar]


class Declare(NamedTuple):
    memory: Memory


class Barrier(NamedTuple):
    """Each thread of a team waits here for the others."""


class Variable(NamedTuple):
    first: Scalar
    current: Scalar
    next: Scalar
    last: Scalar


class Stages(NamedTuple):
    """A loop's variable that goes up by one, from 0 or more, and ends it at `limit` or before."""

    variable: Variable
    limit: int


class Repeat(NamedTuple):
    """A scan, or with no counter, a loop that goes on until an `ExitUnless`."""

    variables: Sequence[Variable]
    body: "Block"
    counter: Scalar | None
    reverse: bool
    stages: Stages | None = None


class ExitUnless(NamedTuple):
    predicate: Scalar


class Case(NamedTuple):
    body: "Block"
    results: Sequence[Scalar]


class Switch(NamedTuple):
    results: Sequence[Scalar]
    number: Scalar
    cases: Sequence[Case]


Statement = Compute | Load | Store | Declare | Barrier | Repeat | ExitUnless | Switch
Block = Sequence[Statement]


class Program(NamedTuple):
    thread: Scalar  # Its number, which is below the number of threads.
    body: Block
    team: int = 1
    places: Mapping[Memory, int] = {}  # The first byte of each array in a team's shared memory.

    @property
    def shared_bytes(self) -> int:
        return max((start + x.bytes for x, start in self.places.items()), default=0)


def is_searched(memory: Memory) -> bool:
    """Whether it stays in registers, where an index is compared with each position."""
    return memory.space is Space.LOCAL and memory.size <= cost.MOST_SEARCHED_ELEMENTS


def blocks_in(statement: Statement) -> list[Block]:
    if isinstance(statement, Switch):
        return [case.body for case in statement.cases]
    return [statement.body] if isinstance(statement, Repeat) else []


def with_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    if isinstance(statement, Switch):
        return statement._replace(cases=[x._replace(body=change(x.body)) for x in statement.cases])
    return (
        statement._replace(body=change(statement.body))
        if isinstance(statement, Repeat)
        else statement
    )


def walk(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in blocks_in(statement):
            yield from walk(inner)


def reads_of(statement: Statement) -> list[Scalar]:
    """Those of the statements within it are not included, but the results of its blocks are."""
    match statement:
        case Compute():
            return list(statement.operands)
        case Load():
            return statement.offset.indices
        case Store():
            return [statement.value, *statement.offset.indices, *statement.conditions]
        case Repeat():
            return [x for own in statement.variables for x in (own.first, own.next)]
        case ExitUnless():
            return [statement.predicate]
        case Switch():
            return [statement.number, *(x for case in statement.cases for x in case.results)]
    return []


def declared_in(block: Block, space: Space) -> list[Memory]:
    return [x.memory for x in walk(block) if isinstance(x, Declare) and x.memory.space is space]


def uses_in(block: Block) -> collections.Counter[Scalar]:
    return collections.Counter(x for own in walk(block) for x in reads_of(own))


def results_of(statement: Statement) -> list[Scalar]:
    match statement:
        case Compute() | Load():
            return [statement.result]
        case Repeat():
            return [variable.last for variable in statement.variables]
        case Switch():
            return list(statement.results)
    return []


def given_to_the_body(loop: Repeat) -> list[Scalar]:
    counter = [loop.counter] if loop.counter else []
    return [*counter, *(variable.current for variable in loop.variables)]


def free_in(block: Block, results: Iterable[Scalar]) -> set[Scalar]:
    """Returns the scalars that a block with these results reads, and does not make."""
    free = set(results)
    for statement in reversed(block):
        free.difference_update(results_of(statement))
        free |= read_from_outside(statement)
    return free


def read_from_outside(statement: Statement) -> set[Scalar]:
    match statement:
        case Repeat(variables, body):
            inside = free_in(body, (x.next for x in variables))
            return inside.difference(given_to_the_body(statement)).union(x.first for x in variables)
        case Switch(_, number, cases):
            return {number}.union(*(free_in(*case) for case in cases))
    return set(reads_of(statement))
