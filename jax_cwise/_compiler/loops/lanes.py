"""Deals things out to threads in turn, and works out which of them a thread has."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_cwise._compiler.loops import arrays
from jax_cwise._compiler.loops.arrays import Stored
from jax_cwise._compiler.loops.builder import Builder
from jax_cwise._compiler.loops.program import LANE, Offset, Scalar


class Turn(NamedTuple):
    """A thread has the thing numbered `first + member`."""

    first: int
    member: Scalar
    # Unless this holds, there are too few, and the thread repeats the last.
    has_its_own: tuple[Scalar, ...] = ()


def turns(code: Builder, member: Scalar, count: int) -> list[Turn]:
    assert member.below is not None
    code.make_room(count // member.below)
    whole_turns, rest = divmod(count, member.below)
    found = [Turn(i * member.below, member) for i in range(whole_turns)]
    if rest:
        repeating = code.compute(f"min({{0}}, {rest - 1})", [member], LANE, below=rest)
        has_one = code.compute(f"{{0}} < {rest}", [member], np.dtype(bool))
        found.append(Turn(count - rest, repeating, (has_one,)))
    return found


def index_in(code: Builder, turn: Turn, shape: Sequence[int]) -> list[Offset]:
    """Turns differ by constants wherever they can, so that they share the registers of indices."""
    pairs = zip(shape, arrays.contiguous_strides(shape), strict=True)
    return [_position(code, turn, size, stride) for size, stride in pairs]


def _position(code: Builder, turn: Turn, size: int, stride: int) -> Offset:
    assert turn.member.below is not None
    start, left_over = divmod(turn.first % (size * stride), stride)
    reach = (turn.member.below - 1 + left_over) // stride + 1
    if reach == 1 or size == 1:
        return Offset(start)
    further = turn.member
    if stride > 1:
        further = code.compute(
            f"unsigned({{0}} + {left_over}) / {stride}", [further], LANE, 2, below=reach
        )
    if start + reach <= size:
        return Offset(start).plus(further, 1)
    text = f"unsigned({{0}} + {start}) % {size}"
    return Offset().plus(code.compute(text, [further], LANE, 3, below=size), 1)


def merged(array: Stored) -> Stored:
    """With as few axes as its strides allow, and its elements in the same order."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(array.shape, array.strides, strict=True):
        if axes and size > 1 and axes[-1][1] == size * stride:
            axes[-1] = axes[-1][0] * size, stride
        elif size > 1:
            axes.append((size, stride))
    shape, strides = (tuple(axis[i] for axis in axes) for i in range(2))
    assert math.prod(shape) == math.prod(array.shape)
    return Stored(array.memory, shape, strides, array.offset, array.ownership)
