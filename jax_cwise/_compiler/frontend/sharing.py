"""Lets a function that is wrapped again use what was compiled for it, as under `jax.jit`.

JAX's caches go by the function that it is given, and last as long as that does. So each of a
user's functions gets one wrapper, which lives as long as the function, and does not keep it alive.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")
Function = Callable[..., Any]


class _WeakFunction:
    def __init__(self, fn: Function) -> None:
        functools.update_wrapper(self, fn, updated=())

    @property
    def __wrapped__(self) -> Any:
        return self._reference()

    @__wrapped__.setter
    def __wrapped__(self, fn: Function) -> None:
        self._reference = weakref.ref(fn)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the function itself."""
        return operator.getitem, ([self.__wrapped__], 0)


_wrappers: weakref.WeakKeyDictionary[Function, tuple[_WeakFunction, dict[Hashable, Any]]]
_wrappers = weakref.WeakKeyDictionary()


def wrapped_once(wrap: Callable[..., T], fn: Function, *options: Hashable) -> tuple[T, Function]:
    """Returns a cached `wrap(fn, *options)`, and the equal of `fn` that must be kept alive."""
    try:
        weak, made = _wrappers.setdefault(fn, (_WeakFunction(fn), {}))
    except TypeError:  # It has no hash or no weak references, so `jax.jit` would refuse it.
        return wrap(fn, *options), fn
    if (wrap, options) not in made:
        made[wrap, options] = wrap(weak, *options)
    return made[wrap, options], weak.__wrapped__
