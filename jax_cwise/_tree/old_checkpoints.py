"""Opens the checkpoints that version 0.2.0 let libraries write from a `Packed` itself.

They hold its arrays, under names with a digest of its layout. The stored ones in `tests/data`
fail if `layout.of` stops giving that version's layouts.
"""

import collections
import hashlib
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax

from jax_cwise._core import arguments
from jax_cwise._tree import contents, packed
from jax_cwise._tree import layout as layouts
from jax_cwise._tree.layout import Constant, Layout

T = TypeVar("T")

_MOST_PACKED_BYTES = {"cpu": 4096, "gpu": 1_000_000}


def open_old_checkpoint(
    restore: Callable[[Any], Any], like: T, *, saved_on: Literal["cpu", "gpu"]
) -> T:
    """The tree in a checkpoint that was written from a `Packed` itself, under version 0.2.0.

    Args:
      restore: Reads the checkpoint, given a target that stands where the `Packed` stood. For Orbax
        it is `lambda target: checkpointer.restore(path, target)`, and for Equinox
        `lambda target: eqx.tree_deserialise_leaves(path, target)`.
      like: The tree that was packed, with any values, and sharded as it was. Orbax refuses another.
        An Equinox file does not say what it was written from, so there you have to know.
      saved_on: JAX's default backend at that time. For a TPU, pass `"cpu"`.

    Examples:
      >>> stored = [jnp.array([1.0, 2.0, 0.0, 0.0, 3.0, 0.0, 0.0, 0.0])]
      >>> def restore(target):
      ...     return jax.tree.unflatten(jax.tree.structure(target), stored)
      >>> like = [jnp.zeros(2), jnp.zeros(1)]
      >>> [x.tolist() for x in cwise.open_old_checkpoint(restore, like, saved_on="gpu")]
      [[1.0, 2.0], [3.0]]
    """
    if saved_on not in _MOST_PACKED_BYTES:
        raise ValueError(f"open_old_checkpoint: saved_on must be 'cpu' or 'gpu'; got {saved_on!r}")
    tree, values, has_nnx_objects = contents.of(like)
    layout = layouts.of(tree, values, has_nnx_objects, _MOST_PACKED_BYTES[saved_on])
    blanks = packed.arrays_for(layout, values)
    digest = _digest(tree, layout)
    names = [f"{i}_of_cwise_layout_{digest}" for i in range(len(blanks))]
    restored = restore(collections.OrderedDict(zip(names, blanks, strict=True)))
    arrays = [restored[name] for name in names]
    if any(x is blank for x, blank in zip(arrays, blanks, strict=True)):
        raise ValueError(
            "open_old_checkpoint: restore left some of its target as it was. The checkpoint is of "
            f"another tree than like, or was not saved on a {saved_on}."
        )
    return packed.tree_in(layout, arrays)


def _digest(tree: Any, layout: Layout) -> str:
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
    leaves = [
        arguments.exact_text(x.value) if isinstance(x, Constant) else (x.shape, x.dtype)
        for x in layout.leaves
    ]
    places = [(x.positions, [slot.offset for slot in x.slots.members]) for x in layout.vectors]
    return hashlib.sha256(repr((paths, leaves, places)).encode()).hexdigest()[:12]
