"""Lets a lowering rule propose options for the CUDA graphs of the program that it is in.

`jax.jit` takes its options before it has seen a program, and refuses any when it is nested. So the
first proposal wraps the function by which JAX compiles. That passes other programs straight on.
"""

import functools
import os
import pathlib
import re
import weakref
from collections.abc import Mapping
from typing import Any

import jax
from jax.extend.mlir import ir

from jax_cwise._core import compat, cost

# One who sets any of these gets none of ours, since they only work well together.
_OF_GRAPHS = re.compile(r"xla_gpu_(\w*command_buffer|graph)")
# The custom calls of this package, of JAX and of XLA. Any other's kernels may share memory that XLA
# does not know of, and count on running in turn.
_SAFE_TO_OVERLAP = re.compile(
    r"jax_cwise_\w+|cu(solver|blas|sparse|hybrid)_\w+|__cudnn\$\w+|xla_ffi_python_gpu_callback"
    r"|cu_(lu_pivots_to_permutation|cholesky_update_ffi|threefry2x32_ffi)|(mhlo|chlo|xla)\.[\w.]+"
    r"|Sharding|SPMD\w+|LayoutConstraint|ApproxTopK|AllocateBuffer|annotate_device_placement"
)

_proposals: weakref.WeakKeyDictionary[ir.Module, Mapping[str, Any]] = weakref.WeakKeyDictionary()


def propose(module: ir.Module, options: Mapping[str, Any]) -> None:
    _wrap_the_compiler()
    _proposals[module] = options


def has_foreign_kernels(module: ir.Module) -> bool:
    targets = set[str]()

    def visit(operation: Any) -> ir.WalkResult:
        if operation.name == "stablehlo.custom_call":
            targets.add(operation.attributes["call_target_name"].value)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return not all(map(_SAFE_TO_OVERLAP.fullmatch, targets))


@functools.cache
def _wrap_the_compiler() -> None:
    with compat.optional("choose XLA's graph settings"):
        original = compat.private("jax._src.compiler", "compile_or_get_cached")
        if original is None:
            return

        @functools.wraps(original)
        def with_proposals(*args: Any, **kwargs: Any) -> Any:
            return _compile(functools.partial(original, *args, **kwargs), [*args, *kwargs.values()])

        compat.private("jax._src", "compiler").compile_or_get_cached = with_proposals


def _compile(attempt: Any, arguments: list[Any]) -> Any:
    """JAX's arguments are known by their types, since their positions change between releases."""
    module = next((x for x in arguments if isinstance(x, ir.Module) and x in _proposals), None)
    restore = None
    if module is not None:
        with compat.optional("choose XLA's graph settings"):
            restore = _add_options(module, arguments)
    if restore is None:
        return attempt()
    try:
        executable = attempt()
        with compat.optional("choose XLA's graph settings"):
            needed = executable.get_compiled_memory_stats().temp_size_in_bytes
            if needed <= _bytes_to_spare(executable):
                return executable
    except jax.errors.JaxRuntimeError as error:
        if not _OF_GRAPHS.search(str(error)):  # Otherwise this XLA lacks an option, or a value.
            raise
    restore()
    return attempt()


def _add_options(module: ir.Module, arguments: list[Any]) -> Any:
    """Returns a function that takes the options out again, or None if the program gets none."""
    (options,) = (x for x in arguments if hasattr(x, "env_option_overrides"))
    own = list(options.env_option_overrides)
    if any(map(_OF_GRAPHS.search, [*dict(own), _xla_flags()])) or has_foreign_kernels(module):
        return None
    options.env_option_overrides = [*own, *_proposals[module].items()]
    return functools.partial(setattr, options, "env_option_overrides", own)


def _xla_flags() -> str:
    """XLA takes a value that does not start with a dash for the name of a file of flags."""
    flags = os.environ.get("XLA_FLAGS", "")
    is_a_file = flags.strip() and not flags.lstrip().startswith("-")
    return pathlib.Path(flags).read_text("latin-1") if is_a_file else flags


def _bytes_to_spare(executable: Any) -> float:
    try:
        pool = (executable.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    except (jax.errors.JaxRuntimeError, AttributeError):  # The GPU is only described.
        pool = 0
    return max(cost.MOST_HELD_BYTES, cost.SHARE_OF_MEMORY_WITH_BRANCHES * pool)
