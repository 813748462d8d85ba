"""Gives a team's arrays their places in shared memory, and puts barriers between its accesses."""

from collections.abc import Mapping
from typing import NamedTuple

from jax_cwise._compiler.loops import program
from jax_cwise._compiler.loops.program import (
    Barrier,
    Block,
    Declare,
    ExitUnless,
    Load,
    Memory,
    Program,
    Repeat,
    Space,
    Statement,
    Store,
    Switch,
)
from jax_cwise._core import cost

_ALIGNMENT = 16  # Neighbouring elements can then be read at once.


def settle(code: Program) -> Program:
    if code.team == 1:
        return code
    places = _places_for(code)
    return code._replace(body=_Barriers(places).put_in(code.body, frozenset()).block, places=places)


def _places_for(code: Program) -> dict[Memory, int]:
    """An array that takes another's place needs one more barrier, and a block's are not free."""
    if code.team > cost.WARP:
        apart: dict[Memory, int] = {}
        for memory in program.declared_in(code.body, Space.SHARED):
            apart[memory] = _first_gap(memory.bytes, apart)
        if code._replace(places=apart).shared_bytes <= cost.MOST_SHARED_BYTES / 4:
            return apart
    return _places_in(code.body, {})


def _places_in(block: Block, outside: Mapping[Memory, int]) -> dict[Memory, int]:
    """An array has its place from its declaration to the last statement that holds a use of it."""
    last_uses = {
        x.memory: number
        for number, statement in enumerate(block)
        for x in program.walk([statement])
        if isinstance(x, Load | Store)
    }
    places, alive = {}, dict[Memory, int]()
    for number, statement in enumerate(block):
        if isinstance(statement, Declare) and statement.memory.space is Space.SHARED:
            alive = {x: start for x, start in alive.items() if last_uses[x] > number}
            start = _first_gap(statement.memory.bytes, {**outside, **alive})
            places[statement.memory] = alive[statement.memory] = start
        for inner in program.blocks_in(statement):
            needed = {x: start for x, start in alive.items() if last_uses[x] >= number}
            places |= _places_in(inner, {**outside, **needed})
    return places


def _first_gap(size: int, taken: Mapping[Memory, int]) -> int:
    gap = 0
    for memory, start in sorted(taken.items(), key=lambda item: item[1]):
        if start - gap >= size:
            break
        gap = start + -(-memory.bytes // _ALIGNMENT) * _ALIGNMENT
    return gap


class _Access(NamedTuple):
    memory: Memory
    is_a_store: bool


# The accesses that may have happened since the last barrier.
Pending = frozenset[_Access]


class _Guarded(NamedTuple):
    block: Block
    at_the_end: Pending
    at_exits: Pending


class _Barriers(NamedTuple):
    places: Mapping[Memory, int]

    def put_in(self, block: Block, pending: Pending) -> _Guarded:
        guarded, at_exits = list[Statement](), Pending()
        for statement in block:
            match statement:
                case Barrier():
                    pending = Pending()
                case ExitUnless():
                    at_exits |= pending
                case Load() | Store() if statement.memory.space in (Space.SHARED, Space.IN_PLACE):
                    access = _Access(statement.memory, isinstance(statement, Store))
                    if any(self._may_race(access, earlier) for earlier in pending):
                        guarded.append(Barrier())
                        pending = Pending()
                    pending |= {access}
                case Repeat():
                    once = self.put_in(statement.body, pending)
                    again = self.put_in(once.block, pending | once.at_the_end)
                    statement = statement._replace(body=again.block)
                    pending = again.at_the_end | again.at_exits
                case Switch():
                    ways = [self.put_in(case.body, pending) for case in statement.cases]
                    cases = [
                        x._replace(body=way.block)
                        for x, way in zip(statement.cases, ways, strict=True)
                    ]
                    statement = statement._replace(cases=cases)
                    pending = Pending().union(*(way.at_the_end for way in ways))
            guarded.append(statement)
        return _Guarded(guarded, pending, at_exits)

    def _may_race(self, one: _Access, other: _Access) -> bool:
        if not (one.is_a_store or other.is_a_store):
            return False
        if one.memory is other.memory:  # Each element of a shared array has one writer.
            return one.memory.space is Space.IN_PLACE or one.is_a_store != other.is_a_store
        if Space.IN_PLACE in (one.memory.space, other.memory.space):
            return False
        first, second = sorted((one.memory, other.memory), key=self.places.__getitem__)
        return self.places[first] + first.bytes > self.places[second]
