"""A pytree argument as a list of arrays, with their paths for error messages."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
from jax import Array

from jax_cwise._core import arguments, columns
from jax_cwise._tree.packed import Packed

PyTree = Any
F = TypeVar("F", bound=Callable[..., Any])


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


def naming_bad_leaves(function: str, *arguments_that_are_trees: str) -> Callable[[F], F]:
    """Decorates a jitted op, so that a leaf which is no array gets an error that says what to do.

    It looks for one only once a call has failed, which keeps all other calls cheap.
    """

    def decorate(op: F) -> F:
        @functools.wraps(op)
        def checked(*args: Any, **kwargs: Any) -> Any:
            try:
                return op(*args, **kwargs)
            except TypeError:
                given = dict(zip(inspect.signature(op).parameters, args, strict=False)) | kwargs
                for name in arguments_that_are_trees:
                    _require_arrays(function, name, given.get(name))
                raise

        return cast(F, checked)

    return decorate


def _require_arrays(function: str, argument: str, tree: PyTree) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not isinstance(leaf, arguments.ARRAY_LIKE):
            raise TypeError(
                f"{function}: {argument}{jax.tree_util.keystr(path)} must be an array or a scalar; "
                f"got {type(leaf).__name__}. Filter the tree down to its arrays first, as "
                "equinox.filter(tree, equinox.is_array) does."
            ) from None


def refuse_packed(function: str, argument: str, tree: PyTree) -> None:
    for path, node in jax.tree.leaves_with_path(tree, lambda x: isinstance(x, Packed)):
        if isinstance(node, Packed):
            raise TypeError(
                f"{function}: {argument}{jax.tree_util.keystr(path)} is a Packed, whose arrays are "
                "not its tree's. Call its unpack() first."
            )


def flatten(function: str, tree: PyTree) -> Leaves:
    refuse_packed(function, "tree", tree)
    pairs, structure = jax.tree.flatten_with_path(tree)
    names = ["tree" + jax.tree_util.keystr(path) for path, _ in pairs]
    arrays = [arguments.as_array(function, n, x) for n, (_, x) in zip(names, pairs, strict=True)]
    return Leaves(arrays, names, structure)


def is_float0(x: Array) -> bool:
    return x.dtype == jax.dtypes.float0
