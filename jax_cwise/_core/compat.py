"""What differs between the supported versions of JAX."""

import contextlib
import functools
import importlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.extend.core import Var

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

# Since JAX 0.11, `inline=True` leaves the `jit` equation in the jaxpr.
_INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
# Under EQX_ON_ERROR=breakpoint, Equinox replaces `jax.jit` with a wrapper that has no `trace`.
jit: Any = inspect.unwrap(jax.jit)


def inline_jit(*static_argnames: str) -> Callable[[F], F]:
    """A `jit` that makes eager calls cheap, and leaves no trace inside another `jit`."""
    return cast(Any, functools.partial(jit, static_argnames=static_argnames, inline=_INLINE))


def option(name: str) -> Any:
    """The current value of one of JAX's options, which `jax.config` does not declare."""
    return getattr(jax.config, name)


def private(module: str, name: str) -> Any:
    """Something that JAX keeps private, or None if a release has moved it.

    A release may also change it. So whatever relies on it stands in an `optional` block.
    """
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return None


@contextlib.contextmanager
def optional(feature: str) -> Iterator[None]:
    """An error in this block costs the feature, with a warning, and never the user's program."""
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        message = f"jax_cwise cannot {feature} on JAX {jax.__version__} ({cause})"
        warnings.warn(message, stacklevel=1)


def why_xla_refuses(handler: Any, name: str = "jax_cwise_probe") -> str | None:
    """XLA's objection to an FFI handler, such as its age. No header says what it still takes.

    The public function only queues a handler, which then fails while a backend starts. This
    registers one at once, under a name that nothing calls.
    """
    with optional("ask XLA whether it takes its kernels"):
        register = private("jax._src.lib", "_jax").register_custom_call_target
        try:
            register(name, handler, "Host", api_version=1)
        except jax.errors.JaxRuntimeError as error:
            return str(error)
    return None


def dce_rule(rule: Callable[[list[bool], Any], T]) -> Callable[..., T]:
    """A `rule(used, eqn)`, for JAX 0.12 too, which passes one more argument between them."""
    return lambda used, *rest: rule(used, rest[-1])


def is_annotated(eqn: Any) -> bool:
    """Whether an equation carries instructions for XLA. From 0.12, placement is a primitive."""
    return bool(getattr(eqn.ctx, "compute_type", None) or eqn.ctx.xla_metadata)


def counts_each_element(eqn: Any) -> bool:
    """Whether a draw or a split hashes each element's position, and gives one array."""
    with eqn.ctx.manager:  # From JAX 0.12, a draw may give several.
        return option("jax_threefry_partitionable") and len(eqn.outvars) == 1


def runs_on_host(ctx: Any) -> bool:
    """Whether `compute_on` has sent the equation that is being lowered to the CPU."""
    return getattr(getattr(ctx, "jaxpr_eqn_ctx", None), "compute_type", None) == "device_host"


def checkify_leading_arguments(args: Any) -> int:
    """How many of a `checkify` rule's arguments are not operands. The last is the set of checks."""
    return 1 + next(i for i, x in enumerate(args) if isinstance(x, frozenset))


def scan_counts(params: Any) -> tuple[int, int]:
    """How many of a `scan` equation's operands are constants, and how many are carried."""
    if "num_carry" in params:  # JAX 0.10.
        return params["num_consts"], params["num_carry"]
    constants, carries, _ = params["ft_in"].unpack()
    return len(constants), len(carries)


def key_array_converter(name: str, members: dict[str, Any]) -> Callable[[Any], Any]:
    """A function that gives a concrete PRNG key these members, and passes anything else through."""
    with optional("explain the misuse of a Packed"):
        return _key_array_converter(name, members)
    return lambda x: x


def _key_array_converter(name: str, members: dict[str, Any]) -> Callable[[Any], Any]:
    module = "jax._src.random.prng"
    base, plain = private(module, "PRNGKeyArray"), private(module, "prngkeyarray_flatten")
    sharders = private("jax._src.interpreters.pxla", "shard_arg_handlers")
    fast_path = private("jax._src.tree_util", "dispatch_registry")
    if not {"_impl", "_base_array"} <= base.__annotations__.keys():
        raise TypeError("a key array has other fields")
    inspect.signature(base).bind("impl", "data")
    inspect.signature(plain).bind("key")
    subclass = type(base)(name, (base,), {**members, "_consumed": False})

    def rebuild(impl: Any, data: Any) -> Any:
        """It runs in every call of a `jit`, where the constructor's checks take microseconds."""
        (array,) = data
        if isinstance(array, np.ndarray):  # The constructor puts it on a device.
            return subclass(impl, array)
        key = subclass.__new__(subclass)
        key._impl, key._base_array = impl, array
        return key

    # These two tables go by the exact type.
    sharders[subclass] = sharders[base]
    fast_path.register_node(subclass, plain, rebuild)
    return lambda x: rebuild(x._impl, [x._base_array]) if type(x) is base else x


def variable_of(x: Any) -> Any:
    """The variable that stands for a traced array in the jaxpr that is being written, or None."""
    variable = getattr(x, "val", None)
    return variable if isinstance(variable, Var) else None
