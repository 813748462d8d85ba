"""`pack` and `Packed`: a pytree's many small arrays, held in a few."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax import Array

from jax_cwise._core import compat, cost, dtypes, frameworks, sharding
from jax_cwise._ops import pack as primitives
from jax_cwise._ops.pack import Slots
from jax_cwise._tree import contents, seal
from jax_cwise._tree import layout as layouts
from jax_cwise._tree.layout import Constant, Layout

T = TypeVar("T")

_FLOAT0 = jax.dtypes.float0  # What a gradient has in place of integers and keys.
_MAY_BE_FLOAT0 = np.ndarray, jax.core.Tracer


@jax.tree_util.register_pytree_with_keys_class
class Packed(Generic[T]):
    """A few arrays that hold a pytree. `pack` makes one, and `unpack` is the way to read it.

    It passes through `jit`, loops, `vmap` and `device_put`, and can be pickled. Arithmetic on its
    leaves, an optimiser and a checkpoint all need the tree, and raise an error that says so.

    Examples:
      >>> packed = cwise.pack({"w": jnp.ones((2, 3)), "b": jnp.zeros(3)})
      >>> jax.jit(lambda packed: packed.unpack()["w"].sum())(packed).item()
      6.0
    """

    __slots__ = ("_arrays", "_layout", "_seal")

    def __init__(self, layout: Layout, own_seal: Any, arrays: Sequence[Any]) -> None:
        self._layout, self._arrays = layout, tuple(arrays)
        self._seal = seal.with_clear_errors(own_seal)

    def unpack(self) -> T:
        """The tree, with its structure, types and bits, and the very objects that are no arrays.

        Its large leaves are this object's own arrays, so donating either gives up those of both.
        """
        tree = tree_in(self._layout, self._arrays)
        if self._layout.has_nnx_objects and (watch := frameworks.nnx_watcher.get()):
            watch.note_unpacked(self, tree)
        return tree

    def tree_flatten(self) -> tuple[tuple[Any, ...], Layout]:
        return (self._seal, *self._arrays), self._layout

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Layout]:
        named = [(jax.tree_util.SequenceKey(i), x) for i, x in enumerate(self._arrays)]
        return [(seal.NAME, self._seal), *named], self._layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, leaves: Sequence[Any]) -> "Packed[Any]":
        own_seal, *arrays = leaves
        # A filter for floats, such as Equinox's for gradients, would drop the seal unread.
        if own_seal is None and any(isinstance(x, Array) for x in arrays):
            raise TypeError(f"jax_cwise: a filter cannot tell its leaves apart, as {seal.ADVICE}")
        if isinstance(own_seal, _MAY_BE_FLOAT0) and own_seal.dtype == _FLOAT0:
            own_seal = seal.beside(arrays, own_seal.shape)  # A gradient is sealed too.
        return cls(layout, own_seal, arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return pack, (self.unpack(),)

    def __repr__(self) -> str:
        return f"Packed({len(self._layout.leaves)} leaves in {len(self._arrays)} arrays)"


def pack(tree: T) -> Packed[T]:
    """Puts a pytree's small arrays into one for each dtype, so that a call passes few buffers.

    The host spends about 5 us on each buffer of a call to a GPU, which a small step has to wait
    for. Under `jax_cwise.jit` and `fuse`, kernels read and write the leaves where they lie.

    Args:
      tree: Any pytree. Its Python ints and floats become arrays, as under `jax.jit`, except in an
        Equinox module. Its other leaves that are no arrays are constants. Its arrays are copied,
        so it stays valid when the result is donated.

    Examples:
      >>> @cwise.jit(donate_argnums=0)
      ... def step(state):
      ...     return cwise.pack(jax.tree.map(lambda x: x + 1, state.unpack()))
      >>> state = step(cwise.pack({"w": jnp.ones((2, 3)), "b": jnp.zeros(3)}))
      >>> state.unpack()["b"].tolist()
      [1.0, 1.0, 1.0]
    """
    plain, values, has_nnx_objects = contents.of(tree)
    layout = layouts.of(plain, values, has_nnx_objects, cost.most_bytes_to_pack())
    arrays = arrays_for(layout, values)
    return Packed(layout, seal.beside(arrays), arrays)


# Pickles store this name.
pack.__module__ = Packed.__module__ = "jax_cwise"


def arrays_for(layout: Layout, values: Sequence[Any]) -> list[Any]:
    vectors = [_pack_vector([values[i] for i in x.positions], x.slots) for x in layout.vectors]
    return vectors + [_own_copy(values[i]) for i in layout.loose]


def tree_in(layout: Layout, arrays: Sequence[Any]) -> Any:
    _check_fit(layout, arrays)
    layouts.note_unpacked(layout)
    values: list[Any] = [x.value if isinstance(x, Constant) else None for x in layout.leaves]
    for position, x in zip(layout.loose, arrays[len(layout.vectors) :], strict=True):
        values[position] = x
    for vector, x in zip(layout.vectors, arrays, strict=False):
        leaves: list[Any] = [layout.leaves[i] for i in vector.positions]
        if x.dtype == _FLOAT0:
            members = [np.zeros(leaf.shape, x.dtype) for leaf in leaves]
        else:
            members = _unpack_vector(x, vector.slots, tuple(leaf.key_impl for leaf in leaves))
        for position, member in zip(vector.positions, members, strict=True):
            values[position] = member
    tree = layout.structure.unflatten(values)
    return frameworks.merge_nnx_objects(tree) if layout.has_nnx_objects else tree


def _own_copy(x: Any) -> Any:
    if isinstance(x, jax.core.Tracer) or x.dtype == _FLOAT0:
        return x
    return jax.device_put(x, may_alias=False)


@compat.inline_jit("slots")
def _pack_vector(arrays: list[Array], slots: Slots) -> Array:
    stored = [jax.random.key_data(x) if dtypes.is_key(x.dtype) else x for x in arrays]
    return primitives.pack(stored, slots)


@compat.inline_jit("slots", "key_impls")
def _unpack_vector(array: Array, slots: Slots, key_impls: tuple[Any, ...]) -> list[Any]:
    return [
        x if impl is None else jax.random.wrap_key_data(x, impl=impl)
        for x, impl in zip(primitives.unpack(array, slots), key_impls, strict=True)
    ]


def _check_fit(layout: Layout, arrays: Sequence[Any]) -> None:
    for number, (x, (shape, dtype)) in enumerate(zip(arrays, layout.types, strict=True)):
        if isinstance(x, jax.ShapeDtypeStruct):
            raise TypeError(
                "unpack: this Packed has a ShapeDtypeStruct, which holds no values. For the type "
                "of its tree, use jax.eval_shape(Packed.unpack, packed)."
            )
        found = f"a {type(x).__name__}"
        if isinstance(x, Array | np.ndarray | np.generic):
            aval = jax.typeof(x)
            is_split = number < len(layout.vectors) and any(sharding.spec_of(aval))
            if aval.shape == shape and aval.dtype in (dtype, _FLOAT0) and not is_split:
                continue
            found = str(aval)
        raise ValueError(
            f"unpack: the arrays of this Packed no longer fit its layout: number {number} should "
            f"be {dtype}{list(shape)}, and is {found}. Change shapes, dtypes and shardings on the "
            "unpacked tree. For a stack of packed trees, use jax.vmap(Packed.unpack)."
        )
