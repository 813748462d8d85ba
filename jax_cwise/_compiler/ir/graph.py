"""A flat graph of equations. Nothing in it changes once it is made, and each part is its own."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.extend.source_info_util import SourceInfo

from jax_cwise._compiler.ir import primitives
from jax_cwise._compiler.ir.primitives import Trait
from jax_cwise._core.sharding import Aval

T = TypeVar("T")

Jaxpr = Any  # Closed. JAX 0.12 has one class where earlier versions have two.


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    aval: Aval
    constant: Any = None

    @property
    def shape(self) -> tuple[Any, ...]:
        """A token has none, and passes for an empty array, which no kernel touches."""
        return getattr(self.aval, "shape", (0,))

    @property
    def is_scalar(self) -> bool:
        return self.shape == ()


class Body(NamedTuple):
    """A jaxpr inside control flow."""

    label: str
    jaxpr: Jaxpr
    graph: "Graph[Node]"
    first_operand: int = 0  # The node's input that is the body's first argument. The rest follow.
    carries: Mapping[int, int] | None = None  # In a loop: the argument that each result becomes.
    sliced: range = range(0)  # The arguments that are slices of their operands.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    eqn: JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    origin: SourceInfo  # The outermost of the inlined calls round it, with the scopes of them all.
    bodies: Sequence[Body] = ()

    @functools.cached_property
    def name(self) -> str:
        """The primitive's name, if it is one of JAX's and its parameters are understood."""
        return primitives.name_in(self.eqn)

    @property
    def rule(self) -> primitives.Rule:
        return primitives.RULES.get(self.name, primitives.UNKNOWN)

    def has(self, traits: Trait) -> bool:
        """Whether its primitive has any of them."""
        return bool(self.rule.traits & traits)


N = TypeVar("N", bound=Node)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph(Generic[N]):
    inputs: list[Value]
    nodes: list[N]
    outputs: list[Value]

    @functools.cached_property
    def makers(self) -> dict[Value, N]:
        """Arguments and constants have none."""
        return {x: node for node in self.nodes for x in node.outputs}

    def without_dead_nodes(self) -> Self:
        live, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.eqn.effects or not live.isdisjoint(node.outputs):
                live.update(node.inputs)
                nodes.append(node)
        return dataclasses.replace(self, nodes=nodes[::-1])

    def makers_of(self, values: Iterable[Value]) -> list[N]:
        return [self.makers[x] for x in values if x in self.makers]

    def most_before(self, counts: Callable[[N], bool]) -> dict[N, int]:
        """For each node, the most nodes that count on any path to it."""
        most: dict[N, int] = {}
        for node in self.nodes:
            most[node] = max((most[x] + counts(x) for x in self.makers_of(node.inputs)), default=0)
        return most


def node_like(
    near: Node, primitive: Primitive, inputs: list[Value], outputs: list[Value], **params: Any
) -> Node:
    """A new equation, with the source line and the context of another."""
    eqn = near.eqn.replace(
        invars=[Var(x.aval) for x in inputs],
        outvars=[Var(x.aval) for x in outputs],
        primitive=primitive,
        params=params,
        effects=set(),
    )
    return Node(eqn, inputs, outputs, near.origin)


def types_in(eqn: JaxprEqn) -> list[Aval]:
    """Those of the operands, and then of the results."""
    return [atom.aval for atom in (*eqn.invars, *eqn.outvars)]


def is_a_default_key(aval: Aval) -> bool:
    """Whether it has keys of the generator in kernels/device/random.cuh."""
    dtype = getattr(aval, "dtype", np.dtype(bool))
    return not isinstance(dtype, np.dtype) and dtype == jax.random.key_dtype("threefry2x32")


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> list[T]:
    """The starts, and all that steps to a neighbour lead to, nearest first."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for item in found:  # It grows as we go.
        for neighbour in neighbours(item):
            if neighbour not in seen:
                seen.add(neighbour)
                found.append(neighbour)
    return found


def literal(value: Value) -> np.ndarray | None:
    """The value of a scalar that is known now."""
    if value.is_scalar and isinstance(value.constant, int | float | np.ndarray | np.generic):
        with np.errstate(over="ignore"):
            return np.asarray(value.constant).astype(value.aval.dtype)
    return None


def identity_of(value: Value) -> Hashable:
    """The value, or its bits if it is a literal, since each use of one is a value of its own."""
    return value if (x := literal(value)) is None else (x.dtype, x.tobytes())
