"""Value numbering: recognises the equations that compute the same thing."""

from collections.abc import Collection, Hashable
from typing import Generic, TypeVar

from jax_cwise._compiler.ir.graph import Node

T = TypeVar("T")


class Numbering(Generic[T]):
    def __init__(self, ignored_params: Collection[str] = ()) -> None:
        self._ignored_params = ignored_params
        self._known: dict[Hashable, T] = {}

    def first_like(self, node: Node, operands: Hashable, label: T) -> T:
        """Returns the label of the first node with this primitive, parameters and operands."""
        params = (x for x in node.eqn.params.items() if x[0] not in self._ignored_params)
        return self._known.setdefault((node.eqn.primitive, frozenset(params), operands), label)
