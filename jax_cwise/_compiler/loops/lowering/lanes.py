"""Deals items out to threads in rounds, and works out the index of the item that a thread has."""

from collections.abc import Sequence
from typing import NamedTuple

from jax_cwise._compiler.kernel.builder import Builder
from jax_cwise._compiler.kernel.language import Offset, Scalar, contiguous_strides


class Round(NamedTuple):
    """In one round, a thread has the item numbered `first + member`."""

    first: int
    member: Scalar
    # Unless this holds, there are too few items, and the thread repeats the last one.
    has_an_item: tuple[Scalar, ...] = ()


def rounds(builder: Builder, member: Scalar, count: int) -> list[Round]:
    """Deals `count` items to `member.bound` threads."""
    whole_rounds, rest = divmod(count, member.bound)
    builder.reserve(whole_rounds)
    found = [Round(i * member.bound, member) for i in range(whole_rounds)]
    if rest:
        repeating = builder.apply("limit_index", member, bound=rest)
        found.append(Round(count - rest, repeating, (builder.is_below(member, rest),)))
    return found


def unravel(builder: Builder, item: Round, shape: Sequence[int]) -> list[Offset]:
    """Returns the item's index. Rounds differ by constants where they can, to save registers."""

    def position(size: int, stride: int) -> Offset:
        start, left_over = divmod(item.first % (size * stride), stride)
        reach = (item.member.bound - 1 + left_over) // stride + 1
        if reach == 1 or size == 1:
            return Offset(start)
        further = builder.digit(item.member, left_over, stride) if stride > 1 else item.member
        if start + reach <= size:
            return Offset(start).plus(further)
        return Offset().plus(builder.digit(further, start, modulus=size))

    return list(map(position, shape, contiguous_strides(shape)))
