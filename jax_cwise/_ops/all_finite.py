"""Whether no element is infinite or NaN."""

import jax.numpy as jnp

from jax_cwise._core.reduction import Reduction

all_finite_op = Reduction("all_finite", lambda x, axis: jnp.all(jnp.isfinite(x), axis))
