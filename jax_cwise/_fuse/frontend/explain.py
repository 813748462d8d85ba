"""A plan in words.

To report the very plan that would run, this lowers the function, and stops once the plan is made.
"""

import collections
import contextvars
import functools
import pathlib
import textwrap
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jax_cwise._core import native
from jax_cwise._fuse.codegen import kernel
from jax_cwise._fuse.planner import batches, bodies, estimates, placement, savings, schedule
from jax_cwise._fuse.planner.graph import Node, Value
from jax_cwise._fuse.planner.plan import Plan
from jax_cwise._fuse.planner.stages import Kernel

Describer = Callable[[Plan], str]

_ADVICE = {
    placement.UNKNOWN: (
        "use cwise.jit on arguments that are sharded already; or, inside the fused function, pass "
        "the parameters through jax.lax.with_sharding_constraint with their own shardings"
    ),
    schedule.TOO_LARGE: "split the work with jax.lax.optimization_barrier",
    **dict.fromkeys(
        [
            savings.TOO_FEW,
            savings.FUSED_WITH_READERS,
            savings.FUSED_WITH_SOURCES,
            savings.ACCUMULATES,
            batches.TOO_LARGE,
        ],
        "leave it, since XLA is as fast; implementation='cuda' would force a kernel",
    ),
}
_NEGLIGIBLE_HOST_TIME = 100  # Microseconds. Any call costs about half of this.
_PACKAGE = str(pathlib.Path(__file__).parents[2])
_is_wanted = contextvars.ContextVar("jax_cwise_explaining", default=False)


class _Planned(Exception):
    """Carries a plan out of JAX's lowering."""


def add_methods(function: Any, describe: Callable[..., str]) -> Any:
    function.explain = functools.partial(describe, report)
    function.generated_source = functools.partial(describe, _sources)
    return function


def lowering(jitted: Any, args: Any, kwargs: Any, describe: Describer) -> str:
    """Describes the plan of the fused function that is all of a newly made `jit`."""
    traced = jitted.trace(*args, **kwargs)
    token = _is_wanted.set(True)
    try:
        traced.lower(lowering_platforms=("cuda",))
    except _Planned as planned:
        return describe(planned.args[0])
    finally:
        _is_wanted.reset(token)
    return "no kernels: the function computes nothing, or uses a Ref"


def intercept(make_plan: Callable[[], Plan]) -> None:
    """Ends a lowering that is only there to be explained."""
    if _is_wanted.get():
        raise _Planned(make_plan())


def report(plan: Plan) -> str:
    return "\n".join([_work(plan), *_host(plan)])


def _host(plan: Plan) -> Iterator[str]:
    yield f"buffers: {len(plan.jaxpr.in_avals)} in, {len(plan.jaxpr.out_avals)} out"
    host, gpu = estimates.host_time_that_packing_saves(plan), estimates.gpu_time(plan)
    if host > max(gpu / 2, _NEGLIGIBLE_HOST_TIME):
        unknown = ", if each while_loop runs once" if estimates.has_a_while_loop(plan) else ""
        yield (
            f"  the small ones cost the host about {host:.0f} us a call, which is likely to hide "
            f"the GPU's work of roughly {gpu:.0f} us{unknown}"
        )
        yield "  to do: pass and return them in a cwise.pack(state), or take many steps in a scan"


def _work(plan: Plan) -> str:
    names = {x: a.name for x, a in zip(plan.graph.inputs, plan.setting.arguments, strict=True)}
    lines = [line for pair in enumerate(plan.kernels, 1) for line in _kernel(plan, names, *pair)]
    if plan.fault is not None:
        lines.append(f"not fused, because of a bug in jax_cwise: {plan.fault}")
        lines.append("  to do: report it; XLA runs this work, so its results are right")
    elif not plan.has_kernels:
        lines.append("no kernels")
    lines += _buffers(plan, names)

    left: dict[str, list[Node]] = collections.defaultdict(list)
    for stage in plan.stages:
        if not isinstance(stage, Kernel):
            left[stage.reason] += [node for node in stage.nodes if node not in plan.bodies]
    for reason, nodes in left.items():
        if nodes:
            lines.append(f"not fused, as it {reason}: {_names(nodes)}")
            lines += [f"  to do: {_ADVICE[reason]}"] if reason in _ADVICE else []

    for node, plans in plan.bodies.items():
        for body, own in zip(bodies.of(node), plans, strict=True):
            lines += [f"{body.label}:", textwrap.indent(_work(own), "  ")]
    return "\n".join(lines)


def _kernel(plan: Plan, names: dict[Value, str], number: int, stage: Kernel) -> Iterator[str]:
    for regions in stage.twins:
        first, program = regions[0], regions[0].program
        if first.leaf.is_scalar:
            yield f"kernel {number}: scalars; {_names(first.nodes)}"
        else:
            arrays = f"arrays in: {len(program.arrays)}, out: {len(program.outputs)}"
            yield f"kernel {number}: {len(regions)} leaves; {arrays}; {_names(first.nodes)}"
            leaves = [_name_of([region.leaf, *region.whole_arrays], names) for region in regions]
            yield f"  leaves: {_some(leaves)}"
        if line := _users_line(first.nodes[-1]):
            yield f"  from {line}"
    where = "" if plan.placement.mesh is None else ", on each shard"
    # Only the compiled module knows how leaves are cut into blocks.
    is_built = native.why_not_registered() is None
    ours = kernel.launches_of(plan.call_of(stage)) if is_built else stage.launches
    replaced = sum(stage.replaced)
    yield f"  launches: {ours} in place of about {replaced}, which saves {replaced - ours}{where}"


def _buffers(plan: Plan, names: dict[Value, str]) -> Iterator[str]:
    if in_place := [_name_of([x], names) for x in plan.buffers.taken.values() if x in names]:
        yield f"in place: {_some(in_place)}"
        if not plan.setting.replaced:
            yield "  XLA copies each of these first, unless it is donated or a loop's carry"
    if copied := [_name_of([x], names) for x in plan.buffers.copied.values()]:
        yield f"copies: {len(copied)}, as a result replaces what is still needed: {_some(copied)}"
        yield "  to do: return results in the arguments' order, and use only their new values"


def _name_of(arrays: list[Value], names: dict[Value, str]) -> str:
    """The shortest name of an argument among the arrays, or else their type."""
    return min(
        filter(None, map(names.get, arrays)), key=len, default=arrays[0].aval.str_short(True)
    )


def _some(names: list[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def _names(nodes: Iterable[Node]) -> str:
    counts = collections.Counter(node.eqn.primitive.name for node in nodes)
    return ", ".join(name if n == 1 else f"{name} x{n}" for name, n in counts.items())


def _users_line(node: Node) -> str | None:
    """The innermost line that is in no installed package."""
    traceback: Any = node.origin.traceback
    for frame in traceback.frames if traceback else ():
        if "-packages" not in frame.file_name and not frame.file_name.startswith(_PACKAGE):
            return f"{frame.file_name}:{frame.line_num} ({frame.function_name})"
    return None


def _sources(plan: Plan) -> str:
    calls = (own.call_of(stage) for own in plan.with_bodies for stage in own.kernels)
    return "\n".join(map(kernel.source_of, calls))
