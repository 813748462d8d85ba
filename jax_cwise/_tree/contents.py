"""A tree as `pack` sees it: arrays that are ours to keep, and constants."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cwise._core import frameworks
from jax_cwise._tree.layout import Constant


class Contents(NamedTuple):
    tree: Any
    values: list[Any]  # An array or a `Constant` for each of its leaves.
    has_nnx_objects: bool


def of(tree: Any) -> Contents:
    # As plain pytrees, NNX's objects would forget which of their variables are shared.
    if has_nnx_objects := frameworks.has_nnx_objects(tree):
        tree = frameworks.split_nnx_objects(tree)
    return Contents(tree, list(_values(tree)), has_nnx_objects)


def _values(tree: Any) -> Iterator[Any]:
    numbers = frameworks.numbers_that_are_data(tree)
    for (path, x), is_data in zip(jax.tree.leaves_with_path(tree), numbers, strict=True):
        if isinstance(x, jax.ShapeDtypeStruct):
            raise TypeError(
                f"pack: tree{jax.tree_util.keystr(path)} has a ShapeDtypeStruct, which holds "
                "no values. For the type of a Packed, use jax.eval_shape(pack, tree)."
            )
        if isinstance(x, jax.core.Tracer):
            yield x
        elif is_data:
            if type(x) is not int:  # JAX checks those.
                _check_range(np.asarray(x), path)
            yield jnp.asarray(x)
        elif isinstance(x, Array):
            _check_range(x, path)
            yield x
        elif isinstance(x, np.ndarray | np.number | np.bool_) and _holds_numbers(x.dtype):
            _check_range(x, path)
            # JAX may keep NumPy's memory, or read it after this call has returned.
            yield x.astype(jax.dtypes.canonicalize_dtype(x.dtype))
        else:
            yield Constant(x)


def _holds_numbers(dtype: np.dtype) -> bool:
    return dtype == jax.dtypes.float0 or (dtype.kind not in "OSTUMm" and dtype.names is None)


def _check_range(x: Any, path: Any) -> None:
    """Without `jax_enable_x64`, JAX narrows 64-bit values, whether they fit or not."""
    narrow: Any = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    if narrow == x.dtype:
        return
    wide = np.asarray(x)
    with np.errstate(over="ignore"):
        narrowed = wide.astype(narrow)
    is_lost = narrowed != wide if wide.dtype.kind in "iu" else np.isinf(narrowed) & ~np.isinf(wide)
    if is_lost.any():
        raise ValueError(
            f"pack: tree{jax.tree_util.keystr(path)} holds {wide[is_lost].flat[0]}, which is out "
            f"of the range of {narrow}. Turn on jax_enable_x64, or keep it out of the packed tree."
        )
