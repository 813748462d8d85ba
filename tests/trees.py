"""Pytrees to test on."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from helpers import exact, random

MIXED = ("float32", "bfloat16", "float16", "complex64")


def generated(rng, count, dtypes=MIXED, rows=()):
    """`count` leaves of odd sizes, empty and rank-0 ones among them, beside a None."""
    shapes = [(), (0,), (1,), (3, 5), (33,), (2, 0), (129,), (7, 151)]
    leaves = [
        random(rng, rows + ((40_003,) if i == 9 else shapes[i % 8]), dtypes[i % 11 % len(dtypes)])
        for i in range(count)
    ]
    return {"first": leaves[:1], "none": None, "rest": tuple(leaves[1:])}


def flax_parameters():
    model = nn.Sequential([nn.Conv(5, (3,)), nn.LayerNorm(), nn.Dense(7)])
    return jax.jit(model.init)(jax.random.key(0), jnp.ones((2, 9, 3)))


def equinox_parameters():
    return eqx.filter(eqx.nn.MLP(3, 2, 17, 2, key=jax.random.key(0)), eqx.is_array)


def squared_norm(tree):
    return sum((np.sum(abs(exact(x)) ** 2) for x in jax.tree.leaves(tree)), np.longdouble(0))
