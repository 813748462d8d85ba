"""The traced arrays that stand for a graph's values while a plan runs."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cwise._compiler.ir.graph import Graph, Node, Value, literal
from jax_cwise._core import shapes, sharding
from jax_cwise._core.sharding import Aval


class _Element(NamedTuple):
    """A leaf's scalar, left in the vector of all leaves' until something needs it alone."""

    vector: Array
    position: int


class Environment:
    def __init__(self) -> None:
        self._arrays: dict[Value, Any] = {}

    def write(self, values: Iterable[Value], arrays: Iterable[Array]) -> None:
        self._arrays.update(zip(values, arrays, strict=True))

    def write_elements(self, values: Iterable[Value], vector: Array) -> None:
        self._arrays.update({value: _Element(vector, i) for i, value in enumerate(values)})

    def read(self, value: Value, aval: Aval | None = None) -> Array:
        """Returns the value's array, with the shape, sharding and varying axes of any `aval`."""
        x = self._arrays.get(value, value.constant)
        if isinstance(x, _Element):
            x = lax.index_in_dim(x.vector, x.position, keepdims=False)
        if not isinstance(value.aval, jax.core.ShapedArray):
            return x  # A token.
        x = x if isinstance(x, Array) else jnp.asarray(x, value.aval.dtype)
        if aval is None:
            return x
        if x.ndim and x.shape != aval.shape:
            x = x.reshape(aval.shape)
        return sharding.vary(shapes.broadcast_to(x, aval), aval.manual_axis_type.varying)

    def stack(self, values: Sequence[Value]) -> Array:
        """Returns the scalars as a vector, with no equation for an element or a literal."""
        parts: list[Any] = []
        places: dict[Value, int] = {}  # In the parts, end to end.
        starts: dict[int, int] = {}
        for value in values:
            if not isinstance(element := self._arrays.get(value), _Element):
                continue
            if id(element.vector) not in starts:
                starts[id(element.vector)] = sum(map(len, parts))
                parts.append(element.vector)
            places[value] = starts[id(element.vector)] + element.position

        known = {value: x for value in values if (x := literal(value)) is not None}
        loose = {v: self.read(v) for v in values if v not in places and v not in known}
        for scalars, stack in (known, np.stack), (loose, jnp.stack):
            if scalars:
                places.update({v: i for i, v in enumerate(scalars, sum(map(len, parts)))})
                parts.append(stack(list(scalars.values())))

        pool, wanted = jnp.concatenate(parts), [places[value] for value in values]
        return pool if wanted == list(range(len(pool))) else pool[np.array(wanted, np.int32)]


def evaluate(graph: Graph[Node], args: Sequence[Array]) -> list[Array]:
    """Runs the graph's equations as they were traced."""
    env = Environment()
    env.write(graph.inputs, args)
    for node in graph.nodes:
        operands = list(map(env.read, node.inputs, (atom.aval for atom in node.eqn.invars)))
        env.write(node.outputs, bind(node.eqn, operands))
    return list(map(env.read, graph.outputs))


def bind(eqn: Any, args: Sequence[Array]) -> list[Array]:
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]
