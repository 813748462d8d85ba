"""A pytree argument as a list of arrays, with their paths for error messages."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jax_cwise._core import arguments, columns

PyTree = Any


class Leaves(NamedTuple):
    arrays: list[Array]
    names: list[str]  # Such as "tree['dense'].kernel".
    structure: Any

    def map_groups(
        self,
        key: Callable[[Array], Hashable],
        compute: Callable[[list[int]], Sequence[Array]],
    ) -> PyTree:
        """The tree with one call of `compute(indices)` for the leaves that share a key.

        The float0 leaves of a gradient hold no data, and stay as they are.
        """
        keys = [(is_float0(x), key(x)) for x in self.arrays]
        results = columns.by_group(
            keys, lambda key, indices: self.at(indices) if key[0] else compute(indices)
        )
        return self.structure.unflatten(results)

    def at(self, indices: Sequence[int]) -> list[Array]:
        return [self.arrays[i] for i in indices]


def flatten(function: str, tree: PyTree) -> Leaves:
    pairs, structure = jax.tree.flatten_with_path(tree)
    names = ["tree" + jax.tree_util.keystr(path) for path, _ in pairs]
    arrays = [arguments.as_array(function, n, x) for n, (_, x) in zip(names, pairs, strict=True)]
    return Leaves(arrays, names, structure)


def is_float0(x: Array) -> bool:
    return x.dtype == jax.dtypes.float0
