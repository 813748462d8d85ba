"""Writes a program, eliminating common subexpressions and hoisting loop invariants as it goes."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from jax_cwise._compiler.ir.refusal import Obstacle, Refusal
from jax_cwise._compiler.kernel import language, operations
from jax_cwise._compiler.kernel.language import BOOL, LANE, POSITION, Index, Memory, Offset, Scalar

T = TypeVar("T")


@dataclasses.dataclass
class _Scope:
    is_a_loop: bool
    statements: list[language.Statement] = dataclasses.field(default_factory=list)
    available: dict[Hashable, Any] = dataclasses.field(default_factory=dict)


class Builder:
    """Raises a `Refusal` as soon as the program has more than `most_instructions`."""

    def __init__(self, most_instructions: float) -> None:
        self._most_instructions, self._size = most_instructions, 0
        self._scopes = [_Scope(is_a_loop=False)]
        self._depths: dict[Scalar, int] = {}  # The depth of the scope that defines each scalar.
        self._literals: dict[Hashable, Scalar] = {}

    @property
    def statements(self) -> list[language.Statement]:
        return self._scopes[0].statements

    def add(self, statement: language.Statement, depth: int = -1) -> None:
        self._scopes[depth].statements.append(statement)
        self._depths |= dict.fromkeys(language.results_of(statement), depth % len(self._scopes))
        size = operations.size_of(statement) if isinstance(statement, language.Compute) else 2
        self._size += max(size, 1)
        self.reserve(0)

    def reserve(self, instructions: int) -> None:
        """Refuses a program that will be too large, before any time goes into writing it."""
        if self._size + instructions > self._most_instructions:
            raise Refusal(
                Obstacle.TOO_LARGE, detail=(self._size + instructions, self._most_instructions)
            )

    def memoized(self, key: Hashable, make: Callable[[], T], depth: int = -1) -> T:
        """Returns what was made for the key in this block or an enclosing one, or else makes it."""
        for scope in self._scopes:
            if key in scope.available:
                return scope.available[key]
        return self._scopes[depth].available.setdefault(key, make())

    # ---- Arithmetic ----

    def literal(self, value: Any, dtype: np.dtype) -> Scalar:
        array = np.asarray(value, dtype)
        return self._literals.setdefault((dtype, array.tobytes()), Scalar(dtype, array, True))

    def apply(
        self, operation: str, *operands: Scalar, dtype: Any = None, bound: int = 0, **params: Any
    ) -> Scalar:
        """By default, the result has the dtype of the last operand."""
        dtype = operands[-1].dtype if dtype is None else dtype
        result = Scalar(dtype, None, all(x.is_constant for x in operands), bound)
        statement = language.Compute(result, operation, operands, params)
        if not operations.is_well_typed(statement):
            raise Refusal(Obstacle.DTYPE, detail=operands[0].dtype)
        key = operation, dtype, bound, *params.items(), *operands
        return self._add_once(statement, key, self._hoisted_depth(operands))

    def convert(self, x: Scalar, dtype: np.dtype) -> Scalar:
        return x if x.dtype == dtype else self.apply("convert_element_type", x, dtype=dtype)

    def chain(self, operation: str, operands: Iterable[Scalar]) -> Scalar:
        """Folds the operands with a binary operation, from left to right."""
        return functools.reduce(functools.partial(self.apply, operation), operands)

    def where(self, predicates: Sequence[Scalar], x: Scalar, otherwise: Scalar) -> Scalar:
        for predicate in predicates:
            x = self.apply("where", predicate, x, otherwise, dtype=x.dtype)
        return x

    # ---- Indices ----

    def scalar_of(self, index: Index, dtype: np.dtype | None = None) -> Scalar:
        constant, terms = Offset().plus(index)
        if not terms:
            return self.literal(constant, POSITION if dtype is None else dtype)
        indices, strides = zip(*terms, strict=True)
        dtype = indices[0].dtype if dtype is None else dtype
        return self.apply("affine", *indices, dtype=dtype, strides=strides, constant=constant)

    def digit(self, lane: Scalar, start: int = 0, divisor: int = 1, modulus: int = 0) -> Scalar:
        bound = modulus or math.ceil((lane.bound + start) / divisor)
        return self.apply("digit", lane, bound=bound, start=start, divisor=divisor, modulus=modulus)

    def clamp_index(self, index: Scalar, last: int) -> Scalar:
        if 0 < index.bound <= last + 1:
            return index
        return self.apply("clamp_index", index, dtype=POSITION, bound=last + 1)

    def is_below(self, index: Scalar, limit: int) -> Scalar:
        return self.apply("is_below", index, dtype=BOOL, limit=limit)

    # ---- Memory ----

    def declare(self, space: language.Space, dtype: np.dtype, shape: tuple[int, ...]) -> Memory:
        memory = Memory(space, dtype, shape)
        self.add(language.Declare(memory))
        return memory

    def load(self, memory: Memory, offset: Offset, may_hoist: bool) -> Scalar:
        if memory.contents is not None and not offset.terms:
            return self.literal(memory.contents[offset.constant], memory.dtype)
        statement = language.Load(Scalar(memory.dtype), memory, offset)
        if memory.space not in (language.Space.OPERAND, language.Space.SHARED):  # It may change.
            self.add(statement)
            return statement.result
        is_hoisted = may_hoist and memory.space is language.Space.OPERAND
        depth = self._hoisted_depth(offset.indices) if is_hoisted else -1
        return self._add_once(statement, (memory, offset), depth)

    # ---- Control flow ----

    @contextlib.contextmanager
    def block(self, is_a_loop: bool, arguments: Iterable[Scalar] = ()) -> Iterator[language.Block]:
        self._depths |= dict.fromkeys(arguments, len(self._scopes))
        self._scopes.append(_Scope(is_a_loop))
        yield self._scopes[-1].statements
        self._scopes.pop()

    def counted_loop(
        self,
        count: int,
        step: Callable[[int | Scalar, Sequence[Scalar]], list[Scalar]],
        firsts: Sequence[Scalar],
        unrolls: bool = False,
        is_parallel: bool = False,
        combiner: str | None = None,
    ) -> list[Scalar]:
        """Like `lax.fori_loop(0, count, step, firsts)`."""
        if unrolls or (count < 2 and not is_parallel):
            for number in range(count):
                firsts = step(number, firsts)
            return list(firsts)
        counter = Scalar(LANE, bound=count)
        currents, lasts = ([Scalar(x.dtype) for x in firsts] for _ in range(2))
        with self.block(is_a_loop=True, arguments=[counter, *currents]) as body:
            nexts = step(counter, currents)
        variables = list(map(language.Variable, firsts, currents, nexts, lasts))
        self.add(
            language.Repeat(variables, body, counter, is_parallel=is_parallel, combiner=combiner)
        )
        return lasts

    def nested_loops(
        self,
        shape: Sequence[int],
        step: Callable[[Sequence[Index], Sequence[Scalar]], list[Scalar]],
        firsts: Sequence[Scalar] = (),
        is_parallel: bool = False,
        combiner: str | None = None,
    ) -> list[Scalar]:
        """Takes a step for each index into the shape, in row-major order."""
        if not shape:
            return step((), firsts)

        def inside(number: int | Scalar, totals: Sequence[Scalar]) -> list[Scalar]:
            return self.nested_loops(shape[1:], lambda rest, x: step((number, *rest), x), totals)

        return self.counted_loop(
            shape[0], inside, firsts, is_parallel=is_parallel, combiner=combiner
        )

    def only_if(self, predicates: Sequence[Scalar], write: Callable[[], object]) -> None:
        if not predicates:
            write()
            return
        with self.block(is_a_loop=False) as body:
            write()
        cases = [language.Case([], []), language.Case(body, [])]
        self.add(language.Switch([], self.chain("and", predicates), cases))

    def dtype_made_by(self, make: Callable[[], Scalar]) -> np.dtype:
        """Tries a function that writes statements, and throws those away."""
        size = self._size
        with self.block(is_a_loop=False):
            dtype = make().dtype
        self._size = size
        return dtype

    def _hoisted_depth(self, operands: Sequence[Scalar]) -> int:
        """Work never leaves a branch, since the branch may be there to skip it."""
        branch = max(i for i, scope in enumerate(self._scopes) if not scope.is_a_loop)
        return max([branch, *(self._depths.get(x, 0) for x in operands)])

    def _add_once(
        self, statement: language.Compute | language.Load, key: Hashable, depth: int
    ) -> Scalar:
        def add() -> Scalar:
            self.add(statement, depth)
            return statement.result

        return self.memoized(key, add, depth)
