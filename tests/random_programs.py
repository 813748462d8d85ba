"""Irregular random programs, each known by a number, and two ways to check one.

They have operands that leaves of different sizes share, uniform results, packed arguments and
carries, mixed dtypes, nested control flow, tokens and uneven shardings.

Run as a script, this checks values until its time is up, and prints each program that fails.
"""

import argparse
import contextlib
import itertools
import time
import traceback
import warnings
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from half_integers import assert_same, choose
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from meshes import make_mesh
from random_steps import DTYPES, WIDTH, Scope, like, wide

import jax_cwise as cwise
from jax_cwise._compiler.cuda.target import Cuda
from jax_cwise._core import cost

# The last two are large enough for several blocks to share a total.
SHAPES = [(), (1,), (5,), (8,), (WIDTH,), (1, WIDTH), (2, WIDTH), (3, WIDTH), (4, WIDTH)]
SHAPES += [(8, WIDTH), (2, 3, WIDTH), (4, 7), (1029,), (20_000,), (3000, WIDTH)]


class NotPacked(NamedTuple):
    """What the reference has in place of a `Packed`."""

    tree: object

    def unpack(self):
        return self.tree


class Program:
    """`step(state, other, vector, token)` returns a new state, and whatever else it draws."""

    def __init__(self, number):
        self.number, self.log = number, []
        rng = self.rng = np.random.default_rng([*np.ravel(number), 21])
        kinds = [choose(rng, SHAPES) for _ in range(rng.integers(1, 5))]
        self.shapes = [choose(rng, kinds) for _ in range(choose(rng, [2, 3, 5, 6, 10]))]
        dtypes = [choose(rng, DTYPES) for _ in range(choose(rng, [1, 1, 2]))]
        self.dtypes = [choose(rng, dtypes) for _ in self.shapes]
        self.mesh_kind = choose(rng, [None] * 7 + ["auto", "auto", "explicit"])
        self.is_packed = rng.random() < (0.25 if self.mesh_kind else 0.5)
        self.has_a_token = rng.random() < 0.1
        self.donated = choose(rng, [(), (0,), (0,), (0, 1)])
        self.implementation = choose(rng, ["cuda", "cuda", None])
        self.is_as_if_large = rng.random() < 0.25
        self.steps, self.seed = rng.integers(1, 7), rng.integers(2**32)
        self.mesh = self.mesh_kind and make_mesh(self.mesh_kind)

    def __str__(self):
        shown = "shapes dtypes mesh_kind is_packed donated implementation is_as_if_large"
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in shown.split())
        return "\n".join([f"program {self.number}: {settings}", *self.log])

    def function(self, pack):
        def step(state, other, vector, token):
            (tree, moments, scalar), self.log = state.unpack(), []
            rng = np.random.default_rng(self.seed)
            scope = Scope(rng, [other, moments, tree], [scalar], vector, pack, self.mesh, self.log)
            scope.run(self.steps)
            if scope.maybe(0.2):  # A result that is uniform, from a scalar that a kernel computes.
                scope.run_named(["fold_of_totals", "fill_one_leaf"])
            new = [list(map(like, own, tree)) for own in (scope.trees[-1], scope.tree())]
            state = (*new[:: scope.choose([1, 1, -1])], wide(scope.scalar()))
            shown = scope.tree()[: scope.choose([0, 0, 1, 99])], scope.scalars[-1], scope.extras
            token = lax.after_all(token) if self.has_a_token else None
            return (pack if self.is_packed else NotPacked)(state), shown, token

        return step

    def jitted(self):
        options = dict(donate_argnums=self.donated, implementation=self.implementation)
        if self.mesh_kind == "auto":  # "cuda" raises if no sharding is known.
            options["implementation"] = None
        return cwise.jit(self.function(cwise.pack), **options)

    def arguments(self, make, pack):
        """`make(shape, dtype, sharding)` gives each array, and `pack` the state."""

        def array(shape, dtype):
            is_split = shape and shape[0] % 4 == 0 and not self.is_packed
            spec = PartitionSpec("a") if is_split and shape != (WIDTH,) else PartitionSpec()
            return make(shape, jnp.dtype(dtype), self.mesh and NamedSharding(self.mesh, spec))

        tree, moments, other = (list(map(array, self.shapes, self.dtypes)) for _ in range(3))
        state = (pack if self.is_packed else NotPacked)((tree, moments, array((), "f4")))
        return state, other, array((WIDTH,), "f4"), lax.create_token() if self.has_a_token else None

    @contextlib.contextmanager
    def setting(self):
        limits = dict(most_bytes_to_pack=lambda: cost.MOST_PACKED_BYTES)
        # Most loops stay with XLA, so that their bodies are planned as leaves.
        most_equations = 500 if self.seed % 3 == 0 else 0
        if self.is_as_if_large:
            limits |= dict(MOST_HELD_BYTES=500, MOST_LEAVES=3)
        if self.mesh_kind == "auto":  # Kernels for as few leaves as "cuda" would give.
            limits |= dict(OUR_LAUNCH=0, LEAST_LEAVES=0)
        with (
            mock.patch.multiple(cost, **limits),
            mock.patch.object(Cuda, "most_equations", most_equations),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("error", module="jax_cwise")
            warnings.filterwarnings("ignore", "Some donated buffers")
            try:
                yield
            except Exception as error:
                error.add_note(str(self))
                raise

    def verify(self):
        """Plans the program, which runs the verifier. Nothing is compiled."""

        def packed(tree):
            bare = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)
            whole = tree[-1].sharding
            return jax.tree.map(
                lambda x: x.update(sharding=whole), jax.eval_shape(cwise.pack, bare)
            )

        def make(shape, dtype, sharding):
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

        with self.setting():
            return self.jitted().explain(*self.arguments(make, packed))

    def check_values(self):
        def run(jitted, pack):
            rng = np.random.default_rng(self.seed)

            def make(shape, dtype, sharding):
                return jax.device_put(np.asarray(rng.integers(-4, 5, shape), dtype), sharding)

            state, shown, _ = jitted(*self.arguments(make, pack))
            return state.unpack(), shown

        with self.setting():
            expected = run(jax.jit(self.function(NotPacked)), NotPacked)
            assert_same(run(self.jitted(), cwise.pack), expected, "")


def main(kind, description):
    import emulator

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--first", type=int, default=0, help="the number of the first program")
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--cpu", action="store_true", help="test the CPU's kernels for loops")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    deadline, failures = time.monotonic() + options.seconds, 0
    with contextlib.nullcontext() if options.cpu else emulator.cpu_as_gpu():
        for count in itertools.count(1):
            try:
                kind(options.first + count - 1).check_values()
            except Exception:
                failures += 1
                print(traceback.format_exc(limit=-3), flush=True)
            if count % 20 == 0:
                jax.clear_caches()
            if time.monotonic() > deadline:
                break
    print(f"{count - failures} passed, {failures} failed")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main(Program, __doc__)
