"""Arithmetic for jnp definitions that mirrors `kernels/device/numeric.cuh`."""

import jax.numpy as jnp
from jax import Array, lax


def times(x: Array, factor: Array | float) -> Array:
    """`x` times a real factor, which leaves an infinite part out of the other part."""
    return lax.complex(x.real * factor, x.imag * factor) if jnp.iscomplexobj(x) else x * factor


def magnitude(x: Array) -> Array:
    """The size of the larger part."""
    return jnp.fmax(abs(x.real), abs(x.imag)) if jnp.iscomplexobj(x) else abs(x)


def divide(n: Array, d: Array) -> Array:
    """`n / d`, scaled by the larger part of a complex `d` so that nothing is squared out of range.

    XLA's own complex division gives NaN for some infinities, depending on the array's size.
    """
    if not jnp.iscomplexobj(d):
        return n / d
    real_leads = (abs(d.real) >= abs(d.imag)) | jnp.isinf(d.real)
    large = jnp.where(real_leads, d.real, d.imag)
    small = jnp.where(real_leads, d.imag, d.real)
    ratio = jnp.where((d == 0) | jnp.isinf(large), 0, small / large)
    weight = 1 / (1 + ratio * ratio)
    turned = n * lax.complex(
        jnp.where(real_leads, weight, ratio * weight),
        jnp.where(real_leads, -ratio * weight, -weight),
    )
    return lax.complex(turned.real / large, turned.imag / large)
