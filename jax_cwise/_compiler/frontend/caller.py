"""What the program's `jit` says of a fused function's operands: their donation and sharding.

No type holds that, but JAX writes it on the arguments of the module's main function. What the
program closes over is a constant there. Any other operand has nothing said of it, which costs speed
at most.
"""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType

from jax_cwise._compiler.ir.setting import Argument, Reuse, Setting, Spread
from jax_cwise._core import cost, routes, sharding
from jax_cwise._core.arguments import Implementation
from jax_cwise._core.custom_call import main_function_of
from jax_cwise._core.sharding import Aval


def setting(
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    reuse: tuple[bool, ...],
    implementation: Implementation,
) -> Setting:
    if len(reuse) != len(operands):  # A transformation has changed what the operands are.
        reuse = (False,) * len(operands)
    mesh = None
    if not routes.sees_whole_arrays(ctx):
        mesh = sharding.mesh_of([*ctx.avals_in, *(ctx.avals_out or ())]) or _stated_mesh(operands)
    is_whole = _is_whole_program(ctx, operands)

    def argument(x: Any, aval: Aval, is_named: bool) -> Argument:
        unnamed = (Reuse.YES if is_whole else Reuse.IF_ADDED_TO) if is_donated(x) else Reuse.NO
        own = Reuse.YES if is_named else unnamed
        return Argument(_name(x), own, _spread(x, mesh), _contents(x, aval))

    arguments = list(map(argument, operands, ctx.avals_in, reuse))
    replaced = _pair_as_jit_does(ctx, operands) if is_whole else {}
    is_lost = mesh is None and not routes.sees_whole_arrays(ctx)
    is_a_program = is_whole and routes.is_for_one_device(ctx)
    return Setting(
        implementation,
        arguments,
        replaced,
        mesh,
        is_lost,
        is_a_program=is_a_program,
        has_time_limit=routes.has_time_limit(ctx),
    )


def is_donated(operand: Any) -> bool:
    attributes = _attributes(operand)
    return "tf.aliasing_output" in attributes or "jax.buffer_donor" in attributes


def buffer_kind(aval: Aval) -> tuple[Any, Any] | None:
    """`jit` gives a donated buffer to a result of the same kind. A token has none."""
    return (aval.shape, aval.dtype) if hasattr(aval, "dtype") else None


def _is_whole_program(ctx: mlir.LoweringRuleContext, operands: Sequence[Any]) -> bool:
    """Whether the call takes the program's arguments, in order, and seems to give its results."""
    passed = [x for x in operands if main_function_of(x) is not None]
    positions = [x.arg_number for x in passed]
    if not passed or positions != sorted(positions):
        return False
    returned = ir.FunctionType(
        ir.TypeAttr(main_function_of(passed[0]).attributes["function_type"]).value
    )
    shapes = [tuple(t.shape) for t in returned.results if isinstance(t, ir.RankedTensorType)]
    results: Sequence[Aval] = list(filter(buffer_kind, ctx.avals_out or ()))
    # A key has further axes in memory.
    return len(shapes) == len(results) and all(
        shape[: aval.ndim] == aval.shape for shape, aval in zip(shapes, results, strict=True)
    )


def _pair_as_jit_does(ctx: mlir.LoweringRuleContext, operands: Sequence[Any]) -> dict[int, int]:
    """Gives each result the first free donated argument of its shape and dtype."""
    free: Any = collections.defaultdict(collections.deque)
    arguments: Sequence[Aval] = ctx.avals_in
    results: Sequence[Aval] = ctx.avals_out or ()
    for position, (x, aval) in enumerate(zip(operands, arguments, strict=True)):
        if is_donated(x) and buffer_kind(aval):
            free[buffer_kind(aval)].append(position)
    queues = (free[buffer_kind(aval)] for aval in results)
    return {result: queue.popleft() for result, queue in enumerate(queues) if queue}


def _attributes(operand: Any) -> Any:
    main = main_function_of(operand)
    if main is None or "arg_attrs" not in main.attributes:
        return {}
    return main.attributes["arg_attrs"][operand.arg_number]


def _name(operand: Any) -> str:
    return (
        getattr(operand.location, "name_str", "") if main_function_of(operand) is not None else ""
    )


def _contents(operand: Any, aval: Aval) -> np.ndarray | None:
    maker = getattr(operand, "owner", None)
    if not isinstance(maker, stablehlo.ConstantOp) or not cost.is_a_small_table(aval):
        return None
    is_readable = issubclass(aval.dtype.type, np.bool_ | np.integer | np.floating)  # By MLIR.
    return np.array(maker.value) if is_readable else None


def _stated_sharding(operand: Any) -> Any:
    attributes = _attributes(operand)
    return (
        sdy.TensorShardingAttr(attributes["sdy.sharding"]) if "sdy.sharding" in attributes else None
    )


def _axes_of(stated: Any) -> dict[str, int]:
    axes = map(sdy.MeshAxisAttr, sdy.MeshAttr(stated.mesh_or_ref).axes)
    return {axis.name: axis.size for axis in axes}


def _stated_mesh(operands: Sequence[Any]) -> AbstractMesh | None:
    """The mesh of `in_shardings`, for arguments whose own types have none."""
    stated = filter(None, map(_stated_sharding, operands))
    axes = next(filter(None, map(_axes_of, stated)), None)
    return (
        AbstractMesh(tuple(axes.values()), tuple(axes), (AxisType.Auto,) * len(axes))
        if axes
        else None
    )


def _spread(operand: Any, mesh: Any) -> Spread | None:
    if mesh is None or (stated := _stated_sharding(operand)) is None:
        return None
    dimensions = list(map(sdy.DimensionShardingAttr, stated.dimension_shardings))
    axes = tuple(tuple(sdy.AxisRefAttr(axis).name for axis in d.axes) for d in dimensions)
    if any(axes) and _axes_of(stated) != dict(mesh.shape):
        return None
    return Spread(axes, is_certain=all(d.is_closed for d in dimensions))
