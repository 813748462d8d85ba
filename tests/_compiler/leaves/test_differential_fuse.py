"""`fuse(f)` against `jit(f)` on random programs. `--differential` runs more of them.

Values stay small multiples of a half, so results must be equal. A test's name has its seed.
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from half_integers import assert_same, choose, draw
from jax import lax
from regular_steps import SHAPES, STEPS

from jax_cwise._core import cost

pytestmark = pytest.mark.filterwarnings("ignore:Some donated buffers")


def random_function(rng):
    steps = [
        (choose(rng, STEPS), *rng.integers(0, 9, 2).tolist()) for _ in range(rng.integers(1, 7))
    ]
    returned = [-1, *rng.integers(0, len(steps) + 2, rng.integers(0, 3)).tolist()]

    def f(a, b, s):
        trees = [a, b]
        for name, i, j in steps:
            trees.append(STEPS[name](trees[-1 - i % len(trees)], trees[j % len(trees)], s))
        # XLA may miscompile a donating program that returns one value twice, and where `fuse` is
        # only a part of the program, it cannot prevent that.
        leaves = {id(x): x for k in returned for x in trees[k]}
        return list(leaves.values()), [x.max() for x in trees[-1][1:]]

    return f, f"steps {steps}, returning {returned}"


def from_one_vector(f, a, b, s):
    """The leaves are slices of a vector, and the results update it."""
    flat = jnp.concatenate([jnp.zeros(1, a[0].dtype), *(x.ravel() for x in a)])
    flat = lax.optimization_barrier(flat)
    starts = itertools.accumulate((math.prod(x.shape) for x in a), initial=1)
    a = [flat[i : i + x.size].reshape(x.shape) for i, x in zip(starts, a, strict=False)]
    leaves, largest = f(a, b, s)
    return flat.at[: leaves[0].size].set(leaves[0].ravel()), leaves[1:], largest


CALLERS = {
    "plainly": lambda f, a, b, s: f(a, b, s),
    "with one tree twice": lambda f, a, _, s: f(a, a, s),
    "with arguments that live on": lambda f, a, b, s: (f(a, b, s), [x + 9 for x in a]),
    "on slices": from_one_vector,
}


@pytest.mark.parametrize("number", range(72))
@pytest.mark.sweep(every=5)
def test_random_program(fuse, seed, number, monkeypatch, request):
    rng = np.random.default_rng([seed, number])
    if number % 2 == 0:
        request.getfixturevalue("kernels_for_small_trees")
    if number % 3 == 0:  # As if the leaves were large, and many.
        monkeypatch.setattr(cost, "MOST_HELD_BYTES", 5000)
        monkeypatch.setattr(cost, "MOST_LEAVES", 3)
    f, description = random_function(rng)
    kinds = [choose(rng, SHAPES) for _ in range(3)]
    shapes = [choose(rng, kinds) for _ in range(rng.integers(2, 8))]
    dtype = choose(rng, ["f4", "f4", "bfloat16"])
    args = *([draw(rng, shape, dtype) for shape in shapes] for _ in "ab"), draw(rng, ())
    caller, reuse = choose(rng, CALLERS), choose(rng, [(), "a", "b", ("a", "b")])
    donated = choose(rng, [(), (0,), (0, 1)])

    def run(f, **options):
        call = jax.jit(lambda *args: CALLERS[caller](f, *args), **options)
        return call(*jax.tree.map(jnp.array, args))

    choice = choose(rng, ["cuda", "cuda", "cuda", None])
    actual = run(fuse(f, reuse=reuse, implementation=choice), donate_argnums=donated)
    description += f", on {dtype}{shapes}, called {caller}, reusing {reuse}, donating {donated}"
    assert_same(actual, run(jax.jit(f)), f"{description}, with implementation={choice}")
