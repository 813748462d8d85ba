"""How one primitive carries many leaves.

Each operand of an op is a column: a sequence with one entry for each leaf, or with a single
entry that all leaves share. A primitive takes its columns end to end, and their lengths as the
parameter `counts`. An op on plain arrays is the case of one leaf.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from jax import Array

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

Column = Sequence[Array]


def join(columns: Iterable[Sequence[T]]) -> list[T]:
    return list(itertools.chain.from_iterable(columns))


def split(flat: Sequence[T], counts: Sequence[int]) -> list[list[T]]:
    entries = iter(flat)
    return [list(itertools.islice(entries, count)) for count in counts]


def counts_of(columns: Iterable[Sequence[T]]) -> tuple[int, ...]:
    return tuple(map(len, columns))


def leaves(columns: Sequence[Sequence[T]]) -> list[tuple[T, ...]]:
    """The operands of each leaf."""
    count = max(counts_of(columns))
    return list(zip(*(list(c) * count if len(c) == 1 else c for c in columns), strict=True))


def from_leaves(operands: Sequence[Sequence[T]]) -> list[list[T]]:
    """The inverse of `leaves`: a column that holds one object throughout becomes shared."""
    columns = [list(column) for column in zip(*operands, strict=True)]
    shared = [c[:1] if all(entry is c[0] for entry in c) else c for c in columns]
    if max(counts_of(shared)) < len(operands):  # Some column has to tell how many leaves there are.
        shared[-1] = columns[-1]
    return shared


def take(columns: Iterable[Sequence[T]], indices: Sequence[int]) -> list[list[T]]:
    """The columns of some of the leaves."""
    return [list(c) if len(c) == 1 else [c[i] for i in indices] for c in columns]


def groups(keys: Iterable[K]) -> dict[K, list[int]]:
    """The indices at which each key occurs."""
    found: dict[K, list[int]] = {}
    for index, key in enumerate(keys):
        found.setdefault(key, []).append(index)
    return found


def by_group(keys: Sequence[K], compute: Callable[[K, list[int]], Sequence[T]]) -> list[T]:
    """One result per leaf, from one call of `compute` for all the leaves that share a key."""
    results: dict[int, T] = {}
    for key, indices in groups(keys).items():
        results.update(zip(indices, compute(key, indices), strict=True))
    return [results[index] for index in range(len(keys))]
