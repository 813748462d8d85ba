"""What a loop's kernel needs to know of a primitive."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_cwise._compiler.ir.graph import Node, Value


class Labels(NamedTuple):
    """A label for each axis of each operand and result, as in `einsum`.

    Axes with one label are the same axis, and each position on it is worked on by itself. A label
    that no result has is summed over. None is for an axis whose positions are mixed in any other
    way. The label of an axis of size 1 means nothing.
    """

    operands: Sequence[Sequence[Hashable]]
    results: Sequence[Sequence[Hashable]]


class Linearity(NamedTuple):
    """The operands, by position, that may come in parts whose sum is still to be taken."""

    terms: Sequence[int] = ()  # The result is linear in these together.
    factors: Sequence[int] = ()  # It is linear in any one of these.


class Rule(NamedTuple):
    labels: Callable[[Node], Labels]
    # Given the thread, the node and the thread's shares of the operands, its share of the result,
    # or a list of those.
    run: Callable[..., Any]
    linearity: Callable[[Node], Linearity] = lambda _: Linearity()
    keeps_to_its_row: bool = False  # Whether a label that no result has is still not summed over.


def linear(node: Node) -> Linearity:
    return Linearity(terms=range(len(node.inputs)))


def linear_in(*positions: int) -> Callable[[Node], Linearity]:
    return lambda _: Linearity(terms=positions)


def all_but(mixed: Sequence[int], value: Value) -> list[int | None]:
    """Labels that number the value's axes."""
    return [None if axis in mixed else axis for axis in range(len(value.shape))]


def along(mixed: Callable[[Node], Sequence[int]]) -> Callable[[Node], Labels]:
    """The labels of a primitive whose arrays have one rank, and which mixes some of their axes."""

    def labels(node: Node) -> Labels:
        axes = mixed(node)
        return Labels(*([all_but(axes, x) for x in own] for own in (node.inputs, node.outputs)))

    return labels


def along_param(name: str) -> Callable[[Node], Labels]:
    """`along` the axis, or the axes, in a parameter."""
    return along(lambda node: np.ravel(node.eqn.params[name]).tolist())
