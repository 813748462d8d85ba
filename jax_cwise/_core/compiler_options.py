"""Lets a lowering rule propose options for the CUDA graphs of the program that it is in.

`jax.jit` takes its options before it has seen a program, and refuses any when it is nested. So the
first proposal wraps the function by which JAX compiles. That passes other programs straight on.
"""

import functools
import os
import re
import weakref
from collections.abc import Mapping
from typing import Any

import jax
from jax.extend.mlir import ir

from jax_cwise._core import compat, cost

# One who sets any of these gets none of ours, since they only work well together.
_OF_GRAPHS = re.compile(r"xla_gpu_(\w*command_buffer|graph)")

_proposals: weakref.WeakKeyDictionary[ir.Module, Mapping[str, Any]] = weakref.WeakKeyDictionary()


def propose(module: ir.Module, options: Mapping[str, Any]) -> None:
    _wrap_the_compiler()
    _proposals[module] = options


@functools.cache
def _wrap_the_compiler() -> None:
    if (original := compat.private("jax._src.compiler", "compile_or_get_cached")) is None:
        return

    @functools.wraps(original)
    def with_proposals(*args: Any, **kwargs: Any) -> Any:
        attempt = functools.partial(original, *args, **kwargs)
        match args:
            case _, ir.Module() as module, devices, options, *_ if module in _proposals:
                return _compile(attempt, options, _proposals[module], devices.flat[0])
        return attempt()

    compat.private("jax._src", "compiler").compile_or_get_cached = with_proposals


def _compile(attempt: Any, options: Any, proposed: Mapping[str, Any], device: Any) -> Any:
    own = list(options.env_option_overrides)
    if any(map(_OF_GRAPHS.search, [*dict(own), os.environ.get("XLA_FLAGS", "")])):
        return attempt()
    options.env_option_overrides = [*own, *proposed.items()]
    try:
        executable = attempt()
        if executable.get_compiled_memory_stats().temp_size_in_bytes <= _bytes_to_spare(device):
            return executable
    except jax.errors.JaxRuntimeError as error:
        if not _OF_GRAPHS.search(str(error)):  # Otherwise this XLA lacks an option, or a value.
            raise
    options.env_option_overrides = own
    return attempt()


def _bytes_to_spare(device: Any) -> float:
    try:
        pool = (device.memory_stats() or {}).get("bytes_limit", 0)
    except jax.errors.JaxRuntimeError:  # It is only described, and is not here.
        pool = 0
    return max(cost.MOST_HELD_BYTES, cost.SHARE_OF_MEMORY_WITH_BRANCHES * pool)
