"""Fused functions against the same functions unfused."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_bits, assert_trees_close, random
from hypothesis import strategies as st
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from training import update_with

import jax_cwise as cwise
from jax_cwise._core import cost

# Each makes a tree from two, and is smooth or exact, so that rounding cannot flip a result.
STAGES = {
    "mix": lambda a, b: jax.tree.map(lambda x, y: 0.5 * x + jnp.tanh(y), a, b),
    "max": lambda a, b: jax.tree.map(jnp.maximum, a, b),
    "a literal for each leaf": lambda a, _: [x / (1 + i) for i, x in enumerate(a)],
    "every other leaf": lambda a, b: [-b[i] if i % 2 else x for i, x in enumerate(a)],
    "global norm": lambda a, b: [x / (1 + optax.tree.norm(b)) for x in a],
    "norm for each leaf": lambda a, b: jax.tree.map(lambda x, y: x / (1 + jnp.sum(y * y)), a, b),
    "mean, kept": lambda a, b: jax.tree.map(lambda x, y: x - y.mean(keepdims=True), a, b),
    "largest": lambda a, b: [x - jnp.array([y.max() for y in b]).max() for x in a],
    "all, any": lambda a, b: [jnp.where(jnp.all(x < 99) & jnp.any(x > 99), 0, x) for x in a],
    "ones": lambda a, _: [jnp.ones_like(x) * 2 for x in a],
    "reshape": lambda a, _: [x.ravel()[::-1].reshape(x.shape) for x in a],
    "first leaf": lambda a, b: [x + b[0].ravel()[0] for x in a],
    "cond": lambda a, b: lax.cond(a[0].sum() < 1e9, STAGES["mix"], STAGES["max"], a, b),
    "loop": lambda a, b: lax.fori_loop(0, 2, lambda _, a: STAGES["mix"](a, b), a),
    "clip": lambda a, _: [cwise.clip(x, -1, 1) for x in a],
    "tree.clip_by_global_norm": lambda a, _: cwise.tree.clip_by_global_norm(a, 3.0)[0],
    "tree.select": lambda a, b: cwise.tree.select(cwise.tree.all_finite(a), b, a),
}
SHAPES = [(), (1,), (5,), (5,), (3, 7), (1029,), (3, 3001)]
stages = st.tuples(st.sampled_from(list(STAGES)), st.integers(0, 9), st.integers(0, 9))


@hypothesis.settings(max_examples=15)
@hypothesis.given(
    st.lists(stages, min_size=1, max_size=6),
    st.lists(st.sampled_from(SHAPES), min_size=2, max_size=6),
    st.sampled_from([(), "a", ("a", "b")]),
)
def test_generated_programs(fuse, program, shapes, reuse):
    def f(a, b):
        trees = [a, b]
        for name, i, j in program:
            trees.append(STAGES[name](trees[-1 - i % len(trees)], trees[-1 - j % len(trees)]))
        return trees[-1], trees[len(trees) // 2], [jnp.min(x) for x in trees[-1]]

    rng = np.random.default_rng(0)
    trees = [[random(rng, shape, "f4") for shape in shapes] for _ in range(2)]
    actual = jax.jit(fuse(f, reuse=reuse), donate_argnames=reuse)(*jax.device_put(trees))
    assert_trees_close(actual, jax.jit(f)(*trees), rtol=1e-4, atol=1e-4)


def test_a_softmax_of_masked_logits_is_uniform(fuse):
    def f(tree, scale):
        return [jax.nn.softmax(x * scale) for x in tree]

    tree = [np.full(size, -1e30, "f4") for size in (4, 8)]
    assert_trees_close(fuse(f)(tree, np.float32(1.3)), [np.full(4, 1 / 4), np.full(8, 1 / 8)])


@pytest.mark.parametrize("written_twice", [False, True])
@pytest.mark.parametrize("alone", ["comparison", "maximum"])
def test_a_kernel_and_xla_never_both_compute_a_value(fuse, rng, alone, written_twice):
    """Work on one leaf alone goes to XLA, which multiplies by a third where a kernel divides."""

    def f(tree):
        values = [x / 3 for x in tree]
        again = [x / 3 for x in tree] if written_twice else values
        if alone == "comparison":
            largest = jnp.stack([y.max() for y in values])
            return again[0] == largest[0], largest
        largest = values[0].max()
        return [y == largest for y in again]

    for _ in range(20):
        assert fuse(f)([random(rng, 50, "f4") for _ in range(3)])[0].sum() == 1


@pytest.mark.parametrize(
    "name", ["copy", "square", "add", "jit", "cond", "reduce_sum", "cwise_fuse"]
)
def test_a_users_primitive_may_have_any_name(fuse, name):
    own_p = Primitive(name)
    own_p.def_abstract_eval(lambda x: x)
    mlir.register_lowering(own_p, mlir.lower_fun(lambda x: x + 7, multiple_results=False))
    actual = fuse(lambda tree: [2 * own_p.bind(x) for x in tree])([jnp.ones(2), jnp.ones(3)])
    assert [x.tolist() for x in actual] == [[16] * 2, [16] * 3]


def decayed(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


OPTIMIZERS = {
    "sgd": optax.sgd(0.01, momentum=0.9),
    "clip and adam": optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.01)),
    "our clip and adam": optax.chain(cwise.optax.clip_by_global_norm(1.0), optax.adam(0.01)),
    "adamw": optax.adamw(optax.cosine_decay_schedule(0.01, 100), weight_decay=0.1, mask=decayed),
    "lion": optax.lion(0.001),
    "rmsprop": optax.rmsprop(0.01),
    "lamb": optax.lamb(0.01),
    "adafactor": optax.adafactor(0.01, min_dim_size_to_factor=32),
    "apply_if_finite": optax.chain(
        optax.stateless(lambda grads, _: optax.tree.cast(grads, "f4")),  # It keeps one dtype.
        optax.apply_if_finite(optax.adam(0.01), 5),
    ),
}


@pytest.mark.parametrize("gradients", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sweep(every=5)
def test_a_hundred_steps_of_optax(fuse, rng, name, gradients):
    optimizer = OPTIMIZERS[name]
    apply = update_with(optimizer)

    def train(apply, params, grads):
        def step(carry, grads):
            return apply(*carry, grads), None

        return lax.scan(step, (params, optimizer.init(params)), grads)[0][0]

    shapes = [(33, 65), (129, 67), (7,), (1,), (301,), (5, 3), ()]
    params = [random(rng, shape, "f4") for shape in shapes]
    grads = [random(rng, (100, *shape), gradients) for shape in shapes]
    if name == "apply_if_finite":
        grads[1][::7, 100, 3] = np.inf
    train = jax.jit(train, static_argnums=0)
    actual = train(fuse(apply, reuse=("params", "state")), params, grads)
    # XLA may keep more precision between bfloat16 steps than it is asked to.
    assert_trees_close(
        actual, train(apply, params, grads), 1e-4, 1e-4 if gradients == "float32" else 0.02
    )


def test_sizes_around_vectors_and_chunks(fuse, rng):
    sizes = [n + d for n in (2, 16, 512, 1024, 2048, 16384, 32768, 65536) for d in (-1, 0, 1)]
    for dtype in "int8", "float16", "int32":

        def f(tree):
            return (
                [x + x for x in tree],
                [x.astype("i4").sum() for x in tree],
                [x.max() for x in tree],
            )

        tree = [rng.integers(1, 50, size).astype(dtype) for size in [*sizes, 17_000_001]]
        jax.tree.map(assert_bits, fuse(f)(tree), jax.jit(f)(tree))
        jax.tree.map(assert_bits, fuse(lambda t: f(t)[0])(tree), [x + x for x in tree])


@pytest.mark.cuda
@pytest.mark.parametrize("in_a_call", [500, 1300])
def test_more_leaves_than_a_call_or_a_table_holds(monkeypatch, in_a_call):
    monkeypatch.setattr(cost, "MOST_LEAVES", in_a_call)

    def f(tree):
        return [x * i + x.sum() for i, x in enumerate(tree)], [x.min() for x in tree]

    tree = [np.arange(i % 3, 9, dtype="i4") for i in range(1300)]
    actual = jax.device_get(cwise.fuse(f, implementation="cuda")(tree))
    jax.tree.map(np.testing.assert_array_equal, actual, f(tree))
