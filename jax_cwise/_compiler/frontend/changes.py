"""Notices a function storing into its arguments, which tracing would silently lose."""

import inspect
from collections.abc import Callable
from typing import Any

import jax

from jax_cwise._compiler.frontend import calls, lost_updates
from jax_cwise._core import frameworks


def call_losing_nothing(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls `fn`, and raises if it stores a value in an argument without returning it."""
    before = _contents((args, kwargs))
    result = lost_updates.returned(fn(*args, **kwargs))
    after = _contents((args, kwargs))
    returned = set(map(id, jax.tree.leaves(result)))
    stored = [path for path, x in after.items() if path not in before or x is not before[path]]
    if lost := [path for path in stored if id(after[path]) not in returned]:
        again = _contents((args, kwargs))  # Some pytrees make new leaves whenever they are asked.
        if lost := [path for path in lost if again[path] is after[path]]:
            raise ValueError(
                f"fuse: the function changes {_name(fn, lost[0])}, and the caller would never see "
                "that. Return the new value, or change a copy of the argument."
            )
    return result


def _contents(tree: Any) -> dict[tuple[Any, ...], Any]:
    """Returns a tree's leaves by their paths, and the traced attributes of its plain objects."""
    leaves = jax.tree.leaves_with_path(tree, frameworks.is_of_nnx)
    # Changes to NNX's objects are kept.
    found = {path: x for path, x in leaves if not frameworks.is_of_nnx(x)}
    for path, leaf in list(found.items()):
        attributes = {} if isinstance(leaf, jax.Array) else getattr(leaf, "__dict__", {})
        for name, value in attributes.items():
            if isinstance(value, jax.core.Tracer):
                found[*path, jax.tree_util.GetAttrKey(name)] = value
    return found


def _name(fn: Callable[..., Any], path: tuple[Any, ...]) -> str:
    kind, argument, *rest = path
    if kind.idx == 1:
        return argument.key + jax.tree_util.keystr(tuple(rest))
    named = calls.positional_names(inspect.signature(fn))
    name = named[argument.idx] if argument.idx < len(named) else f"argument {argument.idx}"
    return name + jax.tree_util.keystr(tuple(rest))
