"""Finds the objects of Flax NNX and Equinox in a pytree.

Neither is a dependency: if nobody has imported one, no tree can hold its objects.
"""

import contextvars
import dataclasses
import sys
from typing import Any

import jax


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Marker:
    """Stands in a pytree for the object that has this position in a list."""

    position: int


def nnx() -> Any:
    return sys.modules["flax.nnx"]


def is_of_nnx(x: Any) -> bool:
    return "flax.nnx" in sys.modules and isinstance(x, nnx().Pytree | nnx().Variable)


def _is_of_equinox(x: Any) -> bool:
    return "equinox" in sys.modules and isinstance(x, sys.modules["equinox"].Module)


def numbers_that_are_data(tree: Any) -> list[bool]:
    """For each leaf, whether it is a Python number that stands for an array.

    A `bool` is a flag, and Equinox tells its settings from its parameters by their being no arrays.
    """
    return [
        type(x) in (int, float, complex) and not _is_of_equinox(node)
        for node in jax.tree.leaves(tree, _is_of_equinox)
        for x in jax.tree.leaves(node)
    ]


def has_nnx_objects(tree: Any) -> bool:
    return "flax.nnx" in sys.modules and any(map(is_of_nnx, jax.tree.leaves(tree, is_of_nnx)))


def take_out_nnx_objects(tree: Any) -> tuple[Any, list[Any]]:
    """The tree with markers in place of the objects, and the objects."""
    objects: list[Any] = []

    def replace(x: Any) -> Any:
        if not is_of_nnx(x):
            return x
        objects.append(x)
        return _Marker(len(objects) - 1)

    return jax.tree.map(replace, tree, is_leaf=is_of_nnx), objects


def put_back(tree: Any, objects: list[Any]) -> Any:
    def is_marker(x: Any) -> bool:
        return isinstance(x, _Marker)

    return jax.tree.map(
        lambda x: objects[x.position] if is_marker(x) else x, tree, is_leaf=is_marker
    )


def split_nnx_objects(tree: Any) -> tuple[Any, Any]:
    """A plain pytree that remembers which of the objects' variables are shared."""
    rest, objects = take_out_nnx_objects(tree)
    return rest, nnx().split(objects)


def merge_nnx_objects(split: tuple[Any, Any]) -> Any:
    return put_back(split[0], nnx().merge(*split[1]))


# While a function is traced, this is told of each `Packed` of NNX objects that it unpacks.
nnx_watcher = contextvars.ContextVar[Any]("jax_cwise_nnx_watcher", default=None)
