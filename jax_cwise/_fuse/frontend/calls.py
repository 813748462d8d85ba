"""Takes the leaves that are no arrays out of a call, and puts them back."""

import dataclasses
import inspect
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax import Array

from jax_cwise._core.arguments import exact_text

_ARRAYS = (Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Frame:
    """A pytree without its arrays. It passes through `jit` as part of the cache's key."""

    structure: Any
    # None for an array, and otherwise the leaf with its `exact_text`.
    others: tuple[tuple[Any, str] | None, ...]

    def fill(self, arrays: Iterable[Any]) -> Any:
        remaining = iter(arrays)
        return self.structure.unflatten(
            [next(remaining) if other is None else other[0] for other in self.others]
        )

    def fill_alone(self, arrays: Iterable[Any]) -> Any:
        """The tree with None in place of its other leaves."""
        remaining = iter(arrays)
        return self.structure.unflatten(
            [next(remaining) if other is None else None for other in self.others]
        )


def positional_names(signature: inspect.Signature) -> list[str]:
    parameters = signature.parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def split_arguments(args: Any, kwargs: Any) -> tuple[Frame, list[Any]]:
    leaves, structure = jax.tree.flatten((args, kwargs))
    return _split(leaves, structure, [isinstance(x, _ARRAYS) for x in leaves])


def split_result(result: Any, arguments: Frame) -> tuple[Frame, list[Any]]:
    """A Python number becomes an array, as under `jit`, unless it was an argument."""
    passed = {id(other[0]) for other in arguments.others if other is not None}

    def is_array(x: Any) -> bool:
        return isinstance(x, _ARRAYS) or (
            isinstance(x, int | float | complex) and id(x) not in passed
        )

    leaves, structure = jax.tree.flatten(result)
    return _split(leaves, structure, list(map(is_array, leaves)))


def _split(leaves: list[Any], structure: Any, are_arrays: list[bool]) -> tuple[Frame, list[Any]]:
    pairs = list(zip(leaves, are_arrays, strict=True))
    others = (None if is_array else (x, exact_text(x)) for x, is_array in pairs)
    return Frame(structure, tuple(others)), [x for x, is_array in pairs if is_array]
