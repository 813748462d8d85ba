"""Cases for `fuse`. The peer is always the same function under plain `jit`."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from case import Case, Gauge, random
from models import CLIP_ADAM, MODELS, moving_average, parameters, update_by
from timing import Step
from tree_cases import for_model, many_leaves, training_inputs

import jax_cwise as cwise


def _torch_clip_adam(torch: Any, params: Any, _: Any, grads: Any, compiled: bool = False) -> Step:
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    kind = {"foreach": True} if compiled else {"fused": True}
    adam = torch.optim.Adam(params, lr=1e-3, capturable=True, **kind)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        adam.step()

    return torch.compile(step) if compiled else step


def _optimizer(name: str, optimizer: Any, model: str, **fields: Any) -> Case:
    return Case(
        f"fuse/{name}/{model}/float32",
        functools.partial(training_inputs, optimizer, model),
        cwise.fuse(update_by(optimizer), reuse=("params", "state")),
        {"jit": update_by(optimizer)},
        **{"carried": 2, **fields},
    )


def _sines(tree: Any) -> Any:
    for _ in range(20):
        tree = [1.5 * jnp.sin(x) for x in tree]
    return [x.sum() for x in tree]


def on_gpu() -> Iterator[Case]:
    for model in reversed(MODELS):
        targets = {"jit": for_model(model, 1.3, 2.2, 3.5), "torch": 1.25}
        yield _optimizer(
            "clip + Adam",
            CLIP_ADAM,
            model,
            targets=targets,
            torch=_torch_clip_adam,
            compiled_torch=functools.partial(_torch_clip_adam, compiled=True),
        )
    others = {"lion": optax.lion(1e-4), "sgd": optax.sgd(1e-3, 0.9), "lamb": optax.lamb(1e-3)}
    for name, optimizer in others.items():
        yield _optimizer(name, optimizer, "ResNet-50", targets={"jit": 2})
    yield Case(
        "fuse/moving average/ResNet-50/float32",
        lambda: [parameters("ResNet-50"), parameters("ResNet-50", seed=1)],
        cwise.fuse(moving_average, reuse="average"),
        {"jit": moving_average},
        {"jit": 2},
        carried=1,
    )
    yield _optimizer("clip + Adam", CLIP_ADAM, "four huge leaves", targets={"jit": 0.97})
    yield Case(
        "fuse/tanh(clip(2x + 1))/float32",
        lambda: [random((2**26,), "float32")],
        cwise.fuse(lambda x: jnp.tanh(cwise.clip(2 * x + 1, -1, 1))),
        {"jit": lambda x: jnp.tanh(jnp.clip(2 * x + 1, -1, 1))},
        {"jit": 0.97},
    )
    yield Case(
        "eager/jit/float32",
        lambda: [[random((1024,), "float32", seed) for seed in range(8)]] * 2,
        cwise.jit(moving_average),
        {"jax.jit": jax.jit(moving_average)},
        {"jax.jit": 0.95},
        steps=1000,
        gauge=Gauge.EAGER,
    )
    yield _host_time_when_packed()


def _host_time_when_packed() -> Case:
    def inputs() -> list[Any]:
        return [[cwise.pack([np.full(64, x, "f4")] * n) for x in (1, 2)] for n in (3000, 30)]

    step = cwise.jit(lambda old, new: cwise.pack(*moving_average(old.unpack(), new.unpack())))
    return Case(
        "eager/packed, 3000 leaves/float32",
        inputs,
        lambda many, _: step(*many),
        {"30 leaves": lambda _, few: step(*few)},
        {"30 leaves": 1 / 1.2},
        steps=1000,
        gauge=Gauge.EAGER,
    )


def first_calls() -> Iterator[Case]:
    for model in MODELS:
        targets = {"jit": 1 / 0.6}
        yield _optimizer("first call", CLIP_ADAM, model, targets=targets, gauge=Gauge.COMPILE)
    for count, peers in (3000, {"jit": moving_average}), (10_000, {}):
        yield Case(
            f"compile/moving average/{count} leaves",
            lambda count=count: [many_leaves(count)] * 2,  # type: ignore[misc]
            cwise.fuse(moving_average),
            peers,
            dict.fromkeys(peers, 2),
            gauge=Gauge.COMPILE,
        )
    yield Case(
        "compile/twenty sines/bfloat16",
        lambda: [[random((size,), "bfloat16") for size in (1000, 2000)]],
        cwise.fuse(_sines),
        {"jit": _sines},
        {"jit": 0.3},
        gauge=Gauge.COMPILE,
    )


def memory() -> Iterator[Case]:
    weights = [jax.ShapeDtypeStruct((2048, 2048), jnp.float32)] * 24

    def loss(weights: Any, x: jax.Array) -> jax.Array:
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, x).sum()

    def cases(name: str, optimizer: Any) -> Iterator[Case]:
        def step(weights: Any, state: Any, x: jax.Array) -> Any:
            return update_by(optimizer)(weights, state, jax.grad(loss)(weights, x))

        def inputs(last: Any) -> list[Any]:
            return [weights, jax.eval_shape(optimizer.init, weights), last]

        batch = jax.ShapeDtypeStruct((8, 2048), jnp.float32)
        for kind, plain, last in ("update", update_by(optimizer), weights), ("step", step, batch):
            yield Case(
                f"memory/{name}/{kind}",
                functools.partial(inputs, last),
                cwise.fuse(plain),
                {"jit": plain},
                {"jit": 64},
                carried=2,
                gauge=Gauge.MEMORY,
            )

    yield from cases("Adam", optax.adam(1e-3))
    yield from cases("clip + Adam", CLIP_ADAM)
    yield from cases("LAMB", optax.lamb(1e-3))
    yield from cases("SM3", optax.sm3(1e-3))
    yield from cases("Adafactor", optax.adafactor(1e-3))
    yield from cases("MultiSteps of Adam", optax.MultiSteps(optax.adam(1e-3), 3))
