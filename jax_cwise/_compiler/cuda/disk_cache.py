"""Keeps compiled kernels in JAX's persistent cache, and so in its folder and within its size.

JAX's own entries cannot spare us NVRTC: their key is the lowered program, which holds our code.
"""

import contextlib
import hashlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jax_cwise._core import compat

_JaxCache = compat.private("jax._src.lru_cache", "LRUCache")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cached(compile_code: Callable[[], bytes], inputs: object) -> bytes:
    """Returns the code, compiling it on a miss. `repr(inputs)` must hold all that it depends on."""
    folder = compat.option("jax_compilation_cache_dir")
    if not (_JaxCache and folder and compat.option("jax_enable_compilation_cache")):
        return compile_code()

    name = code = None
    with _errors_as_in_jax():
        cache = _JaxCache(folder, max_size=compat.option("jax_compilation_cache_max_size"))
        name, code = _look_up(cache, hashlib.sha256(repr(inputs).encode()).hexdigest())
    if code is None:
        code = compile_code()
        if name is not None and jax.process_index() == 0:  # As in JAX, only that one writes.
            with _errors_as_in_jax():
                cache.put(name, _checksum(name, code) + code)
    return code


def _look_up(cache: Any, key: str) -> tuple[str, bytes | None]:
    """Returns the name and code of a sound entry, or else a name that is free.

    JAX never replaces an entry, so one that is damaged or half written gets a successor.
    """
    successors = itertools.count()
    while True:
        name = f"jax_cwise-{key}-{next(successors)}"
        if (entry := cache.get(name)) is None:
            return name, None
        checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == _checksum(name, code):
            return name, code


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


@contextlib.contextmanager
def _errors_as_in_jax() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if compat.option("jax_raise_persistent_cache_errors"):
            raise
        warnings.warn(f"jax_cwise cannot use JAX's persistent cache: {error}", stacklevel=1)
