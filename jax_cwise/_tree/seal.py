"""The first leaf of every `Packed`, which holds nothing, and refuses to be read as an array.

Code that takes a `Packed` for its tree goes through all its leaves, so it stops at this one. The
others stay plain arrays, which kernels can read and derivatives can pass through. With an opaque
dtype, a filter for floats, as in `eqx.filter_grad`, would pass over them and train nothing.

JAX carries just one kind of array without doing arithmetic on it: a PRNG key. So the seal is a key
of no bits, whose dtype is named for what to do. JAX's own errors then say that.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.random import define_prng_impl

from jax_cwise._core import compat

ADVICE = "this is a Packed, and not its tree: call its unpack() first"


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(f"jax_cwise: {ADVICE}")


_IMPLEMENTATION = define_prng_impl(
    key_shape=(0,),
    seed=_refuse,
    split=_refuse,
    random_bits=_refuse,
    fold_in=_refuse,
    name="jax_cwise_seal",
    tag=ADVICE,
)


class _Name:
    """The seal's place in a path. Orbax refuses a kind of name that it does not know."""

    def __repr__(self) -> str:
        return f"[{ADVICE}]"

    def __reduce__(self) -> str:
        return "NAME"


NAME = _Name()


def is_type_of_one(aval: Any) -> bool:
    return ADVICE in str(getattr(aval, "dtype", ""))


def beside(arrays: Sequence[Any], shape: tuple[int, ...] = ()) -> Array:
    """A new seal, on the arrays' devices, where the one that a step returns will be too."""
    placed = next((x for x in arrays if isinstance(x, Array)), None)
    return _new(None, shape) if isinstance(placed, jax.core.Tracer) else _new_beside(placed, shape)


def _new(_: Array | None, shape: tuple[int, ...]) -> Array:
    return jax.random.wrap_key_data(jnp.zeros((*shape, 0), jnp.uint32), impl=_IMPLEMENTATION)


_new_beside = compat.jit(_new, static_argnums=1, keep_unused=True)

# Outside a trace, these would fail without naming the dtype, or count the gaps as parameters.
_METHODS = (
    "__array__ __complex__ __float__ __int__ all any argmax argmin astype clip conj conjugate "
    "cumsum dot item max mean min prod round std sum tobytes tolist var view"
)
_MEMBERS: dict[str, Any] = {
    **dict.fromkeys(_METHODS.split(), _refuse),
    **dict.fromkeys(["imag", "real", "size"], property(_refuse)),
    "nbytes": 0,
}
with_clear_errors = compat.key_array_converter("Seal", _MEMBERS)
