"""Cases for the ops on pytrees."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from case import Case, Gauge, random
from jax import lax
from models import CLIP_ADAM, MODELS, environment, parameters, update_by
from timing import Step

import jax_cwise as cwise

Tree = list[jax.Array]


def for_model(model: str, *targets: float) -> float:
    return dict(zip(MODELS, targets, strict=True))[model]


def _wide(tree: Tree) -> Tree:
    return [x.astype(jnp.float32) for x in tree]


def _flat(tree: Tree) -> jax.Array:
    return jnp.concatenate([x.ravel() for x in tree])


def _torch_norm(torch: Any, tree: Any) -> Step:
    return lambda: torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tree)))


def reductions(model: str, dtype: str) -> Iterator[Case]:
    def case(name: str, plain: Step, targets: dict[str, float], **options: Any) -> Case:
        peers = {"leaf by leaf": plain}
        if name == "norm":
            peers["concatenated"] = lambda tree: plain([_flat(tree)])
        return Case(
            f"tree/{name}/{model}/{dtype}",
            lambda: [parameters(model, dtype)],
            getattr(cwise.tree, name),
            peers,
            targets if dtype == "float32" else {},
            steps=400,
            **options,
        )

    least = {"leaf by leaf": for_model(model, 2.3, 5, 12)}
    yield case(
        "norm",
        lambda tree: optax.tree.norm(_wide(tree)),
        {**least, "concatenated": 2, "torch": 1.1},
        torch=_torch_norm,
    )
    if dtype == "float32":
        yield case("l2_loss", lambda tree: sum(jnp.sum(x * x) for x in tree) / 2, least)
        yield case(
            "all_finite", lambda t: jnp.stack([jnp.isfinite(x).all() for x in t]).all(), least
        )


def clipping(model: str, dtype: str) -> Iterator[Case]:
    # The limit falls a little at each step, so that a tree which was clipped is clipped again.
    def ours(tree: Tree, limit: jax.Array) -> Any:
        return cwise.tree.clip_by_global_norm(tree, limit, reuse="tree")[0], 0.999 * limit

    def theirs(tree: Tree, limit: jax.Array) -> Any:
        clipped, _ = optax.clip_by_global_norm(limit).update(_wide(tree), None)
        return [x.astype(dtype) for x in clipped], 0.999 * limit

    def case(name: str, limit: float, *least: float) -> Case:
        return Case(
            f"tree/clip_by_global_norm, {name}/{model}/{dtype}",
            lambda: [parameters(model, dtype), jnp.float32(limit)],
            ours,
            {"optax": theirs},
            {"optax": for_model(model, *least)} if dtype == "float32" else {},
            carried=2,
        )

    yield case("clips", 2000, 1.6, 4, 6)
    if dtype == "float32":
        yield case("does not clip", 1e9, 4, 6, 12)


def training_inputs(optimizer: Any, model: str) -> list[Any]:
    return [parameters(model), optimizer.init(parameters(model)), parameters(model, seed=1)]


def clip_and_adam(model: str) -> Case:
    return Case(
        f"tree/optax clip + Adam/{model}/float32",
        functools.partial(training_inputs, CLIP_ADAM, model),
        update_by(optax.chain(cwise.optax.clip_by_global_norm(1.0), optax.adam(1e-3))),
        {"optax": update_by(CLIP_ADAM)},
        {"optax": for_model(model, 1.1, 1.25, 1.4)},
        carried=2,
    )


def _ours(state: Tree, other: Tree, cond: jax.Array) -> tuple[Tree]:
    return (cwise.tree.select(cond, other, state, reuse="y"),)


def _where(state: Tree, other: Tree, cond: jax.Array) -> tuple[Tree]:
    def where(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(cond, range(cond.ndim, y.ndim)), x, y)

    return (jax.tree.map(where, other, state),)


def resets() -> Iterator[Case]:
    def case(name: str, rows: tuple[int, ...], share: float, least: float | None) -> Case:
        done = np.random.default_rng(0).random(4096) < share
        return Case(
            f"tree/select, {share:.0%} of rows, {name}/environment",
            lambda: [environment((4096,), 0), environment(rows, 1), jnp.asarray(done)],
            _ours,
            {"jnp.where": _where},
            {"jnp.where": least} if least else {},
            carried=1,
        )

    yield case("a reset state for each", (4096,), 0.01, 5)
    yield case("a reset state for each", (4096,), 1.0, 1.2)
    yield case("one reset state", (), 0.01, 5)
    yield case("one reset state", (), 1.0, 1.2)


def skipped_step(model: str) -> Case:
    return Case(
        f"tree/select, scalar keeps the old tree/{model}/float32",
        lambda: [parameters(model), parameters(model, seed=1), jnp.bool_(False)],
        _ours,
        {
            "jnp.where": _where,
            "lax.cond": lambda old, new, c: (lax.cond(c, lambda: new, lambda: old),),
        },
        {},
        carried=1,
    )


def small_states() -> Iterator[Case]:
    """XLA fuses these ops into the work around them, so the best that we can do is no harm."""

    def state() -> list[Any]:
        return [[random((64, size), "float32") for size in (1, 1, 2, 4, 100, 400)]]

    def stepping(reset: Step) -> Step:
        def step(state: Tree) -> tuple[Tree]:
            state = [x + jnp.cos(x) for x in state]
            return reset(state, [jnp.zeros_like(x) for x in state], state[0][:, 0] > 1)

        return step

    def solving(norm: Step) -> Step:
        def solve(state: Tree) -> Tree:
            return lax.while_loop(lambda t: norm(t) > 0.1, lambda t: [x / 2 for x in t], state)

        return jax.vmap(solve)

    name, target = "tree/{}/small state/float32", {"plain": 0.98}
    plain = {"plain": stepping(_where)}
    yield Case(name.format("select"), state, stepping(_ours), plain, target, carried=1)
    plain = {"plain": solving(optax.tree.norm)}
    yield Case(name.format("norm in a loop"), state, solving(cwise.tree.norm), plain, target)


def many_leaves(count: int) -> list[jax.ShapeDtypeStruct]:
    shapes = itertools.islice(itertools.cycle(MODELS["LoRA"]), count)
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


def compile_times() -> Iterator[Case]:
    def case(name: str, count: int, ours: Step, peers: dict[str, Step], least: float = 0) -> Case:
        return Case(
            f"compile/{name}/{count} leaves",
            lambda: [many_leaves(count)],
            ours,
            peers,
            dict.fromkeys(peers, least),
            gauge=Gauge.COMPILE,
        )

    yield case("tree.norm", 448, cwise.tree.norm, {"optax": optax.tree.norm}, 3)
    yield from (case("tree.norm", count, cwise.tree.norm, {}) for count in (300, 3000))
    norms = functools.partial(cwise.tree.norm, per_leaf=True)
    plain: dict[str, Step] = {"jnp": lambda tree: [jnp.linalg.norm(x) for x in tree]}
    yield case("tree.norm per leaf", 3000, norms, plain, 2)
    yield case("tree.norm per leaf", 10_000, norms, {})


def on_gpu() -> Iterator[Case]:
    for model in reversed(MODELS):
        yield clip_and_adam(model)
        for dtype in "float32", "bfloat16":
            yield from reductions(model, dtype)
            yield from clipping(model, dtype)
    yield from resets()
    yield from small_states()
    yield from map(skipped_step, MODELS)
