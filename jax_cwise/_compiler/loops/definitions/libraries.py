"""What is known of Equinox and Diffrax, without importing them."""

import linecache
from typing import Any

import jax
from jax.extend.core import Primitive

from jax_cwise._compiler.ir.graph import Node

# Equinox compiles each of these by tracing its `impl`, which is Python.
_PRIMITIVES = {
    *("unvmap_all", "unvmap_any", "unvmap_max", "select_if_vmap"),
    *("nonbatchable", "nondifferentiable_backward", "nontraceable"),
    *("vprim", "maybe_set", "linear_solve"),
}
# These ask if any row has work only to keep the rows in step, which no proof could show. A row that
# answers for itself computes what it does without `vmap`.
_HARMLESS_VOTES = [
    # Otherwise every row evaluates again the stage that its last step ended with.
    (
        "/diffrax/_solver/runge_kutta.py",
        "eval_first_stage = eqxi.unvmap_any(first_step | made_jump)",
    ),
    # Otherwise a finished row saves checkpoints of idle steps, and goes back through them.
    ("/equinox/internal/_loop/common.py", "out = unvmap_any(cond_fun(buffer_val))"),
]
_JAX = f"{jax.__path__[0]}/"


def is_from_equinox(primitive: Primitive) -> bool:
    module = getattr(primitive.impl, "__module__", None) or ""
    return primitive.name in _PRIMITIVES and module.startswith("equinox.")


def is_a_harmless_vote(node: Node) -> bool:
    """The file's text is read, so a line that a later release changes is not trusted."""
    match _frames_of(node):
        case [own, caller, *_] if own.file_name.endswith("/equinox/_unvmap.py"):
            line = linecache.getline(caller.file_name, caller.line_num).strip()
            return any(caller.file_name.endswith(x) and line == text for x, text in _HARMLESS_VOTES)
    return False


def raises_an_error(node: Node) -> bool:
    """Whether it is the callback of an `equinox.error_if`."""
    return node.eqn.primitive.name == "pure_callback" and any(
        frame.file_name.endswith("/equinox/_errors.py") for frame in _frames_of(node)
    )


def _frames_of(node: Node) -> list[Any]:
    """Those outside JAX, the innermost first."""
    frames: list[Any] = getattr(node.eqn.source_info.traceback, "frames", [])
    return [x for x in frames if not x.file_name.startswith(_JAX)]
