"""Takes the leaves that are not arrays out of a call, and puts them back."""

import dataclasses
import inspect
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Token

from jax_cwise._core import frameworks
from jax_cwise._core.arguments import exact_text

# All that `jit` traces, but for Python's numbers. None of it may end up in a cache's key.
_TRACED = (Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.core.Tracer, jax.Ref, Token)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Frame:
    """A pytree without its arrays. It passes through `jit` as part of the cache's key."""

    structure: Any
    # None for an array, and otherwise the leaf with its `exact_text`.
    others: tuple[tuple[Any, str] | None, ...]

    def fill(self, arrays: Iterable[Any]) -> Any:
        remaining = iter(arrays)
        leaves = [next(remaining) if other is None else other[0] for other in self.others]
        return self.structure.unflatten(leaves)

    def named(self, arrays: Iterable[Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Returns the call with only its arrays, under their paths in `args` and `kwargs`.

        A user's own classes might not take a placeholder for their other leaves.
        """
        remaining, others = iter(arrays), iter(self.others)

        def arrays_of(argument: Any) -> _Named:
            paths = [path for path, _ in jax.tree.leaves_with_path(argument) if not next(others)]
            return _Named(tuple(map(_Path, paths)), [next(remaining) for _ in paths])

        return list(map(arrays_of, args)), {x: arrays_of(kwargs[x]) for x in sorted(kwargs)}


class _Path(tuple[Any, ...]):
    """A whole path, as one step of another."""

    def __str__(self) -> str:
        return jax.tree_util.keystr(self)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass
class _Named:
    paths: tuple[_Path, ...]
    arrays: list[Any]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[_Path, Any]], tuple[_Path, ...]]:
        return list(zip(self.paths, self.arrays, strict=True)), self.paths

    @classmethod
    def tree_unflatten(cls, paths: tuple[_Path, ...], arrays: Iterable[Any]) -> "_Named":
        return cls(paths, list(arrays))


def positional_names(signature: inspect.Signature) -> list[str]:
    parameters = signature.parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def split_arguments(args: Any, kwargs: Any) -> tuple[Frame, list[Any]]:
    leaves, structure = jax.tree.flatten((args, kwargs))
    return _split(leaves, structure, [isinstance(x, _TRACED) for x in leaves])


def split_result(result: Any, arguments: Frame) -> tuple[Frame, list[Any]]:
    """A Python number becomes an array, as under `jit`, unless it is a setting or an argument."""
    passed = {id(other[0]) for other in arguments.others if other is not None}
    leaves, structure = jax.tree.flatten(result)
    pairs = zip(leaves, frameworks.numbers_that_are_data(result), strict=True)
    are_arrays = [isinstance(x, _TRACED) or (data and id(x) not in passed) for x, data in pairs]
    return _split(leaves, structure, are_arrays)


def _split(leaves: list[Any], structure: Any, are_arrays: list[bool]) -> tuple[Frame, list[Any]]:
    pairs = list(zip(leaves, are_arrays, strict=True))
    others = (None if is_array else (x, exact_text(x)) for x, is_array in pairs)
    return Frame(structure, tuple(others)), [x for x, is_array in pairs if is_array]
