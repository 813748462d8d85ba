"""Reports a plan in words.

To report the very plan that would run, this lowers the function, and stops once the plan is made.
"""

import collections
import contextvars
import functools
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jax_cwise._compiler.frontend import graphs, verdicts, wording
from jax_cwise._compiler.ir.graph import Node, Value
from jax_cwise._compiler.llvm import runtime
from jax_cwise._compiler.loops.plan import LoopPlan
from jax_cwise._compiler.plan import KernelStep, Plan
from jax_cwise._core import cost
from jax_cwise._tree import seal

_DEVICES = "cpu", "gpu"
_GRAPHS = {
    graphs.Graphs.CONCURRENT: "concurrent graphs",
    graphs.Graphs.WITH_LOOPS: "concurrent graphs, which hold its loops",
    graphs.Graphs.HOWEVER_SHORT: "a graph, however short",
}


class Describer(NamedTuple):
    write: Callable[[Plan], str]
    device: str | None = None  # By default, this machine's.


_wanted = contextvars.ContextVar[Describer | None]("jax_cwise_explaining", default=None)


class _Described(Exception):
    """Carries the text out of JAX's lowering."""


def add_methods(function: Any, describe: Callable[..., str]) -> Any:
    def explain_on(device: str, /, *args: Any, **kwargs: Any) -> str:
        if device not in _DEVICES:
            raise ValueError(f"explain_on takes 'cpu' or 'gpu' first; got {device!r}")
        return describe(Describer(report, device), *args, **kwargs)

    function.explain, function.explain_on = (
        functools.partial(describe, Describer(report)),
        explain_on,
    )
    function.generated_source = functools.partial(describe, Describer(_sources, "gpu"))
    return function


def lowering(jitted: Any, args: Any, kwargs: Any, describer: Describer) -> str:
    """Describes the plan of the fused function that is all of a newly made `jit`."""
    traced = jitted.trace(*args, **kwargs)
    token = _wanted.set(describer)
    try:
        traced.lower(lowering_platforms=("cuda",))
    except _Described as described:
        return described.args[0]
    finally:
        _wanted.reset(token)
    return "no kernels: the function computes nothing, or uses a Ref"


def intercept(
    for_a_gpu: Callable[[], Plan], for_the_cpu: Callable[[], Plan], implementation: Any
) -> None:
    """Ends a lowering that is only there to be explained. Forcing an implementation wins."""
    if (describer := _wanted.get()) is None:
        return
    forced = {"cuda": "gpu", "llvm": "cpu"}.get(implementation)
    if (forced or describer.device or this_device()) == "gpu":
        raise _Described(describer.write(for_a_gpu()))
    if obstacle := runtime.why_unavailable():
        raise _Described(f"no kernels on this CPU, as {obstacle}")
    raise _Described(describer.write(for_the_cpu()))


def this_device() -> str:
    return "gpu" if jax.default_backend() == "gpu" else "cpu"


def report(plan: Plan) -> str:
    if plan.target.platform == "cpu":
        lines = list(verdicts.lines(plan, "this CPU")) or [
            "no loops, and on a CPU only loops get kernels"
        ]
        details = ["details:", _work(plan)] if plan.has_kernels or plan.fault else []
        return "\n".join(
            [*lines, *details, "explain_on('gpu', ...) says what an NVIDIA GPU would run"]
        )
    lines = list(verdicts.lines(plan, "a GPU"))
    return "\n".join(
        [*lines, *["details:"] * bool(lines), _work(plan), *_graphs(plan), *_host(plan)]
    )


def _graphs(plan: Plan) -> Iterator[str]:
    if (chosen := graphs.choose(plan)) is None:
        return
    if graphs.calls_a_foreign_kernel(plan):
        yield "XLA's settings: its defaults, since the program calls another library's kernel"
    else:
        yield f"XLA's settings: {_GRAPHS[chosen]}, unless you set options for its graphs"


def _host(plan: Plan) -> Iterator[str]:
    arguments, results = plan.jaxpr.in_avals, plan.jaxpr.out_avals
    yield f"buffers: {len(arguments)} in, {len(results)} out"
    host, gpu = cost.host_time_that_packing_saves(arguments, results), plan.microseconds
    if host > max(gpu / 2, cost.NEGLIGIBLE_HOST_TIME):
        names = {step.nodes[0].name for inner in plan.with_bodies for step in inner.xla_steps}
        names.update(x.loop.name for inner in plan.with_bodies for x in inner.loops)
        unknown = ", if each while_loop ends soon" if "while" in names else ""
        yield (
            f"  the small ones cost the host about {host:.0f} us a call, which is likely to hide "
            f"the GPU's work of roughly {gpu:.0f} us{unknown}"
        )
        yield "  to do: pass and return them in a cwise.pack(state), or take many steps in a scan"


def _work(plan: Plan) -> str:
    lines = [line for pair in enumerate(plan.kernels, 1) for line in _kernel(plan, *pair)]
    lines += [line for pair in enumerate(plan.loops, 1) for line in _loop(plan, *pair)]
    if plan.fault is not None:
        lines.append(f"not fused, because of a bug in jax_cwise: {plan.fault}")
        lines.append("  to do: report it; XLA runs this work, so its results are right")
    elif not plan.has_kernels:
        lines.append("no kernels")
    lines += _buffers(plan)

    left: dict[tuple[str, str | None], list[Node]] = collections.defaultdict(list)
    for step in (x for x in plan.xla_steps if not x.bodies and plan.target.fuses_leaves):
        if not any(seal.is_type_of_one(x.aval) for x in step.nodes[0].outputs):  # That is no work.
            left[wording.of(step.reason, step.nodes[0])] += step.nodes
    for (cause, advice), nodes in left.items():
        lines.append(f"not fused, as it {cause}: {_names(nodes)}")
        lines += [f"  to do: {advice}"] if advice else []

    for step in plan.xla_steps:
        for body, inner in zip(step.nodes[0].bodies, step.bodies, strict=True):
            lines += [f"{body.label}:", textwrap.indent(_work(inner), "  ")]
    return "\n".join(lines)


def _kernel(plan: Plan, number: int, step: KernelStep) -> Iterator[str]:
    for nodes, leaves, arrays_in, arrays_out in step.twins:
        work = _names(nodes) or f"takes {len(leaves)} results out of a vector"
        if leaves[0][0].is_scalar:
            yield f"kernel {number}: scalars; {work}"
        else:
            arrays = f"arrays in: {arrays_in}, out: {arrays_out}"
            yield f"kernel {number}: {len(leaves)} leaves; {arrays}; {work}"
            yield f"  leaves: {_some([_name_of(x, plan) for x in leaves])}"
        if nodes and (line := verdicts.users_line(nodes[-1])):
            yield f"  from {line}"
    yield _launches(plan, len(step.kernel.launches), step.replaced)


def _loop(plan: Plan, number: int, loop: LoopPlan) -> Iterator[str]:
    steps = verdicts.kind_of(loop.loop, loop.is_a_region)
    worker = "thread" if plan.target.platform == "cuda" else "lane"
    team = f"a {worker}" if loop.team_size == 1 else f"{loop.team_size} {worker}s"
    grid = " x ".join(map(str, loop.grid))
    rows = f"{grid} rows, {team} for each" if grid else f"1 row, in {team}"
    yield f"loop {number}: {steps}; {rows}; state: {loop.state}; registers: about {loop.registers}"
    if line := verdicts.users_line(loop.loop):
        yield f"  from {line}"
    if loop.cluster_size > 1:
        yield f"  {loop.cluster_size} such teams share out each row's long sums"
    if loop.spilled_arrays:
        yield f"  arrays in scratch memory, which is slower: {loop.spilled_arrays}"
    if sums := sum(bool(result.summed_axes) for result in loop.results):
        yield f"  sums over rows, which XLA finishes afterwards: {sums}"
    if loop.has_checks and not loop.raisers:
        overrun = " or is about to overrun the display's time limit" * bool(plan.target.time_limit)
        yield f"  if a row fails a check{overrun}, XLA runs the loop again"
    if any(result.is_rechecked for result in loop.results):
        yield "  if a scaled sum over rows is not finite, XLA computes it again"
    yield _launches(plan, 1, loop.replaced)


def _launches(plan: Plan, ours: int, replaced: int) -> str:
    where = "" if plan.setting.mesh is None else ", on each shard"
    return f"  launches: {ours} in place of about {replaced}, which saves {replaced - ours}{where}"


def _buffers(plan: Plan) -> Iterator[str]:
    if in_place := [_name_of([x], plan) for x in plan.overwritten if x in plan.names]:
        yield f"in place: {_some(in_place)}"
        if not plan.setting.replaced:
            yield "  XLA copies each of these first, unless it is donated or a loop's carry"
    if copied := [_name_of([x], plan) for x in plan.copied]:
        yield f"copies: {len(copied)}, as a result replaces what is still needed: {_some(copied)}"
        yield "  to do: return results in the arguments' order, and use only their new values"


def _name_of(arrays: Sequence[Value], plan: Plan) -> str:
    """Returns the shortest name of an argument among the arrays, or else their type."""
    names = filter(None, map(plan.names.get, arrays))
    return min(names, key=len, default=arrays[0].aval.str_short(True))


def _some(names: list[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def _names(nodes: Iterable[Node]) -> str:
    counts = collections.Counter(node.eqn.primitive.name for node in nodes)
    return ", ".join(name if n == 1 else f"{name} x{n}" for name, n in counts.items())


def _sources(plan: Plan) -> str:
    return "\n".join(plan.sources)
