"""A benchmark case, and its measurement."""

import collections
import dataclasses
import enum
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import timing
from timing import FLAGGED, Step

RUNS = 5


class Gauge(enum.Enum):
    LOOP = "a step of a jitted loop"
    EAGER = "the host's part of an eager call"
    COMPILE = "tracing and compiling"
    MEMORY = "the compiled program's temporary memory"


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    inputs: Callable[[], Sequence[Any]]
    ours: Step
    peers: dict[str, Step]  # Plain JAX. Our result is checked against the first one's.
    # By the peer's name: the least that its time over ours may be, or the most MB that we may add.
    targets: dict[str, float]
    torch: Step | None = None  # See `timing.torch_timer`.
    compiled_torch: Step | None = None  # The same, for a step that `torch.compile` compiles.
    moved_bytes: int = 0  # If set, a copy of as many bytes is a peer.
    carried: int = 0  # See `timing.loop_timer`.
    steps: int = 200
    gauge: Gauge = Gauge.LOOP

    @property
    def contenders(self) -> dict[str, Step]:
        return {"ours": self.ours, **self.peers}


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    runs: dict[str, list[float]]
    targets: dict[str, float]
    unit: str = "us"
    # Each has a number for ours, and for each peer.
    facts: dict[str, list[int]] = dataclasses.field(default_factory=dict)

    @property
    def peers(self) -> list[str]:
        return [name for name in self.runs if name != "ours"]

    def median(self, contender: str) -> float:
        return statistics.median(self.runs[contender])

    def ratio(self, peer: str) -> float:
        return self.median(peer) / self.median("ours")

    def spread(self) -> float:
        """The widest range of any contender's runs, over their median."""
        return max((max(r) - min(r)) / (statistics.median(r) or 1) for r in self.runs.values())

    def misses(self) -> list[str]:
        def is_missed(peer: str, target: float) -> bool:
            if self.unit == "MB":
                return self.median("ours") > self.median(peer) + target
            return self.ratio(peer) < target

        return [x for x, target in self.targets.items() if x in self.runs and is_missed(x, target)]


@functools.lru_cache(maxsize=16)
def random(shape: tuple[int, ...], dtype: str, seed: int = 0) -> jax.Array:
    """Normal floats, integers from the whole range, or fair coins. A million values repeat."""
    rng, size = np.random.default_rng(seed), min(math.prod(shape), 2**20 + 7)
    if dtype == "bool":
        values: Any = rng.random(size) < 0.5
    elif jnp.issubdtype(dtype, jnp.integer):
        values = np.frombuffer(rng.bytes(size * np.dtype(dtype).itemsize), dtype)
    else:
        values = rng.standard_normal(size).astype(jnp.dtype(dtype))
    return (
        jnp.resize(values, shape) if size < math.prod(shape) else jnp.asarray(values.reshape(shape))
    )


def _samples(case: Case, *inputs: Any) -> list[jax.Array]:
    """The ends of the outermost leaves of our result, and of the first peer's."""

    def ends(x: jax.Array) -> jax.Array:
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        flat = (jax.random.key_data(x) if is_key else x).ravel()
        return jnp.concatenate([flat[:1000], flat[-1000:]]).astype(jnp.float32)

    results = [jax.tree.leaves(step(*inputs)) for step in list(case.contenders.values())[:2]]
    return [jnp.concatenate([ends(x) for x in leaves[:2] + leaves[-2:]]) for leaves in results]


def _jitted(case: Case) -> dict[str, Any]:
    jit = functools.partial(jax.jit, donate_argnums=range(case.carried))
    return {name: jit(step) for name, step in case.contenders.items()}


def _measure_compilation(case: Case, inputs: Sequence[Any]) -> Result:
    runs, facts = {}, collections.defaultdict(list)
    for name, jitted in _jitted(case).items():
        seconds, compiled = timing.first_call(jitted, inputs)
        runs[name] = [seconds]
        if case.carried:
            args = jax.block_until_ready(jax.device_put(inputs, may_alias=False))
            facts["launches"].append(len(timing.gpu_events(functools.partial(compiled, *args))[1]))
    return Result(case.name, runs, case.targets, "s", dict(facts))


def _measure_memory(case: Case, programs: dict[str, Any]) -> Result:
    runs = {
        name: [x.result().memory_analysis().temp_size_in_bytes / 1e6]
        for name, x in programs.items()
    }
    return Result(case.name, runs, case.targets, "MB")


def prepare(case: Case) -> Callable[[], Result]:
    """Starts compiling a case, and returns the function that checks and times it."""
    inputs = case.inputs()
    if case.gauge is Gauge.COMPILE:
        return functools.partial(_measure_compilation, case, inputs)
    if case.gauge is Gauge.MEMORY:
        programs = {name: timing.compile_later(x, *inputs) for name, x in _jitted(case).items()}
        return functools.partial(_measure_memory, case, programs)
    samples = timing.compile_later(jax.jit(functools.partial(_samples, case)), *inputs)
    timers = {
        name: timing.eager_timer(step, inputs, case.steps)
        if case.gauge is Gauge.EAGER
        else timing.loop_timer(step, inputs, case.steps, case.carried)
        for name, step in case.contenders.items()
    }
    if case.gauge is Gauge.LOOP and jax.default_backend() == "gpu":
        name, step = next(iter(case.peers.items()))
        flagged = timing.loop_timer(step, inputs, case.steps, case.carried, flagged=True)
        timers[name + FLAGGED] = flagged
    if case.moved_bytes:
        timers["copy"] = timing.copy_timer(case.moved_bytes, case.steps)
    has_torch = case.torch is not None and timing.start_torch()
    if has_torch and case.compiled_torch:
        timers["torch.compile"] = timing.torch_timer(case.compiled_torch, inputs, case.steps)

    def measure() -> Result:
        actual, expected = samples.result()(*inputs)
        np.testing.assert_allclose(actual, expected, rtol=0.05, atol=0.02, err_msg=case.name)
        if has_torch and case.torch:  # Only now, since it copies the inputs.
            timers["torch"] = timing.torch_timer(case.torch, inputs, case.steps)
        # Contenders take turns, so that drift falls on them all. The first turn warms up.
        turns = [{name: timer() for name, timer in timers.items()} for _ in range(1 + RUNS)][1:]
        return Result(case.name, {n: [turn[n] for turn in turns] for n in timers}, case.targets)

    return measure
