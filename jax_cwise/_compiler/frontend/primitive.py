"""The primitive that holds a fused function's jaxpr until the platform is known.

It is a call, with JAX's own rules for calls, so transformations rewrite the jaxpr and leave it
fused. Its other parameters are `implementation`, and `reuse`, which has a flag for each operand.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Var
from jax.interpreters import mlir, xla
from jax.interpreters import partial_eval as pe

from jax_cwise._compiler.frontend import caller, lost_updates, lowering
from jax_cwise._compiler.ir.graph import Jaxpr, equations_in
from jax_cwise._compiler.ir.primitives import fuse_p
from jax_cwise._core import call_rules, compat, interpreters
from jax_cwise._core.arguments import FusedImplementation

_LAYOUT_CONSTRAINTS = [
    compat.private("jax._src.pjit", f"{name}_p")
    for name in ("layout_constraint", "sharding_constraint", "relayout")
]


def call(
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    reused: Iterable[Any],
    implementation: FusedImplementation,
) -> Any:
    """Traces `function(*args, **kwargs)` as one equation. `reused` lists some of those arrays."""
    leaves = jax.tree.leaves((args, kwargs))
    is_debugging = compat.option("jax_debug_nans") or compat.option("jax_debug_infs")
    if is_debugging and not any(isinstance(x, jax.core.Tracer) for x in leaves):
        return function(*args, **kwargs)  # JAX is running it again, to find the op to blame.

    if not _HAS_RULES:
        return function(*args, **kwargs)
    closed, structure = _trace(function, args, kwargs)
    if _uses_refs(closed.jaxpr):
        return function(*args, **kwargs)  # A plan would not keep reads and writes in order.

    # What the function closes over may be traced, so that becomes operands too.
    jaxpr = closed.jaxpr
    constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    known = [var for var, x in constants.items() if _must_be_seen(x)]
    seen = {var: np.asarray(jax.device_get(constants.pop(var))) for var in known}
    operands = [*leaves, *constants.values()]
    caller.note_constants(filter(_is_at_hand, operands))
    reused_ids = set(map(id, reused))
    results = fuse_p.bind(
        *operands,
        call_jaxpr=ClosedJaxpr(
            jaxpr.replace(constvars=[*seen], invars=[*jaxpr.invars, *constants]), [*seen.values()]
        ),
        reuse=tuple(id(x) in reused_ids for x in operands),
        implementation=implementation,
    )
    return structure.unflatten(_with_layouts(jaxpr, results))


def _is_at_hand(x: Any) -> bool:
    """Returns whether `x` is an array that is neither traced nor spread over devices."""
    if isinstance(x, jax.Array):
        return not isinstance(x, jax.core.Tracer) and len(x.devices()) == 1
    return isinstance(x, np.ndarray)


def _must_be_seen(x: Any) -> bool:
    """Returns whether `x` is a constant that a proof needs.

    Such are Diffrax's flags, an `arange` of rows, and NumPy's test of that for negative indices.
    """
    kind = getattr(getattr(x, "dtype", None), "kind", "")
    if not _is_at_hand(x) or kind not in ("b", "i", "u") or x.ndim > 1:
        return False
    if x.ndim == 0:
        return kind == "b"
    return np.array_equal(jax.device_get(x), np.arange(len(x)) * (kind != "b"))


def _trace(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Jaxpr, Any]:
    """Returns the jaxpr and the result's structure, whose classes may not accept mere types."""
    structures, watch = [], lost_updates.Watch()

    @functools.wraps(function, updated=())
    def watched(*args: Any, **kwargs: Any) -> Any:
        with watch.while_tracing():
            result = function(*args, **kwargs)
        structures.append(jax.tree.structure(result))
        return result

    closed = jax.make_jaxpr(watched)(*args, **kwargs)
    watch.check(closed.jaxpr)
    return closed, structures[0]


def _with_layouts(jaxpr: Any, results: list[Any]) -> list[Any]:
    """Constrains results again, since `jit` takes their layouts only from its own equations."""
    constraints = {
        eqn.outvars[0]: eqn
        for eqn in jaxpr.eqns
        if eqn.primitive in _LAYOUT_CONSTRAINTS and eqn.params.get("layout", True) is not None
    }

    def constrained(var: Any, x: Any) -> Any:
        eqn = constraints.get(var) if isinstance(var, Var) else None
        return x if eqn is None else eqn.primitive.bind(x, **eqn.params)

    return list(map(constrained, jaxpr.outvars, results))


def _jaxpr_of(*_: Any, call_jaxpr: Jaxpr, **__: Any) -> Jaxpr:
    return call_jaxpr


def _uses_refs(jaxpr: Any) -> bool:
    operands = (var for eqn in equations_in(jaxpr) for var in eqn.invars)
    return any(isinstance(var.aval, jax.ref.AbstractRef) for var in operands)


def _keeping_reuse_in_step(drop_unused: Callable[..., Any]) -> Callable[..., Any]:
    def rule(*args: Any) -> tuple[list[bool], Any]:
        used_inputs, eqn = drop_unused(*args)
        if eqn is not None:
            reuse = eqn.params["reuse"] if len(eqn.params["reuse"]) == len(used_inputs) else ()
            kept = tuple(itertools.compress(reuse, used_inputs))
            eqn = eqn.replace(params={**eqn.params, "reuse": kept})
        return used_inputs, eqn

    return rule


_HAS_RULES = call_rules.register(fuse_p)
fuse_p.def_impl(functools.partial(xla.apply_primitive, fuse_p))
pe.dce_rules[fuse_p] = _keeping_reuse_in_step(pe.dce_rules[fuse_p])
interpreters.check_and_expand_as(fuse_p, _jaxpr_of)
interpreters.sparsify_as(fuse_p, _jaxpr_of)
interpreters.track_keys_as(fuse_p, _jaxpr_of)
# A cached rule would be lowered apart from the program, and could not see its caller.
mlir.register_lowering(fuse_p, lowering.lower, cacheable=False)
