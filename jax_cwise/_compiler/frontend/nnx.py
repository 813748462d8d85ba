"""Passes Flax NNX's objects, which functions mutate in place, through a traced function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jax_cwise._core import frameworks
from jax_cwise._core.frameworks import nnx, put_back, take_out_nnx_objects

_TAG = "jax_cwise"


def _snapshot(x: Any) -> tuple[Any, list[Any]]:
    leaves, structure = jax.tree.flatten(nnx().split(x))
    return structure, leaves


def _has_changed(x: Any, before: tuple[Any, list[Any]]) -> bool:
    structure, leaves = _snapshot(x)
    return structure != before[0] or any(a is not b for a, b in zip(leaves, before[1], strict=True))


def functional(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `fn` to take the objects' state, and to return the state of those that it changes."""

    def on_state(split: Any, arguments: Any) -> Any:
        with nnx().merge_context(_TAG, True) as context:
            objects = context.merge(*split)
        before = list(map(_snapshot, objects))
        args, kwargs = put_back(arguments, objects)
        result = fn(args, kwargs)
        changed = [x for x, old in zip(objects, before, strict=True) if _has_changed(x, old)]
        with nnx().split_context(_TAG) as context:  # Until this ends, NNX holds on to the tracers.
            if not changed and not frameworks.has_nnx_objects(result):
                return None, result
            result, returned = take_out_nnx_objects(result)
            return context.split([changed, returned]), result

    return on_state


def call(functional: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls a `functional` function, and brings its changes to the caller's objects."""
    with nnx().update_context(_TAG):
        split, result = functional(*split_arguments(args, kwargs))
        if split is None:
            return result
        with nnx().merge_context(_TAG, False) as context:
            _, returned = context.merge(*split)
    return put_back(result, returned)


def split_arguments(args: Any, kwargs: Any) -> tuple[Any, Any]:
    arguments, objects = take_out_nnx_objects((args, kwargs))
    with nnx().split_context(_TAG) as context:
        return context.split(objects), arguments


def explaining(explain: Callable[..., str], args: Any, kwargs: Any) -> str:
    with nnx().update_context(_TAG):
        return explain(*split_arguments(args, kwargs))


class _SplitResult(NamedTuple):
    split: Any


def split_result(result: Any) -> Any:
    """Splits the NNX objects in a result, which as plain pytrees would lose shared references."""
    has_objects = frameworks.has_nnx_objects(result)
    return _SplitResult(frameworks.split_nnx_objects(result)) if has_objects else result


def merge_result(result: Any) -> Any:
    is_split = isinstance(result, _SplitResult)
    return frameworks.merge_nnx_objects(result.split) if is_split else result
