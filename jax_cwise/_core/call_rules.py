"""The transformation rules of a primitive that calls its parameter `call_jaxpr`.

JAX offers its own from 0.11 on. For 0.10 they are made here, of the private helpers that its rules
for `jit` use. All but the first lines of `register` can go when 0.10 does.
"""

import functools
import inspect
from typing import Any

import jax
from jax.extend import core
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.core.primitives import closed_call_p
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from jax_cwise._core import compat

_jvp_jaxpr = compat.private("jax._src.interpreters.ad", "jvp_jaxpr")
_backward_pass = compat.private("jax._src.interpreters.ad", "backward_pass")
_batch_jaxpr = compat.private("jax._src.interpreters.batching", "batch_jaxpr2")
_split_jaxpr = compat.private(
    "jax._src.interpreters.partial_eval", "partial_eval_jaxpr_nounits_fwd"
)


def register(primitive: Primitive) -> bool:
    """Returns whether the primitive can be transformed."""
    if own := getattr(core, "register_call_primitive_rules", None):
        own(primitive)
        return True
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(
        lambda *_, call_jaxpr, **__: (call_jaxpr.out_avals, call_jaxpr.effects)
    )
    ad.primitive_jvps[primitive] = functools.partial(_jvp, primitive)
    ad.primitive_transposes[primitive] = functools.partial(_transpose, primitive)
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive)
    pe.custom_partial_eval_rules[primitive] = functools.partial(_partial_eval, primitive)
    pe.dce_rules[primitive] = pe.dce_rules[closed_call_p]
    pe.partial_eval_jaxpr_custom_rules[primitive] = pe.partial_eval_jaxpr_custom_rules[
        closed_call_p
    ]
    primitive.to_lojax = _unfused  # type: ignore[method-assign]
    with compat.optional("fuse a function"):
        for helper, count in (_jvp_jaxpr, 3), (_backward_pass, 5), (_batch_jaxpr, 3):
            inspect.signature(helper).bind(*range(count))
        inspect.signature(_split_jaxpr).bind(*range(2), instantiate=False)
        return True
    return False


def _unfused(*args: Any, call_jaxpr: Any, **_: Any) -> Any:
    return jaxpr_as_fun(call_jaxpr)(*args)


def _jvp(primitive: Primitive, primals: Any, tangents: Any, call_jaxpr: Any, **params: Any) -> Any:
    moving = [not isinstance(t, ad.Zero) for t in tangents]
    jaxpr, reached = _jvp_jaxpr(call_jaxpr, moving, False)
    passed = (t for t in tangents if not isinstance(t, ad.Zero))
    results = primitive.bind(*primals, *passed, call_jaxpr=jaxpr, **params)
    found = iter(results[len(reached) :])
    return results[: len(reached)], [
        next(found) if is_reached else ad.Zero(aval.to_tangent_aval())
        for aval, is_reached in zip(call_jaxpr.out_avals, reached, strict=True)
    ]


def _transpose(
    primitive: Primitive, cotangents: Any, *args: Any, call_jaxpr: Any, **params: Any
) -> Any:
    # Zeros and undefined primals are pytrees without leaves, so they stay symbolic.
    flat, structure = jax.tree.flatten((args, cotangents))

    def backward(*flat: Any) -> Any:
        given = jax.tree.unflatten(structure, flat)
        return _backward_pass(call_jaxpr.jaxpr, False, call_jaxpr.consts, *given)

    jaxpr, shapes = jax.make_jaxpr(backward, return_shape=True)(*flat)
    return jax.tree.unflatten(
        jax.tree.structure(shapes), primitive.bind(*flat, call_jaxpr=jaxpr, **params)
    )


def _batch(
    primitive: Primitive, axis: Any, args: Any, dims: Any, call_jaxpr: Any, **params: Any
) -> Any:
    jaxpr, result_dims = _batch_jaxpr(call_jaxpr, axis, tuple(dims))
    return primitive.bind(*args, call_jaxpr=jaxpr, **params), list(result_dims)


def _partial_eval(
    primitive: Primitive, trace: Any, *args: Any, call_jaxpr: Any, **params: Any
) -> Any:
    tracers = list(map(trace.to_jaxpr_tracer, args))
    known = [t.pval.get_known() for t in tracers if t.is_known()]
    now, later, is_late, computed, forwarded = _split_jaxpr(
        call_jaxpr, [not t.is_known() for t in tracers], instantiate=False
    )
    results = primitive.bind(*known, call_jaxpr=now, **params)
    count = len(results) - len(computed)
    early, new = iter(results[:count]), iter(results[count:])
    available = [*call_jaxpr.consts, *known]
    residuals = [next(new) if i is None else available[i] for i in forwarded]
    operands = [
        *map(trace.new_instantiated_const, residuals),
        *(t for t in tracers if not t.is_known()),
    ]
    late = iter(
        trace.default_process_primitive(primitive, operands, {**params, "call_jaxpr": later})
    )
    return [next(late if flag else early) for flag in is_late]
