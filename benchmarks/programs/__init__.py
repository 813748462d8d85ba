"""Whole programs, written in plain JAX. Each builder takes `tiny`, which suits a CPU."""

import functools
from collections.abc import Callable

from programs import frameworks, learners, others, ppo, resnet, transformer, updates
from programs.parts import Program
from programs.tutorials import TUTORIALS

Builder = Callable[[bool], Program]

TRAINING: dict[str, Builder] = {
    "gpt2-8x1024": functools.partial(transformer.pretraining, transformer.GPT2, (8, 1024)),
    "gpt2-4x128": functools.partial(transformer.pretraining, transformer.GPT2, (4, 128)),
    "lora-4x128": transformer.lora,
    "small-gpt": functools.partial(transformer.pretraining, transformer.SMALL, (8, 128)),
    "adafactor": transformer.with_adafactor,
    "logged": transformer.with_gradient_statistics,
    "resnet50": resnet.training,
    "sac": functools.partial(learners.soft_actor_critic, 1),
    "sac-8-seeds": functools.partial(learners.soft_actor_critic, 8),
    "pinn": learners.physics_informed,
    "lbfgs": learners.lbfgs,
    "dp-sgd": learners.private,
    "nnx": frameworks.flax_nnx,
    "equinox": frameworks.equinox,
    "ppo": ppo.training,
}
NOTHING_TO_GAIN: dict[str, Builder] = {
    "ode": others.ode,
    "hmc": others.hamiltonian_monte_carlo,
    "inference": transformer.inference,
}
UPDATES: dict[str, Builder] = {
    "update-resnet50": functools.partial(updates.alone, "ResNet-50"),
    "update-lora": functools.partial(updates.alone, "LoRA"),
}
PROGRAMS = TRAINING | UPDATES | {"rollout": ppo.rollout} | NOTHING_TO_GAIN | TUTORIALS
