"""Reads what the enclosing `jit` says of a fused function's operands: their donation and sharding.

No type holds these facts, but JAX writes them on the arguments of the module's main function. What
the program closes over is a constant there, or a further argument. Nothing is known of any other
operand, which can only cost speed.
"""

import collections
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType

from jax_cwise._compiler.ir.setting import Argument, AutoSharding, Reuse, Setting, is_worth_knowing
from jax_cwise._core import routes, sharding
from jax_cwise._core.arguments import FusedImplementation
from jax_cwise._core.custom_call import main_function_of
from jax_cwise._core.sharding import Aval

# JAX 0.12 passes a constant of over 1 KB as an argument, and tells a lowering rule only its id.
_constants_by_id = weakref.WeakValueDictionary[int, Any]()


def note_constants(constants: Iterable[Any]) -> None:
    """Lets a plan see the contents of these arrays, wherever they are its operands."""
    _constants_by_id.update({id(x): x for x in constants})


def setting(
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    reuse: tuple[bool, ...],
    implementation: FusedImplementation,
) -> Setting:
    if len(reuse) != len(operands):  # A transformation has changed what the operands are.
        reuse = (False,) * len(operands)
    mesh = None
    if not routes.sees_whole_arrays(ctx):
        mesh = sharding.mesh_of([*ctx.avals_in, *(ctx.avals_out or ())]) or _stated_mesh(operands)
    is_whole = _is_whole_program(ctx, operands)
    hoisted = {x: _constants_by_id.get(i) for i, x in getattr(ctx, "const_lowering", {}).items()}

    def argument(x: Any, aval: Aval, is_named: bool) -> Argument:
        unnamed = (Reuse.YES if is_whole else Reuse.IF_ADDED_TO) if is_donated(x) else Reuse.NO
        allowed = Reuse.YES if is_named else unnamed
        contents = _contents(x, aval, hoisted) if is_worth_knowing(aval) else None
        return Argument(_name(x), allowed, _auto_sharding(x, mesh), contents)

    arguments = list(map(argument, operands, ctx.avals_in, reuse))
    replaced = _pair_as_jit_does(ctx, operands) if is_whole else {}
    is_lost = mesh is None and not routes.sees_whole_arrays(ctx)
    is_a_program = is_whole and routes.is_for_one_device(ctx)
    return Setting(implementation, arguments, replaced, mesh, is_lost, is_a_program=is_a_program)


def is_donated(operand: Any) -> bool:
    attributes = _attributes(operand)
    return "tf.aliasing_output" in attributes or "jax.buffer_donor" in attributes


def buffer_kind(aval: Aval) -> tuple[Any, Any] | None:
    """Returns the shape and dtype by which `jit` pairs donations, or None for a token."""
    return (aval.shape, aval.dtype) if hasattr(aval, "dtype") else None


def _is_whole_program(ctx: mlir.LoweringRuleContext, operands: Sequence[Any]) -> bool:
    """Returns whether the call takes the program's arguments in order, and gives its results."""
    passed = [x for x in operands if main_function_of(x) is not None]
    positions = [x.arg_number for x in passed]
    if not passed or positions != sorted(positions):
        return False
    signature = main_function_of(passed[0]).attributes["function_type"]
    returned = ir.FunctionType(ir.TypeAttr(signature).value)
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
    is_an_argument = main_function_of(operand) is not None
    return getattr(operand.location, "name_str", "") if is_an_argument else ""


def _contents(operand: Any, aval: Aval, hoisted: dict[Any, Any]) -> np.ndarray | None:
    if (constant := hoisted.get(operand)) is not None:
        return np.asarray(constant, aval.dtype)
    maker = getattr(operand, "owner", None)
    if not isinstance(maker, stablehlo.ConstantOp):
        return None
    is_readable = issubclass(aval.dtype.type, np.bool_ | np.integer | np.floating)  # By MLIR.
    return np.array(maker.value) if is_readable else None


def _stated_sharding(operand: Any) -> Any:
    attributes = _attributes(operand)
    is_stated = "sdy.sharding" in attributes
    return sdy.TensorShardingAttr(attributes["sdy.sharding"]) if is_stated else None


def _axes_of(stated: Any) -> dict[str, int]:
    axes = map(sdy.MeshAxisAttr, sdy.MeshAttr(stated.mesh_or_ref).axes)
    return {axis.name: axis.size for axis in axes}


def _stated_mesh(operands: Sequence[Any]) -> AbstractMesh | None:
    """Returns the mesh of `in_shardings`, for arguments whose types have none."""
    stated = filter(None, map(_stated_sharding, operands))
    axes = next(filter(None, map(_axes_of, stated)), None)
    if not axes:
        return None
    return AbstractMesh(tuple(axes.values()), tuple(axes), (AxisType.Auto,) * len(axes))


def _auto_sharding(operand: Any, mesh: Any) -> AutoSharding | None:
    if mesh is None or (stated := _stated_sharding(operand)) is None:
        return None
    dimensions = list(map(sdy.DimensionShardingAttr, stated.dimension_shardings))
    axes = tuple(tuple(sdy.AxisRefAttr(axis).name for axis in d.axes) for d in dimensions)
    if any(axes) and _axes_of(stated) != dict(mesh.shape):
        return None
    return AutoSharding(axes, is_certain=all(d.is_closed for d in dimensions))
