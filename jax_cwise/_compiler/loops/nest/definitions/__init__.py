"""Definitions of primitives in terms of simpler ones, which have labels and a lowering."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params

from jax_cwise._compiler.ir.graph import Jaxpr, Node, types_in
from jax_cwise._compiler.loops.nest import libraries
from jax_cwise._compiler.loops.nest.definitions import matrices
from jax_cwise._core import compat
from jax_cwise._core.op import Op

# If these are loop-invariant, XLA computes them before the loop.
COSTLY = {*matrices.FUNCTIONS, "custom_linear_solve", "random_gamma", "random_poisson", "sort"}
_logger = logging.getLogger("jax_cwise.passes")


def of(node: Node, platform: str = "") -> Jaxpr | None:
    eqn = node.eqn
    avals: list[Any] = [x.aval for x in eqn.invars]
    if op := Op.of(eqn.primitive):
        with eqn.ctx.manager:
            return op.definition(*avals, **eqn.params)
    if (function := _function_for(node, platform)) is None:
        return None
    with eqn.ctx.manager, contextlib.ExitStack() as stack:
        stack.enter_context(jax.numpy_dtype_promotion("standard"))
        stack.enter_context(jax.numpy_rank_promotion("allow"))
        if node.name and not any(jaxprs_in_params(eqn.params)):  # A row knows nothing of a mesh.
            stack.enter_context(jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())))
            avals = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals]
        try:
            return jax.make_jaxpr(functools.partial(function, **eqn.params))(*avals)
        except Exception:  # A library's code may change. That costs only the kernel.
            _logger.debug("no definition of %s", eqn.primitive, exc_info=True)
            return None


def _function_for(node: Node, platform: str) -> Callable[..., Any] | None:
    if libraries.is_from_equinox(node.eqn.primitive):
        return node.eqn.primitive.impl
    if not all(
        isinstance(n, int) and n for x in types_in(node.eqn) for n in getattr(x, "shape", ())
    ):
        return None
    params = node.eqn.params
    match node.name:
        case "cond" if params.get("branches_platforms"):
            return functools.partial(_branch_for, platform)
        case "custom_linear_solve":
            return _solve
        case "random_gamma" if _sample_gamma is not None:
            return _gamma
        case "random_poisson" if _sample_poisson is not None:
            return _poisson
        case "sort" if params["num_keys"] == 1 and node.inputs[0].aval.dtype.kind != "c":
            is_short = node.inputs[0].shape[params["dimension"]] <= matrices.MOST_COLUMNS
            return _sort if is_short else None
    return matrices.function_for(node)


def _branch_for(
    platform: str, _: Array, *operands: Array, branches: Any, branches_platforms: Any
) -> Any:
    """Runs the platform's branch of `lax.platform_dependent`. None stands for any platform."""
    pairs = zip(branches, branches_platforms, strict=True)
    chosen = next((x for x, names in pairs if names is None or platform in names), branches[0])
    return jaxpr_as_fun(chosen)(*operands)


def _solve(*operands: Array, const_lengths: Any, jaxprs: Any) -> Any:
    """Runs `custom_linear_solve`, whose operands are four jaxprs' constants and then the vector."""
    start = const_lengths.matvec + const_lengths.vecmat
    constants = operands[start : start + const_lengths.solve]
    return jaxpr_as_fun(jaxprs.solve)(*constants, *operands[sum(const_lengths) :])


_sample_gamma = compat.private("jax._src.random.core", "_gamma_one")
_sample_poisson = compat.private("jax._src.random.core", "_poisson_one_key")  # Since JAX 0.12.


def _gamma(keys: Array, shapes: Array, *, log_space: bool, out_sharding: Any = None) -> Array:
    """Runs JAX's sampler on the keys that JAX gives it, but without flattening the axes."""
    split = functools.partial(jax.random.split, num=shapes.shape[keys.ndim :])
    element_keys = matrices.over_leading_axes(split, keys.ndim)(keys)
    sample = functools.partial(_sample_gamma, log_space=log_space)
    return matrices.over_leading_axes(sample, shapes.ndim)(element_keys, shapes)


def _poisson(keys: Array, means: Array, *, dtype: Any, out_sharding: Any) -> Array:
    sample = functools.partial(_sample_poisson, shape=means.shape[keys.ndim :], dtype=dtype)
    return matrices.over_leading_axes(sample, keys.ndim)(keys, means)


def _sort(*operands: Array, dimension: int, **_: Any) -> Sequence[Array]:
    """A rank sort: each key's place is the number of keys that come before it. NaNs come last."""
    lines = [jnp.moveaxis(x, dimension, -1) for x in operands]
    key, other = lines[0][..., :, None], lines[0][..., None, :]
    positions = jnp.arange(lines[0].shape[-1], dtype="i4")
    is_less = (other < key) | ((key != key) & (other == other))
    is_tied = (other == key) | ((key != key) & (other != other))
    places = (is_less | (is_tied & (positions < positions[:, None]))).sum(-1, dtype="i4")
    order = lax.argmax(places[..., None, :] == positions[:, None], places.ndim, "i4")
    pick = matrices.over_leading_axes(lambda line, indices: line[indices], order.ndim - 1)
    return [jnp.moveaxis(pick(x, order), -1, dimension) for x in lines]
