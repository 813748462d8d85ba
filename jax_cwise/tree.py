"""Ops on whole pytrees, which run as one kernel however many leaves there are."""

from jax_cwise._tree.clipping import clip, clip_by_global_norm
from jax_cwise._tree.reductions import all_finite, l2_loss, norm
from jax_cwise._tree.select import select

__all__ = ["all_finite", "clip", "clip_by_global_norm", "l2_loss", "norm", "select"]
