"""The ways to compile a whole program."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import timing
from programs import TRAINING, UPDATES
from programs.parts import Program
from timing import CONCURRENT, FLAGGED

import jax_cwise as cwise

PLAIN, OURS, BY_HAND = "jax.jit", "cwise.jit", "fuse by hand"
PACKED, FRAMEWORK = "packed", "its own jit"


def labels_for(name: str) -> list[str]:
    has_flag = jax.default_backend() == "gpu" and name not in UPDATES
    flagged = [PLAIN + FLAGGED, OURS + FLAGGED] if has_flag else []
    by_hand = [BY_HAND] if name in TRAINING else []
    return [*flagged, *by_hand, PLAIN, OURS, PACKED]


def compile_afresh(program: Program, label: str) -> tuple[float, Any]:
    """The seconds that a contender takes to trace and compile, and its step."""
    wrap = functools.partial(cwise.fuse, reuse=(0, 1)) if label == BY_HAND else lambda f: f
    step = program.make_step(wrap)
    jit: Any = cwise.jit if label.removesuffix(FLAGGED) in (OURS, PACKED) else jax.jit
    jitted = jit(
        _on_a_packed_state(step) if label == PACKED else step,
        donate_argnums=0,
        compiler_options=CONCURRENT if label.endswith(FLAGGED) else None,
    )
    args = jax.eval_shape(functools.partial(fresh_arguments, program, label))
    return timing.first_call(jitted, args)


def fresh_arguments(program: Program, label: str) -> tuple[Any, Any]:
    state, batch = program.state, program.batch
    if label == PACKED:
        return cwise.pack(state), cwise.pack(batch) if program.packs_batch else batch
    return jax.device_put(state, may_alias=False), batch


def _on_a_packed_state(step: Callable[..., Any]) -> Callable[..., Any]:
    def packed_step(state: Any, batch: Any) -> Any:
        state, value = step(
            state.unpack(), batch.unpack() if isinstance(batch, cwise.Packed) else batch
        )
        return cwise.pack(state), value

    return packed_step
