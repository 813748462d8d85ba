"""A plain sum over many leaves, for the cotangent of an operand that they share."""

from typing import Any

import jax.numpy as jnp

from jax_cwise._core import columns, shapes
from jax_cwise._core.columns import Column
from jax_cwise._core.reduction import Reduction

sum_op = Reduction("sum", jnp.sum)


def _transpose(cotangents: Column, operands: list[Any], _: Any) -> Column:
    return [
        shapes.broadcast_to(cotangent.astype(x.aval.dtype), x.aval)
        for cotangent, x in columns.leaves([cotangents, operands[0]])
    ]


sum_op.tangent_rules[0] = lambda tangents, _, **params: sum_op(tangents, **params)
sum_op.transpose_rules[0] = _transpose
