"""Which leaves of a packed tree share a vector, and where each lies."""

import collections
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cwise._core import arguments, columns, cost, dtypes, sharding
from jax_cwise._core.sharding import Aval
from jax_cwise._ops.pack import Slots


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """A leaf that is no array. A `jit` hands back the first of those that are equal.

    So an object that can change, and therefore has no hash, is equal only to itself.
    """

    value: Any

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant):
            return False
        if self.value is other.value:
            return True
        if self._likeness is None or self._likeness != other._likeness:
            return False
        answer = self.value == other.value  # It may be an array of answers.
        return isinstance(answer, bool | np.bool_) and bool(answer)

    def __hash__(self) -> int:
        return hash(self._likeness)

    @property
    def _likeness(self) -> tuple[type, str, int] | None:
        try:
            return type(self.value), arguments.exact_text(self.value), hash(self.value)
        except TypeError:
            return None


class ArrayType(NamedTuple):
    shape: tuple[Any, ...]
    dtype: Any
    key_impl: Any  # None unless it is a PRNG key.


class Vector(NamedTuple):
    positions: tuple[int, ...]  # Those of its leaves in the tree.
    dtype: np.dtype
    slots: Slots


_serial_numbers = itertools.count()


class Layout:
    """All of a `Packed` but its arrays. It holds the user's objects, so nothing may cache it."""

    def __init__(
        self,
        structure: Any,
        leaves: tuple[Constant | ArrayType, ...],
        vectors: tuple[Vector, ...],
        has_nnx_objects: bool,
        likeness: int,
    ) -> None:
        """`likeness` is the same for trees with the same paths and types of arrays."""
        self.structure, self.leaves, self.vectors = structure, leaves, vectors
        self.has_nnx_objects, self.likeness = has_nnx_objects, likeness
        self._hash = hash((leaves, vectors))
        self._serial_number = next(_serial_numbers)

    @property
    def _contents(self) -> tuple[Any, ...]:
        return self.structure, self.leaves, self.vectors, self.has_nnx_objects

    def __eq__(self, other: object) -> bool:
        """`jit` asks at every call, so layouts that prove equal come to share a number."""
        if not isinstance(other, Layout):
            return False
        if self._serial_number != other._serial_number:
            if self._hash != other._hash or self._contents != other._contents:
                return False
            first = min(self._serial_number, other._serial_number)
            self._serial_number = other._serial_number = first
        return True

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (*self._contents, self.likeness)

    @functools.cached_property
    def loose(self) -> list[int]:
        """The positions of the arrays that keep their own buffers."""
        shared = {i for vector in self.vectors for i in vector.positions}
        return [
            i for i, x in enumerate(self.leaves) if isinstance(x, ArrayType) and i not in shared
        ]

    @property
    def types(self) -> list[tuple[Any, Any]]:
        """The shape and dtype of each array of a `Packed`."""
        loose: list[Any] = [self.leaves[i] for i in self.loose]
        return [((x.slots.size,), x.dtype) for x in self.vectors] + [x[:2] for x in loose]

    def __repr__(self) -> str:
        """JAX prints this when a loop's step returns another layout than the loop carries."""
        weak = sum(slot.weak_type for vector in self.vectors for slot in vector.slots.members)
        arrays = [x for x in self.leaves if isinstance(x, ArrayType)]
        sizes: collections.Counter[str] = collections.Counter()
        for x in arrays:
            sizes[str(x.dtype)] += np.prod(x.shape, dtype=object)
        return (
            f"<layout of {len(self.leaves)} leaves, {weak} weakly typed, with elements "
            f"{dict(sizes)}; packed trees match only if their structure, shapes, dtypes, weak "
            "types, shardings and constants do; to match any other tree, unpack() first>"
        )


_last_unpacked: weakref.WeakValueDictionary[int, Layout] = weakref.WeakValueDictionary()


def note_unpacked(layout: Layout) -> None:
    _last_unpacked[layout.likeness] = layout


def of(tree: Any, values: Sequence[Any], has_nnx_objects: bool, most_bytes: int) -> Layout:
    """`values` has an array or a `Constant` for each leaf. Larger arrays stay loose."""
    named, structure = jax.tree.flatten_with_path(tree)
    leaves = tuple(x if isinstance(x, Constant) else _describe(x) for x in values)
    arrays = {i: x for i, x in enumerate(values) if not isinstance(x, Constant)}
    likeness = hash(tuple((jax.tree_util.keystr(named[i][0]), leaves[i]) for i in arrays))
    sharing = _on_the_same_devices({i: x for i, x in arrays.items() if _may_share(x, most_bytes)})
    if any(map(_hides_its_sharding, arrays.values())):
        # A step unpacks its argument before it packs its result, which has to fit that argument.
        earlier = _last_unpacked.get(likeness)
        unknown = earlier.loose if earlier else [i for i in sharing if arrays[i].size > 1]
        sharing = sorted(set(sharing).difference(unknown))

    stored = [_stored_type(arrays[i]) for i in sharing]
    vectors = tuple(
        Vector(tuple(sharing[i] for i in own), dtype, Slots.of([stored[i] for i in own]))
        for (dtype, _), own in columns.groups((x.dtype, x.manual_axis_type) for x in stored).items()
        if len(own) > 1
    )
    return Layout(structure, leaves, vectors, has_nnx_objects, likeness)


def _describe(x: Array) -> ArrayType:
    dtype = jax.typeof(x).dtype
    return ArrayType(x.shape, dtype, jax.random.key_impl(x) if dtypes.is_key(dtype) else None)


def _stored_type(x: Array) -> Aval:
    aval = jax.typeof(x)
    if not dtypes.is_key(aval.dtype):
        return aval
    data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(x.shape, x.dtype))
    return jax.core.ShapedArray(data.shape, data.dtype, manual_axis_type=aval.manual_axis_type)


def _may_share(x: Array, most_bytes: int) -> bool:
    aval = jax.typeof(x)
    is_plain = jnp.issubdtype(aval.dtype, jnp.number) or aval.dtype == bool
    return (
        (dtypes.is_key(aval.dtype) or (is_plain and not dtypes.is_packed(aval.dtype)))
        and 0 < cost.bytes_of(aval) <= most_bytes
        and aval.memory_space == jax.memory.Space.Device
        and sharding.is_unsharded(aval)
        and (not _is_concrete(x) or x.sharding.is_fully_replicated)
    )


def _is_concrete(x: Any) -> bool:
    return isinstance(x, Array) and not isinstance(x, jax.core.Tracer)


def _on_the_same_devices(arrays: dict[int, Array]) -> list[int]:
    """All but those that the user has put on other devices than the first."""
    concrete = {i: x for i, x in arrays.items() if _is_concrete(x)}
    placed = {i: x.sharding.device_set for i, x in concrete.items() if x.committed}
    first = next(iter(placed.values()), None)
    return [i for i in arrays if placed.get(i, first) == first]


def _hides_its_sharding(x: Array) -> bool:
    mesh = jax.typeof(x).sharding.mesh
    return isinstance(x, jax.core.Tracer) and any(mesh.shape[name] > 1 for name in mesh.auto_axes)
