"""A product in which zero absorbs infinities and NaN, for derivatives that must be exactly 0."""

import jax.numpy as jnp

from jax_cwise._core.elementwise import Elementwise

product = Elementwise("product", lambda a, b: jnp.where((a == 0) | (b == 0), 0, a * b), like=(0, 1))
product.def_linear(0)
product.def_linear(1)
