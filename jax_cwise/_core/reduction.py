"""The factory of primitives that sum."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching

from jax_cwise._core import columns, custom_call, dtypes, native, shapes, sharding
from jax_cwise._core.columns import Column
from jax_cwise._core.compat import inline_jit
from jax_cwise._core.cost import Policy
from jax_cwise._core.op import Op, is_zero, result_types, zero_tangent
from jax_cwise._core.sharding import Aval

# rule(tangents, operands, **params) -> the results' tangents
TotalTangentRule = Callable[..., list[Array]]
# rule(cotangents, operands, implementation) -> one operand's cotangents
TotalTransposeRule = Callable[[Column, list[Any], Policy], Column]


class Reduction(Op):
    """The sum of a term over the trailing axes of its operands, which have one shape and dtype.

    Args:
      name: The kernel's name in `DefineOp`.
      definition: `definition(*operands, axis)` on real operands that are already widened. The
        two parts of complex operands go through it in turn.

    A boolean result says that the sum is zero, so `definition` is then a test that all elements
    pass, and results combine by "and".
    """

    def __init__(self, name: str, definition: Callable[..., Array]) -> None:
        super().__init__(name)
        self.tangent_rules: dict[int, TotalTangentRule] = {}
        self.transpose_rules: dict[int, TotalTransposeRule] = {}

        @inline_jit("kept", "dtype")
        def on_leaf(*operands: Array, kept: int, dtype: np.dtype) -> Array:
            wide = _accumulator(operands[0].dtype, dtype)
            parts = (jnp.real, jnp.imag) if jnp.iscomplexobj(operands[0]) else (jnp.real,)
            axis = tuple(range(kept, operands[0].ndim))
            sums = [definition(*(part(x).astype(wide) for x in operands), axis) for part in parts]
            return dtypes.convert(_add(sums), dtype)

        self._on_leaf = on_leaf

    def __call__(
        self,
        *operands: Column,
        dtype: np.dtype,
        implementation: Policy,
        kept: int = 0,
        per_leaf: bool = False,
    ) -> list[Array]:
        """One sum for each leaf, or one for all. A sum keeps the `kept` leading axes."""
        params = dict(dtype=dtype, implementation=implementation, kept=kept, per_leaf=per_leaf)
        leaves = sharding.vary_together(columns.leaves(operands))

        def reduce(_: Any, indices: list[int]) -> list[Array]:
            return self.bind(list(zip(*(leaves[i] for i in indices), strict=True)), **params)

        def key(x: Array) -> Any:
            """A call has one accumulator, and adds up only sums of one type."""
            spread = sharding.varying(x), sharding.spec_of(jax.typeof(x))[:kept]
            return _accumulator(x.dtype, dtype), None if per_leaf else spread

        keys = [key(leaf[0]) for leaf in leaves]
        if per_leaf:
            return columns.by_group(keys, reduce)
        return [_add([reduce(*group)[0] for group in columns.groups(keys).items()])]

    # ---- Lowerings ----

    def with_jnp(self, operands: Sequence[Column], **params: Any) -> list[Array]:
        on_leaf = functools.partial(self._on_leaf, kept=params["kept"], dtype=params["dtype"])
        sums = [on_leaf(*leaf) for leaf in columns.leaves(operands)]
        return sums if params["per_leaf"] else [_add(sums)]

    def _in_one_call(self, operands: Sequence[Column], **params: Any) -> list[Array]:
        leaves, kept, dtype = operands[0], params["kept"], params["dtype"]
        results = [jax.ShapeDtypeStruct(x.shape[:kept], dtype) for x in leaves]
        # Only a row longer than a part is cut. It then has floor(row / part) >= 1 full parts and at
        # most one shorter, so at most 2 * floor(row / part) in all. Each leaves a partial sum.
        all_bytes = sum(x.size * x.dtype.itemsize for x in leaves)
        partials = 2 * (all_bytes // native.kernels().least_part_bytes)
        if not params["per_leaf"] and len(leaves) > 1:
            partials += sum(result.size for result in results)
            results = results[:1]
        scratch = jax.ShapeDtypeStruct((partials,), _accumulator(leaves[0].dtype, dtype))
        return custom_call.call(self.name, columns.join(operands), [*results, scratch], {})[:-1]

    def on_shards(
        self, operands: Sequence[Column], mesh: Any, results: Sequence[Aval], **params: Any
    ) -> list[Array]:
        alike = list(zip(*sharding.shard_together(columns.leaves(operands)), strict=True))
        specs = [sharding.spec_of(jax.typeof(x))[params["kept"] :] for x in alike[0]]
        on_shard = functools.partial(self._on_shard, list(map(sharding.mesh_axes, specs)), **params)
        return sharding.map_shards(on_shard, mesh, alike, results)

    def _on_shard(
        self, split_over: list[tuple[Any, ...]], operands: Sequence[Column], **params: Any
    ) -> list[Array]:
        """One device's part. `split_over` has the mesh axes that split each leaf's summed axes."""
        dtype = params["dtype"]
        # Shards' sums are added before they are rounded.
        wide = dtype if dtype == np.bool_ else _accumulator(operands[0][0].dtype, dtype)
        keys = [frozenset(axes) for axes in split_over]

        def shard_sums(indices: list[int]) -> list[Array]:
            return self.with_kernel(columns.take(operands, indices), **{**params, "dtype": wide})

        if params["per_leaf"]:
            sums = columns.by_group(keys, lambda _, own: psum(shard_sums(own), split_over[own[0]]))
        else:
            # One all-reduce serves all leaves if only one replica of each takes part.
            axes = tuple(dict.fromkeys(columns.join(split_over)))
            parts = [
                _on_first_replica(
                    shard_sums(indices)[0], [name for name in axes if name not in own]
                )
                for own, indices in columns.groups(keys).items()
            ]
            sums = psum([_add(parts)], axes)
        return [dtypes.convert(x, dtype) for x in sums]

    # ---- Rules ----

    def _abstract_eval(self, *avals: Aval, **params: Any) -> list[Aval]:
        on_leaf = functools.partial(self._on_leaf, kept=params["kept"], dtype=params["dtype"])
        sums = result_types(on_leaf, columns.leaves(columns.split(avals, params["counts"])))
        if params["per_leaf"]:
            return sums
        return result_types(lambda *terms: _add(terms), [tuple(dict.fromkeys(sums))])

    def _jvp(self, primals: Any, tangents: Any, **params: Any) -> tuple[list[Array], list[Any]]:
        results = self.primitive.bind(*primals, **params)
        counts = params.pop("counts")
        operands, tangents = columns.split(primals, counts), columns.split(tangents, counts)
        terms: list[list[Array]] = [[] for _ in results]
        for position, rule in self.tangent_rules.items():
            indices = [i for i, t in enumerate(tangents[position]) if not is_zero(t)]
            if indices:
                moving = [tangents[position][i] for i in indices]
                found = rule(moving, columns.take(operands, indices), **params)
                for i, term in zip(indices if params["per_leaf"] else [0], found, strict=True):
                    terms[i].append(term)
        pairs = zip(results, terms, strict=True)
        return results, [_add(own) if own else zero_tangent(result) for result, own in pairs]

    def _transpose(self, cotangents: Any, *flat: Any, **params: Any) -> list[Any]:
        operands = columns.split(flat, params["counts"])
        found: list[list[Any]] = [[None] * len(column) for column in operands]
        for position, rule in self.transpose_rules.items():
            indices = [
                i
                for i, (x, cotangent) in enumerate(columns.leaves([operands[position], cotangents]))
                if ad.is_undefined_primal(x) and not is_zero(cotangent)
            ]
            if indices:
                own_cotangents, *own = columns.take([cotangents, *operands], indices)
                parts = rule(own_cotangents, own, params["implementation"])
                for i, part in zip(indices, parts, strict=True):
                    found[position][i] = shapes.sum_to(part, operands[position][i].aval)
        return columns.join(found)

    def _batch(self, axis: Any, args: Any, dims: Any, **params: Any) -> tuple[Any, Any]:
        operands = columns.split(list(zip(args, dims, strict=True)), params.pop("counts"))

        def to_front(x: Array, dim: int | None) -> Array:
            return batching.bdim_at_front(x, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)

        def reduce(batched: bool, indices: list[int]) -> list[Array]:
            own = columns.take(operands, indices)
            arrays = [[to_front(x, dim) if batched else x for x, dim in column] for column in own]
            return self(*arrays, **{**params, "kept": params["kept"] + batched})

        batched = [any(dim is not None for _, dim in leaf) for leaf in columns.leaves(operands)]
        if params["per_leaf"]:
            return columns.by_group(batched, reduce), [0 if b else None for b in batched]
        sums = {key: reduce(key, indices)[0] for key, indices in columns.groups(batched).items()}
        if True not in sums:
            return [sums[False]], [None]
        return [_add([x if key else x[None] for key, x in sums.items()])], [0]


def psum(sums: Sequence[Array], axes: tuple[Any, ...]) -> list[Array]:
    """Combines results of a reduction across mapped axes, in one all-reduce."""
    if not axes:
        return list(sums)
    flat = jnp.concatenate([x.ravel() for x in sums])
    if flat.dtype == bool:
        flat = lax.psum((~flat).astype(np.int32), axes) == 0
    else:
        flat = lax.psum(flat, axes)
    parts = lax.split(flat, [x.size for x in sums])
    return [part.reshape(x.shape) for part, x in zip(parts, sums, strict=True)]


def _on_first_replica(x: Array, axes: Sequence[Any]) -> Array:
    if not axes or x.dtype == bool:  # A repeated "and" changes nothing.
        return x
    return jnp.where(lax.axis_index(tuple(axes)) == 0, x, 0)


def _accumulator(operand: np.dtype, result: np.dtype) -> np.dtype:
    return result if result == np.float64 else dtypes.wide_real(operand)


def _add(terms: Sequence[Array]) -> Array:
    """Adds in pairs, so that rounding error grows slowly with the number of terms."""
    half = len(terms) // 2
    combine = operator.and_ if terms[0].dtype == bool else operator.add
    return combine(_add(terms[:half]), _add(terms[half:])) if half else terms[0]
