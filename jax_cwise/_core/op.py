"""What every primitive has: eager evaluation, result types, and the choice of a lowering."""

import abc
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.interpreters import partial_eval as pe

from jax_cwise._core import columns, dtypes, native
from jax_cwise._core.arguments import Implementation
from jax_cwise._core.columns import Column

Aval = Any  # A `jax.core.ShapedArray`, whose attributes differ between versions of JAX.


class Op(abc.ABC):
    """A primitive over columns of leaves, with a jnp definition and a CUDA kernel."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.primitive = primitive = Primitive(f"cwise_{name}")
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        ad.primitive_jvps[primitive] = self._jvp
        ad.primitive_transposes[primitive] = self._transpose
        batching.fancy_primitive_batchers[primitive] = self._batch
        pe.dce_rules[primitive] = self._drop_unused_leaves
        pe.custom_partial_eval_rules[primitive] = self._partial_eval
        mlir.register_lowering(primitive, self._lower_elsewhere)
        mlir.register_lowering(primitive, self._lower_cuda, platform="cuda")

    def bind(self, operands: Sequence[Column], **params: Any) -> list[Array]:
        counts = columns.counts_of(operands)
        return self.primitive.bind(*columns.join(operands), counts=counts, **params)

    @abc.abstractmethod
    def with_jnp(self, operands: Sequence[Column], **params: Any) -> list[Array]:
        """The results, from the op's definition."""

    @abc.abstractmethod
    def with_kernel(self, operands: Sequence[Column], **params: Any) -> list[Array]:
        """The results, from a custom call."""

    @abc.abstractmethod
    def _abstract_eval(self, *avals: Aval, **params: Any) -> list[Aval]: ...

    @abc.abstractmethod
    def _jvp(self, primals: Any, tangents: Any, **params: Any) -> tuple[list[Array], list[Any]]: ...

    @abc.abstractmethod
    def _transpose(self, cotangents: Any, *operands: Any, **params: Any) -> list[Any]: ...

    @abc.abstractmethod
    def _batch(self, axis: Any, args: Any, dims: Any, **params: Any) -> tuple[Any, Any]: ...

    # Sharing an equation must not tie a leaf's fate to that of the others.

    def _drop_unused_leaves(self, used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
        eqn = rest[-1]  # JAX 0.12 passes one more argument before it.
        if all(used) or not any(used):
            return [used[0]] * len(eqn.invars), eqn if used[0] else None
        indices = [i for i, is_used in enumerate(used) if is_used]
        kept = columns.take(columns.split(range(len(eqn.invars)), eqn.params["counts"]), indices)
        needed = set(columns.join(kept))
        return [i in needed for i in range(len(eqn.invars))], eqn.replace(
            invars=[eqn.invars[i] for i in columns.join(kept)],
            outvars=[eqn.outvars[i] for i in indices],
            params={**eqn.params, "counts": columns.counts_of(kept)},
        )

    def _partial_eval(self, trace: Any, *flat: Any, **params: Any) -> list[Any]:
        if not params.get("per_leaf", True):
            return trace.default_process_primitive(self.primitive, flat, params)
        operands = columns.split(flat, params["counts"])

        def process(_: bool, indices: list[int]) -> list[Any]:
            own = columns.take(operands, indices)
            own_params = {**params, "counts": columns.counts_of(own)}
            return trace.default_process_primitive(self.primitive, columns.join(own), own_params)

        leaves = columns.leaves(operands)
        known = [all(trace.to_jaxpr_tracer(x).is_known() for x in leaf) for leaf in leaves]
        return columns.by_group(known, process)

    def _lower_elsewhere(self, ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
        if params["implementation"] == "cuda":
            platforms = ", ".join(ctx.platforms or ctx.module_context.platforms)
            raise self._no_kernel(f"the program is lowered for {platforms}, not an NVIDIA GPU.")
        return _lower(self.with_jnp, ctx, *args, **params)

    def _lower_cuda(self, ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
        use_kernel = self._uses_kernel(ctx, params["implementation"])
        return _lower(self.with_kernel if use_kernel else self.with_jnp, ctx, *args, **params)

    def _uses_kernel(self, ctx: mlir.LoweringRuleContext, implementation: Implementation) -> bool:
        if implementation == "xla":
            return False
        if implementation is None and ctx.module_context.lowering_parameters.for_export:
            return False  # The artifact should not need this package.
        unsuited = _why_unsuited(ctx)
        reason = unsuited or native.load()
        if reason and implementation == "cuda":
            raise self._no_kernel(reason)
        if reason and not unsuited:
            _warn_once(reason)
        return reason is None

    def _no_kernel(self, reason: str) -> Exception:
        return RuntimeError(
            f"jax_cwise cannot run {self.name} with implementation='cuda': {reason}"
        )


def _why_unsuited(ctx: mlir.LoweringRuleContext) -> str | None:
    """Why kernels cannot serve this call, wherever they are installed."""
    avals: Sequence[Aval] = ctx.avals_in
    for aval in avals:
        if dtypes.is_packed(aval.dtype):
            return f"{aval.dtype} packs several elements in a byte, which kernels do not read."
    if getattr(ctx.module_context.axis_context, "num_devices", None) != 1:
        return "the program spans several devices, and a kernel would gather its operands."
    return None


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"jax_cwise is using its jnp lowering on the GPU: {reason}", stacklevel=1)


def _lower(
    compute: Callable[..., list[Array]],
    ctx: mlir.LoweringRuleContext,
    *args: Any,
    counts: tuple[int, ...],
    implementation: Implementation,
    **params: Any,
) -> Any:
    def traced(*flat: Array) -> list[Array]:
        return compute(columns.split(flat, counts), **params)

    return mlir.lower_fun(traced, multiple_results=True)(ctx, *args)


def result_types(function: Callable[..., Array], leaves: Sequence[tuple[Aval, ...]]) -> list[Aval]:
    """The type of `function` on each leaf, weak type, sharding and varying axes included."""
    found = {leaf: jax.make_jaxpr(function)(*leaf).out_avals[0] for leaf in set(leaves)}
    return [found[leaf] for leaf in leaves]


def zero_tangent(x: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero)
