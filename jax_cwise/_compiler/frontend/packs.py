"""Lowers a `pack` or `unpack` that no plan has absorbed, as a fused function by itself."""

import functools
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_cwise._compiler import passes
from jax_cwise._compiler.cuda import nvrtc
from jax_cwise._compiler.cuda.scalars import has_a_c_type
from jax_cwise._compiler.cuda.target import Cuda
from jax_cwise._compiler.frontend import execute
from jax_cwise._compiler.ir.setting import Argument, Setting
from jax_cwise._core import cost, precision, routes, sharding
from jax_cwise._core.arguments import Implementation
from jax_cwise._core.routes import Route
from jax_cwise._ops import pack


def _lower(primitive: Primitive, on_gpu: bool, ctx: Any, *args: Any, **params: Any) -> Any:
    avals = [*ctx.avals_in, *ctx.avals_out]
    is_whole, mesh = routes.sees_whole_arrays(ctx), sharding.mesh_of(avals)
    pays = len(avals) - 1 > cost.FEW_COPIES and has_a_c_type(avals[0])
    asked: Implementation = None if pays and (is_whole or mesh is not None) else "xla"
    route = routes.choose(
        "pack", ctx, asked, on_gpu, why_lacking=nvrtc.why_unavailable, on_auto_axes=True
    )
    if route is not Route.JNP:
        with precision.enough_for([avals[0].dtype]):
            jaxpr = jax.make_jaxpr(functools.partial(primitive.bind, **params))(*ctx.avals_in)
        setting = Setting(None, [Argument()] * len(args), {}, None if is_whole else mesh)
        if (planned := passes.make_plan(jaxpr, setting, Cuda())).rewrites:
            return execute.lower(ctx, *args, plan=planned)
    return pack.lower_with_jnp(primitive, ctx, *args, **params)


for _primitive in pack.pack_p, pack.unpack_p:
    mlir.register_lowering(_primitive, functools.partial(_lower, _primitive, False))
    mlir.register_lowering(_primitive, functools.partial(_lower, _primitive, True), platform="cuda")
