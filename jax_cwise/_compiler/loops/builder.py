"""Writes a program. It does no work twice, and lifts work out of loops that do not change it."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from jax_cwise._compiler.loops import program
from jax_cwise._compiler.loops.plan import Obstacle, Refusal
from jax_cwise._compiler.loops.program import (
    Compute,
    Load,
    Memory,
    Offset,
    Scalar,
    Space,
    Statement,
)

T = TypeVar("T")


@dataclasses.dataclass
class _Scope:
    is_a_loop: bool
    statements: list[Statement] = dataclasses.field(default_factory=list)
    by_recipe: dict[Hashable, Any] = dataclasses.field(default_factory=dict)


class Builder:
    def __init__(self, most_instructions: int) -> None:
        self._most_instructions = most_instructions
        self._scopes = [_Scope(is_a_loop=False)]
        self._depths: dict[Scalar, int] = {}  # That of the scope in which each is made.
        self._literals: dict[Hashable, Scalar] = {}
        self._size = 0

    @property
    def statements(self) -> list[Statement]:
        return self._scopes[0].statements

    def literal(self, value: Any, dtype: np.dtype) -> Scalar:
        array = np.asarray(value, dtype)
        return self._literals.setdefault((dtype, array.tobytes()), Scalar(dtype, array, True))

    def compute(
        self,
        text: str,
        operands: Sequence[Scalar],
        dtype: np.dtype,
        size: int = 1,
        primitive: str = "",
        below: int | None = None,
    ) -> Scalar:
        is_constant = all(x.is_constant for x in operands)
        result = Scalar(dtype, None, is_constant, below)
        statement = Compute(result, text, operands, 0 if is_constant else size, primitive)
        return self._once(statement, (text, dtype, *operands), self._outermost_for(operands))

    def load(self, memory: Memory, offset: Offset, may_lift: bool) -> Scalar:
        if memory.contents is not None and not offset.terms:
            return self.literal(memory.contents[offset.constant], memory.dtype)
        statement = Load(Scalar(memory.dtype), memory, offset)
        if memory.space not in (Space.OPERAND, Space.SHARED):  # It may change.
            self.add(statement)
            return statement.result
        may_lift = may_lift and memory.space is Space.OPERAND
        depth = self._outermost_for(offset.indices) if may_lift else len(self._scopes) - 1
        return self._once(statement, (memory, offset), depth)

    def remembered(self, recipe: Hashable, make: Callable[[], T]) -> T:
        """What was made for the recipe in this block or one round it, or else what `make` gives."""
        for scope in self._scopes:
            if recipe in scope.by_recipe:
                return scope.by_recipe[recipe]
        return self._scopes[-1].by_recipe.setdefault(recipe, make())

    def add(self, statement: Statement, depth: int | None = None) -> None:
        depth = len(self._scopes) - 1 if depth is None else depth
        self._scopes[depth].statements.append(statement)
        self._depths |= dict.fromkeys(program.results_of(statement), depth)
        self._size += max(statement.size, 1) if isinstance(statement, Compute) else 2
        self.make_room(0)

    def make_room(self, statements: int) -> None:
        if self._size + statements > self._most_instructions:
            raise Refusal(Obstacle.TOO_LARGE, detail=self._most_instructions)

    @contextlib.contextmanager
    def block(self, is_a_loop: bool, given: Iterable[Scalar] = ()) -> Iterator[list[Statement]]:
        self._depths |= dict.fromkeys(given, len(self._scopes))
        self._scopes.append(_Scope(is_a_loop))
        yield self._scopes[-1].statements
        self._scopes.pop()

    def _outermost_for(self, operands: Sequence[Scalar]) -> int:
        """Work never leaves a branch, which may be there to save it."""
        floor = max(i for i, scope in enumerate(self._scopes) if not scope.is_a_loop)
        return max([floor, *(self._depths.get(x, 0) for x in operands)])

    def _once(self, statement: Compute | Load, recipe: Hashable, depth: int) -> Scalar:
        for scope in self._scopes:
            if recipe in scope.by_recipe:
                return scope.by_recipe[recipe]
        self.add(statement, depth)
        self._scopes[depth].by_recipe[recipe] = statement.result
        return statement.result
