"""Clocks for one step of a jitted loop, of a PyTorch CUDA graph, and of eager calls."""

import concurrent.futures
import functools
import importlib.util
import pathlib
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cwise._compiler.cuda import nvrtc
from jax_cwise._compiler.llvm import compiler

Step = Callable[..., Any]
Timer = Callable[[], float]  # Runs once, and returns microseconds per step.

# XLA's own way to hide small kernels: it runs those of a CUDA graph side by side.
CONCURRENT = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
FLAGGED = " + flag"

_compilers = concurrent.futures.ThreadPoolExecutor()
_compiling: list[concurrent.futures.Future[Any]] = []


def compile_later(jitted: Any, *args: Any) -> concurrent.futures.Future[Any]:
    _compiling.append(_compilers.submit(jitted.lower(*args).compile))
    return _compiling[-1]


def await_compilers() -> None:
    """Nothing is timed while something compiles."""
    concurrent.futures.wait(_compiling)
    _compiling.clear()


def loop_timer(
    step: Step, inputs: Sequence[Any], steps: int, carried: int = 0, flagged: bool = False
) -> Timer:
    """Times `step(*inputs)` in a jitted loop with a donated carry.

    With `carried`, the step returns a tuple that replaces that many leading inputs.
    """

    def body(_: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        # The barrier ties the inputs to the last result, so that nothing leaves the loop.
        args, _ = lax.optimization_barrier(state)
        result = step(*args)
        return ((*result, *args[carried:]), ()) if carried else (args, result)

    unread = () if carried else jax.eval_shape(step, *inputs)
    loop = jax.jit(
        lambda state: lax.fori_loop(0, steps, body, state),
        donate_argnums=0,
        compiler_options=CONCURRENT if flagged else None,
    )
    compiled = compile_later(loop, (tuple(inputs), unread))
    state = None

    def timer() -> float:
        nonlocal state
        if state is None:  # The first result is never read, so any array of its type will do.
            blank = jax.tree.map(lambda x: jnp.empty(x.shape, x.dtype), unread)
            state = jax.device_put((tuple(inputs), blank), may_alias=False)
        start = time.perf_counter()
        state = jax.block_until_ready(compiled.result()(state))
        return (time.perf_counter() - start) / steps * 1e6

    return timer


@functools.lru_cache(maxsize=4)
def copy_timer(moved_bytes: int, steps: int) -> Timer:
    """Times a device-to-device copy that reads and writes `moved_bytes` in all."""
    source = jax.random.bits(jax.random.key(0), (moved_bytes // 8,), jnp.uint32)
    return loop_timer(jnp.copy, [source], steps)


def eager_timer(step: Step, inputs: Sequence[Any], steps: int) -> Timer:
    """Times the host's part of an eager call."""

    def timer() -> float:
        start = time.perf_counter()
        for _ in range(steps):
            result = step(*inputs)
        elapsed = time.perf_counter() - start
        jax.block_until_ready(result)
        return elapsed / steps * 1e6

    return timer


def first_call(jitted: Any, inputs: Sequence[Any]) -> tuple[float, Any]:
    """The seconds that tracing and compiling take with nothing cached, and the program."""
    jax.clear_caches()
    nvrtc.compile_source.cache_clear()
    compiler.compile_source.cache_clear()
    start = time.perf_counter()
    compiled = jitted.lower(*inputs).compile()
    return time.perf_counter() - start, compiled


def gpu_events(run: Callable[[], Any]) -> tuple[Any, list[tuple[float, float]]]:
    """What `run` returns, and when each kernel and copy that it starts begins and ends."""
    with tempfile.TemporaryDirectory() as folder:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level, options.enable_hlo_proto = 0, False
        with jax.profiler.trace(folder, profiler_options=options):
            result = jax.block_until_ready(run())
        (file,) = pathlib.Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(file)).planes
        lines = [line for plane in planes if "GPU" in plane.name for line in plane.lines]
        streams = [line for line in lines if line.name.startswith("Stream")]
        return result, [(event.start_ns, event.end_ns) for line in streams for event in line.events]


def busy_nanoseconds(events: list[tuple[float, float]]) -> float:
    """For how long at least one of the events is running."""
    busy = reached = 0.0
    for start, end in sorted(events):
        busy += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return busy


def start_torch() -> bool:
    """Whether PyTorch can be timed. Starting it takes seconds, which workers spend together."""
    if jax.default_backend() != "gpu" or not importlib.util.find_spec("torch"):
        return False
    import torch

    torch.ones(1, device="cuda")
    return True


def torch_timer(prepare: Step, inputs: Sequence[Any], steps: int) -> Timer:
    """Times, in a CUDA graph, the function of no arguments that `prepare(torch, *inputs)` gives."""
    import torch

    step = prepare(torch, *jax.tree.map(lambda x: torch.from_dlpack(x).clone(), inputs))
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        for _ in range(2):  # An optimiser makes its state in the first.
            step()
    torch.cuda.synchronize()
    await_compilers()  # No other thread may use CUDA during a capture.
    graph, per_graph = torch.cuda.CUDAGraph(), 5
    with torch.cuda.graph(graph):
        for _ in range(per_graph):
            step()

    def timer(keep_alive: Step = step) -> float:
        start = time.perf_counter()
        for _ in range(steps // per_graph):
            graph.replay()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / (steps // per_graph * per_graph) * 1e6

    return timer
