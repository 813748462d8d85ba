"""From l2 losses to norms, for many leaves at once."""

from typing import Any

import jax.numpy as jnp

from jax_cwise._core import columns
from jax_cwise._core.columns import Column
from jax_cwise._core.elementwise import Elementwise

norm_op = Elementwise("norm", lambda loss: jnp.sqrt(2 * loss))

# A zero norm gets a zero derivative, which is a subgradient.
over_norm_op = Elementwise("over_norm", lambda norm, t: jnp.where(norm == 0, 0, t / norm))
over_norm_op.def_linear(1)


@norm_op.def_tangent(0)
def _tangent(tangents: list[Column], norms: Column, _: list[Column], how: Any) -> Column:
    return over_norm_op.map(norms, *tangents, implementation=how)


@over_norm_op.def_tangent(0)
def _quotient_tangent(
    tangents: list[Column], quotients: Column, operands: list[Column], how: Any
) -> Column:
    # d(t/n) = -(t/n) dn / n
    products = [-q * dn for q, dn in columns.leaves([quotients, *tangents])]
    return over_norm_op.map(operands[0], products, implementation=how)
