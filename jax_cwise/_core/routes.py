"""Whether a call runs in a kernel, and if so on whole arrays or on each shard."""

import enum
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import AxisType

from jax_cwise._core import native, sharding
from jax_cwise._core.arguments import Implementation

AUTO_AXES = (
    "the program spans several devices and leaves the sharding to XLA, which would gather "
    "a kernel's operands. Use a mesh of Explicit axes, or call it inside jax.shard_map."
)


class Route(enum.Enum):
    JNP = enum.auto()
    KERNEL = enum.auto()
    KERNEL_PER_SHARD = enum.auto()


def choose(
    name: str,
    ctx: mlir.LoweringRuleContext,
    implementation: Implementation,
    on_gpu: bool,
    *,
    unsuited: str | None = None,
    why_lacking: Callable[[], str | None] = lambda: None,
    on_auto_axes: bool = False,
) -> Route:
    """The route for one call. Raises if `implementation="cuda"` cannot be had.

    `unsuited` is the caller's own reason, if any, why no kernel could serve the call.
    `why_lacking` tells of anything missing that it needs beside the compiled kernels.
    `on_auto_axes` says that it finds out for itself where kernels can run on such a mesh.
    """
    if implementation == "xla" or (implementation is None and not on_gpu):
        return Route.JNP
    try:
        if implementation is None and ctx.module_context.lowering_parameters.for_export:
            return Route.JNP  # The artifact should not need this package.
        unsuited = _why_unsuited(ctx, on_gpu, on_auto_axes) or unsuited
        reason = unsuited or native.why_unavailable(capabilities(ctx)) or why_lacking()
        if reason is None:
            return Route.KERNEL if sees_whole_arrays(ctx) else Route.KERNEL_PER_SHARD
    except AttributeError as error:  # JAX promises nothing about the fields of `ctx`.
        reason = (
            f"it cannot read JAX {jax.__version__}'s lowering context ({error}). "
            "Upgrade jax_cwise, or use an older JAX."
        )
    if implementation == "cuda":
        raise RuntimeError(f"jax_cwise cannot run {name} with implementation='cuda': {reason}")
    if not unsuited:
        _warn_once(reason)
    return Route.JNP


def capabilities(ctx: mlir.LoweringRuleContext) -> tuple[int, ...]:
    """Those of the GPUs that may run the program, or none if they are unknown.

    JAX lowers a program once for all devices, so it has to serve every kind of card there is.
    """
    backend = ctx.module_context.backend
    if backend is None or ctx.module_context.lowering_parameters.for_export:
        return ()
    return native.capabilities(backend.devices())


def targets(ctx: mlir.LoweringRuleContext) -> Sequence[int | None]:
    """What to compile for. The first serves any card that has no code of its own, and None is PTX.

    An export may run anywhere, but this machine's driver may well be too old for its PTX.
    """
    if ctx.module_context.lowering_parameters.for_export:
        return None, *native.capabilities(jax.local_devices())
    return capabilities(ctx) or (None,)


def has_time_limit(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether a GPU here kills a launch after some seconds, as one with a display may."""
    is_here = not ctx.module_context.lowering_parameters.for_export
    return is_here and native.why_not_registered() is None and native.kernels().has_time_limit()


def is_for_one_device(ctx: mlir.LoweringRuleContext) -> bool:
    """An export may later be part of a program for several."""
    module = ctx.module_context
    is_alone = getattr(module.axis_context, "num_devices", None) == 1
    return is_alone and not module.lowering_parameters.for_export


def sees_whole_arrays(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA will leave the call's arrays unpartitioned."""
    context: Any = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        mesh = sharding.mesh_of(ctx.avals_in)
        manual = {*context.manual_axes, *(mesh.manual_axes if mesh else ())}
        return all(size == 1 or name in manual for name, size in context.mesh.shape.items())
    return context.num_devices == 1


def _why_unsuited(ctx: mlir.LoweringRuleContext, on_gpu: bool, on_auto_axes: bool) -> str | None:
    """Why kernels cannot serve this call, wherever they are installed."""
    if not on_gpu:
        platforms = ", ".join(ctx.platforms or ctx.module_context.platforms)
        return f"the program is lowered for {platforms}, not an NVIDIA GPU."
    if on_auto_axes or sees_whole_arrays(ctx):
        return None
    mesh = sharding.mesh_of(ctx.avals_in)
    if mesh is None or AxisType.Auto in _types_of_split_axes(mesh):
        return AUTO_AXES
    return None


def _types_of_split_axes(mesh: Any) -> set[AxisType]:
    return {kind for kind, size in zip(mesh.axis_types, mesh.axis_sizes, strict=True) if size > 1}


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"jax_cwise is using its jnp lowering on the GPU: {reason}", stacklevel=1)
