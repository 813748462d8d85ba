"""The gradients of activations, from their result `y` and its cotangent `dy`."""

import functools
from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_cwise._core import arguments, columns, dtypes
from jax_cwise._core.arguments import Implementation
from jax_cwise._core.columns import Column
from jax_cwise._core.compat import inline_jit
from jax_cwise._core.cost import Policy
from jax_cwise._core.elementwise import Elementwise
from jax_cwise._ops.arithmetic import divide, magnitude, times
from jax_cwise._ops.product import product

ReusedActivation = Literal["y", "dy"] | None


def _define(
    name: str,
    definition: Callable[[Array, Array], Array],
    slope: Callable[..., Array],
    *,
    conjugates: bool,
) -> Elementwise:
    """An op that is linear in `dy`.

    `slope(y, dy, implementation=...)` is its derivative with respect to `y`, or to `conj(y)` if
    it `conjugates`. The slope is built from ops that give 0 where `dy` is 0.
    """
    op = Elementwise(name, definition, like=(0, 1))
    op.def_linear(1)

    @op.def_tangent(0)
    def _(tangents: list[Column], _: Column, operands: list[Column], how: Policy) -> Column:
        def on_leaf(*leaf: Array) -> Array:
            y_dot, y, dy = map(dtypes.widen, leaf)
            y_dot = jnp.conj(y_dot) if conjugates else y_dot
            tangent = product(slope(y, dy, implementation=how), y_dot, implementation=how)
            return tangent.astype(leaf[0].dtype)

        return [on_leaf(*leaf) for leaf in columns.leaves([*tangents, *operands])]

    return op


# Products start from dy, so that a small dy keeps a large y in range.


def _reciprocal_grad(y: Array, dy: Array) -> Array:
    c = jnp.conj(y)
    return jnp.where(dy == 0, 0, -(dy * c) * c)


def _sqrt_grad(y: Array, dy: Array) -> Array:
    # Halve dy or double y, whichever cannot leave the range.
    shrink = jnp.where(magnitude(y) > 1, 0.5, 1.0)
    return jnp.where(dy == 0, 0, divide(times(dy, shrink), times(jnp.conj(y), 2 * shrink)))


def _rsqrt_grad(y: Array, dy: Array) -> Array:
    c = jnp.conj(y)
    return jnp.where(dy == 0, 0, dy * times(c, -0.5) * c * c)


def _sqrt_grad_slope(y: Array, dy: Array, *, implementation: Implementation) -> Array:
    over_2c = functools.partial(sqrt_grad_op, y, implementation=implementation)
    return -2 * over_2c(over_2c(dy))


reciprocal_grad_op = _define(
    "reciprocal_grad",
    _reciprocal_grad,
    lambda y, dy, **how: -2 * product(jnp.conj(y), dy, **how),
    conjugates=True,
)
sqrt_grad_op = _define("sqrt_grad", _sqrt_grad, _sqrt_grad_slope, conjugates=True)
rsqrt_grad_op = _define(
    "rsqrt_grad",
    _rsqrt_grad,
    lambda y, dy, **how: 1.5 * reciprocal_grad_op(y, dy, **how),
    conjugates=True,
)
tanh_grad_op = _define(
    "tanh_grad",
    lambda y, dy: dy * (1 - y * y),
    lambda y, dy, **how: -2 * product(y, dy, **how),
    conjugates=False,
)
sigmoid_grad_op = _define(
    "sigmoid_grad",
    lambda y, dy: dy * y * (1 - y),
    lambda y, dy, **how: product(1 - 2 * y, dy, **how),
    conjugates=False,
)


def _apply(
    op: Elementwise,
    y: ArrayLike,
    dy: ArrayLike,
    implementation: Implementation,
    reuse: ReusedActivation,
) -> Array:
    arguments.check_implementation(op.name, implementation)
    reused = arguments.reused_position(op.name, reuse, y=0, dy=1)
    y, dy = arguments.promote(op.name, y=y, dy=dy)
    dtypes.INEXACT.require(op.name, "y and dy", y.dtype)
    if y.shape != dy.shape:
        raise ValueError(f"{op.name}: y and dy must have one shape; got {y.shape} and {dy.shape}")
    return op(y, dy, implementation=implementation, reuse=reused)


@inline_jit("implementation", "reuse")
def reciprocal_grad(
    y: ArrayLike,
    dy: ArrayLike,
    *,
    implementation: Implementation = None,
    reuse: ReusedActivation = None,
) -> Array:
    """The gradient of `y = 1 / x`: `-dy * conj(y)**2`, and 0 where `dy` is 0.

    Args:
      y: The activation's result: floats or complex numbers.
      dy: The gradient with respect to `y`, of the same shape.
      implementation: `"cuda"` for the kernel, `"xla"` for jnp, or None to let the library choose.
      reuse: `"y"` or `"dy"` lets the result take over the buffer of a loop carry or a donated
        argument.

    Examples:
      >>> cwise.reciprocal_grad(jnp.array([0.5, jnp.inf]), jnp.array([1.0, 0.0])).tolist()
      [-0.25, 0.0]
    """
    return _apply(reciprocal_grad_op, y, dy, implementation, reuse)


inv_grad = reciprocal_grad


@inline_jit("implementation", "reuse")
def sqrt_grad(
    y: ArrayLike,
    dy: ArrayLike,
    *,
    implementation: Implementation = None,
    reuse: ReusedActivation = None,
) -> Array:
    """The gradient of `y = sqrt(x)`: `dy / (2 * conj(y))`, and 0 where `dy` is 0.

    The arguments are those of `reciprocal_grad`.

    Examples:
      >>> cwise.sqrt_grad(jnp.array([2.0, 0.0]), jnp.array([1.0, 0.0])).tolist()
      [0.25, 0.0]
    """
    return _apply(sqrt_grad_op, y, dy, implementation, reuse)


@inline_jit("implementation", "reuse")
def rsqrt_grad(
    y: ArrayLike,
    dy: ArrayLike,
    *,
    implementation: Implementation = None,
    reuse: ReusedActivation = None,
) -> Array:
    """The gradient of `y = 1 / sqrt(x)`: `-dy * conj(y)**3 / 2`, and 0 where `dy` is 0.

    The arguments are those of `reciprocal_grad`.

    Examples:
      >>> cwise.rsqrt_grad(2.0, 1.0).item()
      -4.0
    """
    return _apply(rsqrt_grad_op, y, dy, implementation, reuse)


@inline_jit("implementation", "reuse")
def tanh_grad(
    y: ArrayLike,
    dy: ArrayLike,
    *,
    implementation: Implementation = None,
    reuse: ReusedActivation = None,
) -> Array:
    """The gradient of `y = tanh(x)`: `dy * (1 - y * y)`.

    The arguments are those of `reciprocal_grad`.

    Examples:
      >>> cwise.tanh_grad(0.5, 1.0).item()
      0.75
    """
    return _apply(tanh_grad_op, y, dy, implementation, reuse)


@inline_jit("implementation", "reuse")
def sigmoid_grad(
    y: ArrayLike,
    dy: ArrayLike,
    *,
    implementation: Implementation = None,
    reuse: ReusedActivation = None,
) -> Array:
    """The gradient of `y = sigmoid(x)`: `dy * y * (1 - y)`.

    The arguments are those of `reciprocal_grad`.

    Examples:
      >>> cwise.sigmoid_grad(0.5, 1.0).item()
      0.25
    """
    return _apply(sigmoid_grad_op, y, dy, implementation, reuse)
