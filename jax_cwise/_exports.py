"""The public names, which `jax_cwise` loads on first use."""

from jax_cwise import optax, tree
from jax_cwise._compiler.frontend import packs  # noqa: F401 (It registers lowerings.)
from jax_cwise._compiler.frontend.api import fuse
from jax_cwise._compiler.frontend.jit import jit
from jax_cwise._info import info
from jax_cwise._ops.activation_grads import (
    inv_grad,
    reciprocal_grad,
    rsqrt_grad,
    sigmoid_grad,
    sqrt_grad,
    tanh_grad,
)
from jax_cwise._ops.clip import clip
from jax_cwise._ops.l2_loss import l2_loss
from jax_cwise._ops.reciprocal import inv, reciprocal
from jax_cwise._ops.select import select
from jax_cwise._tree.old_checkpoints import open_old_checkpoint
from jax_cwise._tree.packed import Packed, pack

__all__ = [
    "Packed",
    "clip",
    "fuse",
    "info",
    "inv",
    "inv_grad",
    "jit",
    "l2_loss",
    "open_old_checkpoint",
    "optax",
    "pack",
    "reciprocal",
    "reciprocal_grad",
    "rsqrt_grad",
    "select",
    "sigmoid_grad",
    "sqrt_grad",
    "tanh_grad",
    "tree",
]
