"""Two linear primitives, each the other's transpose: many arrays into one vector, and back.

Their kernels are generated, so `_compiler/frontend/packs.py` has the lowering for a GPU.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.interpreters import partial_eval as pe
from jax.sharding import NamedSharding, PartitionSpec

from jax_cwise._core import compat, dtypes, interpreters, native, precision
from jax_cwise._core.op import zero_tangent
from jax_cwise._core.sharding import Aval


class Slot(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    weak_type: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Slots:
    """Where each array lies in the vector. Nothing reads the gaps between them."""

    members: tuple[Slot, ...] = dataclasses.field(repr=False)
    size: int

    @classmethod
    def of(cls, avals: Sequence[Aval]) -> "Slots":
        alignment = max(1, native.VECTOR_BYTES // avals[0].dtype.itemsize)
        padded = (math.ceil(aval.size / alignment) * alignment for aval in avals)
        *offsets, size = itertools.accumulate(padded, initial=0)
        pairs = zip(offsets, avals, strict=True)
        return cls(tuple(Slot(offset, x.shape, x.weak_type) for offset, x in pairs), size)


def pack(arrays: Sequence[Array], slots: Slots) -> Array:
    """The arrays have one dtype, and are whole on each device."""
    return pack_p.bind(*arrays, slots=slots)[0]


def unpack(vector: Array, slots: Slots) -> list[Array]:
    return unpack_p.bind(vector, slots=slots, wanted=range(len(slots.members)))


def type_in(slot: Slot, vector: Aval) -> Aval:
    whole = vector.sharding.update(spec=PartitionSpec())
    return vector.update(shape=slot.shape, weak_type=slot.weak_type, sharding=whole)


# ---- Definitions ----


def _pack_with_jnp(*arrays: Array, slots: Slots) -> list[Array]:
    ends = [*(slot.offset for slot in slots.members[1:]), slots.size]
    gap = functools.cache(lambda size: jnp.zeros(size, arrays[0].dtype))
    parts = []
    for x, slot, end in zip(arrays, slots.members, ends, strict=True):
        unused = end - slot.offset - slot.size
        parts += [x.ravel(), gap(unused)] if unused else [x.ravel()]
    vector = lax.convert_element_type(jnp.concatenate(parts), arrays[0].dtype)
    mesh = jax.typeof(vector).sharding.mesh
    if mesh.auto_axes:  # XLA might otherwise shard it like something that it was computed from.
        vector = lax.with_sharding_constraint(vector, NamedSharding(mesh, PartitionSpec()))
    return [vector]


def _unpack_with_jnp(
    vector: Array, *, slots: Slots, wanted: Iterable[int], hides_offsets: bool = False
) -> list[Array]:
    def take(slot: Slot) -> Array:
        if hides_offsets and slots.size < 2**31:
            offset = lax.optimization_barrier(np.int32(slot.offset))
            x = lax.dynamic_slice(vector, [offset], [slot.size], allow_negative_indices=False)
        else:
            x = lax.slice(vector, [slot.offset], [slot.offset + slot.size])
        return dtypes.convert(x.reshape(slot.shape), x.dtype, weak=slot.weak_type)

    return [take(slots.members[i]) for i in wanted]


def _keeping_bits(move: Callable[..., list[Array]], *arrays: Array) -> list[Array]:
    """`move(*arrays)`, on integers where XLA would change the bits of a NaN."""
    dtype = arrays[0].dtype
    if (moved := dtypes.for_moving(dtype)) == dtype:
        return move(*arrays)

    @jax.custom_jvp
    def on_bits(*arrays: Array) -> list[Array]:
        results = move(*(lax.bitcast_convert_type(x, moved) for x in arrays))
        return [lax.bitcast_convert_type(x, dtype) for x in results]

    on_bits.defjvp(lambda primals, tangents: (on_bits(*primals), move(*tangents)))
    return on_bits(*arrays)


def _pack_type(*avals: Aval, slots: Slots) -> list[Aval]:
    on_a_mesh = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    return [type_in(Slot(0, (slots.size,), weak_type=False), on_a_mesh)]


def _unpack_types(vector: Aval, *, slots: Slots, wanted: Iterable[int]) -> list[Aval]:
    return [type_in(slots.members[i], vector) for i in wanted]


# ---- Rules ----


def _transpose_pack(cotangents: Any, *arrays: Any, slots: Slots) -> list[Array | None]:
    parts = unpack(ad.instantiate_zeros(cotangents[0]), slots)
    return [y if ad.is_undefined_primal(x) else None for x, y in zip(arrays, parts, strict=True)]


def _transpose_unpack(
    cotangents: Any, vector: Any, *, slots: Slots, wanted: Iterable[int]
) -> list[Array]:
    parts = [ad.Zero(type_in(slot, vector.aval)) for slot in slots.members]
    for position, cotangent in zip(wanted, cotangents, strict=True):
        parts[position] = cotangent
    return [pack(list(map(ad.instantiate_zeros, parts)), slots)]


def _drop_unused_arrays(used: list[bool], eqn: Any) -> tuple[list[bool], Any]:
    wanted = tuple(itertools.compress(eqn.params["wanted"], used))
    outvars = list(itertools.compress(eqn.outvars, used))
    kept = eqn.replace(outvars=outvars, params={**eqn.params, "wanted": wanted})
    return [any(used)], kept if any(used) else None


def _define(name: str, with_jnp: Any, abstract_eval: Any, transpose: Any) -> Primitive:
    def jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
        results = primitive.bind(*primals, **params)
        if not jnp.issubdtype(results[0].dtype, np.inexact):
            return results, list(map(zero_tangent, results))
        return results, primitive.bind(*map(ad.instantiate_zeros, tangents), **params)

    def batch(axis: Any, args: Any, dims: Any, **params: Any) -> tuple[Any, Any]:
        """A batch of arrays does not lie in one stretch, so XLA slices and joins them."""
        if all(dim is None for dim in dims):
            results = primitive.bind(*args, **params)
            return results, [None] * len(results)
        results = _keeping_bits(jax.vmap(functools.partial(with_jnp, **params), tuple(dims)), *args)
        return results, [0] * len(results)

    primitive = Primitive(f"cwise_{name}")
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(precision.of_operands(abstract_eval))
    ad.primitive_jvps[primitive] = precision.of_operands(jvp)
    ad.primitive_transposes[primitive] = precision.of_operands(transpose)
    batching.fancy_primitive_batchers[primitive] = precision.of_operands(batch)
    interpreters.check_and_expand_as(primitive, functools.partial(definition, primitive))
    _WITH_JNP[primitive] = with_jnp
    return primitive


def definition(primitive: Primitive, *avals: Aval, **params: Any) -> Any:
    """The closed jaxpr of what an equation with these operands computes."""
    with precision.enough_for([avals[0].dtype]):
        move = functools.partial(_WITH_JNP[primitive], **params)
        return jax.make_jaxpr(functools.partial(_keeping_bits, move))(*avals)


def lower_with_jnp(primitive: Primitive, ctx: Any, *args: Any, **params: Any) -> Any:
    # Leaves of one shape then share their machine code, which compiles three times as fast.
    if primitive is unpack_p and tuple(ctx.module_context.platforms) == ("cpu",):
        params["hides_offsets"] = True
    move = functools.partial(_WITH_JNP[primitive], **params)
    with precision.enough_for([ctx.avals_in[0].dtype]):
        return mlir.lower_fun(functools.partial(_keeping_bits, move))(ctx, *args)


_WITH_JNP: dict[Primitive, Any] = {}
pack_p = _define("pack", _pack_with_jnp, _pack_type, _transpose_pack)
unpack_p = _define("unpack", _unpack_with_jnp, _unpack_types, _transpose_unpack)
pe.dce_rules[unpack_p] = compat.dce_rule(_drop_unused_arrays)
