"""Lowers a fused function: by its plan if that changes anything, and otherwise as it stands."""

from typing import Any

from jax.interpreters import mlir

from jax_cwise._compiler import passes
from jax_cwise._compiler.cuda import clusters, nvrtc
from jax_cwise._compiler.cuda.target import TIME_LIMIT_BESIDE_A_DISPLAY, Cuda
from jax_cwise._compiler.frontend import caller, cpu, execute, explain, graphs, repeats
from jax_cwise._compiler.ir.graph import Jaxpr
from jax_cwise._compiler.llvm import runtime
from jax_cwise._compiler.llvm.target import Cpu
from jax_cwise._compiler.plan import Plan
from jax_cwise._compiler.reasons import Reason
from jax_cwise._core import compat, compiler_options, routes
from jax_cwise._core.routes import Route

_CONTEXT = ("platforms", "name_stack", "tokens_in", "dim_var_values", "const_lowering", "traceback")


def lower(
    ctx: mlir.LoweringRuleContext,
    *args: Any,
    call_jaxpr: Jaxpr,
    reuse: tuple[bool, ...],
    implementation: Any,
) -> Any:
    def make_plan() -> Plan:
        time_limit = TIME_LIMIT_BESIDE_A_DISPLAY if routes.has_time_limit(ctx) else None
        target = Cuda(
            time_limit, has_clusters=clusters.CAPABILITIES.issuperset(routes.targets(ctx))
        )
        setting = caller.setting(ctx, args, reuse, implementation)
        return passes.make_plan(call_jaxpr, setting, target)

    def plan_for_the_cpu() -> Plan:
        setting = caller.setting(ctx, args, reuse, implementation)
        return passes.make_plan(call_jaxpr, setting, Cpu(runtime.instruction_set()))

    explain.intercept(make_plan, plan_for_the_cpu, implementation)
    platforms = _platforms(ctx)
    is_gpu = platforms == {"cuda"}
    if implementation == "llvm" or (implementation is None and platforms == {"cpu"}):
        obstacle = cpu.why_no_kernels(ctx, call_jaxpr, implementation)
        if obstacle is None:
            return _by_the_plan(ctx, plan_for_the_cpu(), args)
        if implementation == "llvm":
            raise _cannot_force(implementation, obstacle)
    route = routes.choose(
        "fuse", ctx, implementation, is_gpu, why_lacking=nvrtc.why_unavailable, on_auto_axes=True
    )
    if route is Route.JNP and not (is_gpu and implementation == "xla"):
        results = _as_it_stands(ctx, call_jaxpr, args)
        if "cuda" not in platforms:
            return results
        return repeats.separate(ctx, call_jaxpr, None, args, results)

    planned = make_plan()
    lacks_shardings = Reason.UNKNOWN_SHARDING in planned.reasons and not planned.has_kernels
    if implementation == "cuda" and lacks_shardings:
        raise _cannot_force(implementation, routes.AUTO_AXES)
    if is_gpu and (chosen := graphs.choose(planned)):
        compiler_options.propose(ctx.module_context.module, chosen.value)
    return repeats.separate(ctx, call_jaxpr, planned, args, _by_the_plan(ctx, planned, args))


def _cannot_force(implementation: str | None, reason: str) -> RuntimeError:
    return RuntimeError(f"jax_cwise cannot run fuse with {implementation=}: {reason}")


def _by_the_plan(ctx: mlir.LoweringRuleContext, plan: Plan, args: Any) -> Any:
    if plan.setting.is_forced and plan.faults:
        reason = f"it found a bug of its own: {plan.faults[0]}"
        raise _cannot_force(plan.setting.implementation, reason)
    if plan.rewrites:
        return execute.lower(ctx, *args, plan=plan)
    return _as_it_stands(ctx, plan.jaxpr, args)


def _platforms(ctx: mlir.LoweringRuleContext) -> set[str]:
    """Returns where the equation may run, since JAX cannot dispatch among uncached rules."""
    if compat.runs_on_host(ctx):
        return {"cpu"}
    return set(getattr(ctx, "platforms", None) or ctx.module_context.platforms)


def _as_it_stands(ctx: mlir.LoweringRuleContext, closed: Jaxpr, args: Any) -> Any:
    """Lowers the jaxpr inline, exactly as if the function had not been fused."""
    if not all(hasattr(ctx, name) for name in _CONTEXT):  # JAX's own rule for a call still works.
        return mlir.core_call_lowering(ctx, *args, name="fuse", call_jaxpr=closed)
    module = ctx.module_context
    results, tokens = mlir.jaxpr_subcomp(
        module if ctx.platforms is None else module.replace(platforms=ctx.platforms),
        closed.jaxpr,
        ctx.name_stack,
        ctx.tokens_in,
        [
            mlir.ir_constant(x, aval=v.aval)
            for x, v in zip(closed.consts, closed.jaxpr.constvars, strict=True)
        ],
        *args,
        dim_var_values=ctx.dim_var_values,
        const_lowering=ctx.const_lowering,
        outer_traceback=ctx.traceback,
    )
    ctx.set_tokens_out(tokens)
    return list(results)
