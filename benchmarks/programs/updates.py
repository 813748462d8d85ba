"""The README's update with no model round it, called from Python."""

from typing import Any

import jax
from jax import Array
from models import CLIP_ADAM, MODELS, update_by

from programs.parts import Function, Program, Wrap, normal


def alone(model: str, tiny: bool) -> Program:
    shapes = [(2, 3), (3,)] if tiny else MODELS[model]
    params, grads = ([normal(*shape) for shape in shapes] for _ in range(2))

    def make_step(wrap: Wrap) -> Function:
        update = wrap(update_by(CLIP_ADAM))

        def step(state: Any, grads: Any) -> tuple[Any, Array]:
            params, moments = update(*state, grads)
            return (params, moments), params[-1].ravel()[0]

        return step

    return Program(make_step, (params, jax.jit(CLIP_ADAM.init)(params)), grads, packs_batch=True)
