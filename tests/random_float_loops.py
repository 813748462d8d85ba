"""Random loops on floats, each known by a number. They aim at the places where rounding decides.

Run as a script, this checks values until its time is up, and prints each loop that fails.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import random_programs
from half_integers import choose
from jax import lax
from loop_helpers import assert_each_row_agrees, loops_in, teams_of

import jax_cwise as cwise
from jax_cwise._compiler.cuda.target import Cuda
from jax_cwise._compiler.llvm.target import Cpu

MOST_STEPS = 3000
# How a row's state of a few numbers gives the one that its loop tests.
MEASURES = {
    "first": lambda x, w: x[:, 0] * x[:, 0] - 2,
    "norm": lambda x, w: (x * x).mean(1) - 3.2,
    "product": lambda x, w: ((x @ w) ** 2).mean(1) - 2.5,
}
# What a step does with its total so far, the sum over rows, and the time.
USES_OF_A_SUM = {
    "running": lambda total, flow, t: total + flow,
    "mean": lambda total, flow, t: total + flow / 64,
    "interest": lambda total, flow, t: total * 1.01 + flow,
    "doubled": lambda total, flow, t: total + total + flow,
    "decay": lambda total, flow, t: total * 0.5 + flow,
    "rate": lambda total, flow, t: flow / t,
    "weighted": lambda total, flow, t: total + flow * t,
    "squared": lambda total, flow, t: total + flow * flow,
    "reset": lambda total, flow, t: jnp.where(t % 7 == 0, 0, total) - flow,
}


class RandomFloatLoop:
    def __init__(self, number):
        self.number, self.rng = number, np.random.default_rng([*np.ravel(number), 32])
        self.teams, self.choices = choose(self.rng, [1, 1, 4, 32]), []
        self.kind = [self.stopping, self.cancelling, self.selecting][np.sum(number) % 3]

    def choose(self, options):
        self.choices.append(choose(self.rng, list(options)))
        return self.choices[-1]

    def check_values(self):
        """Returns whether the loop had a kernel."""
        with self.setting():
            return self.kind()

    @contextlib.contextmanager
    def setting(self):
        with (
            mock.patch.object(Cuda, "least_gain", 0),
            mock.patch.object(Cpu, "least_gain", 0),
            teams_of(self.teams),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
            jax.default_matmul_precision("highest"),
        ):
            try:
                yield
            except Exception as error:
                name = f"{self.kind.__name__} loop {self.number}"
                error.add_note(f"{name}: {self.choices}, teams of {self.teams}")
                raise

    def stopping(self):
        """A chaotic map, so only the loop's own condition can say whether it ended rightly."""
        measure, width = MEASURES[self.choose(MEASURES)], self.choose([1, 3, 12])
        keeps_energy, is_carried = self.choose([False, True]), self.choose([False, True])
        weights = np.eye(width, dtype="f4") + self.rng.random((width, width), "f4") / 9 / width

        def is_active(x):
            return measure(x, weights) < 0.1

        def step(state):
            x, active, energy, counts, steps = state
            active = active if is_carried else is_active(x)
            square = x * x
            new = jnp.clip(square - 2 + jnp.roll(x, 1, 1) / 64, -1.99, 1.99)
            energy = jnp.where(active, energy + square.max(1), energy) if keeps_energy else energy
            x = jnp.where(active[:, None], new, x)
            return x, active & is_active(new), energy, counts + active, steps + 1

        def f(x):
            start = x, is_active(x), x[:, 0], jnp.zeros(len(x), int), 0
            x, _, energy, counts, steps = lax.while_loop(
                lambda state: is_active(state[0]).any() & (state[-1] < MOST_STEPS), step, start
            )
            return x, energy, counts, steps

        starts = self.rng.uniform(-1, 1, (40, width)).astype("f4")
        x, _, counts, steps = jax.tree.map(np.asarray, cwise.jit(f)(starts))
        assert steps == counts.max() > 0
        assert (measure(x.astype("f8"), weights) > 0.1 - 1e-5)[counts < MOST_STEPS].all()
        return loops_in(cwise.jit(f).explain(starts))

    def cancelling(self):
        """Large whole numbers whose sum is small, which XLA adds exactly."""
        use, dtype = (
            USES_OF_A_SUM[self.choose(USES_OF_A_SUM)],
            self.choose(["f4", "f2", "bfloat16"]),
        )
        summing, loop = self.choose(["sum", "product"]), self.choose(["scan", "scan", "while"])
        length = 300 if dtype == "f4" else 8
        paid = self.rng.integers(1, 200, (length, 24)) * (512 if dtype == "f4" else 1)
        small = self.rng.integers(0, 2, (length, 16)) * (self.rng.random((length, 1)) < 0.5)
        flows = jnp.asarray(np.concatenate([paid, small, -paid[:, ::-1]], 1), dtype)
        prices = jnp.full(64, 1 if dtype == "f4" else 512, dtype)  # A part overflows float16.

        def step(total, item):
            flow = item[0].sum() if summing == "sum" else item[0] @ prices
            return (use(total, flow, item[1]),) * 2

        def f(flows, count):
            times, start = jnp.arange(length, dtype=dtype), jnp.zeros((), dtype)
            if loop == "scan":
                return lax.scan(step, start, (flows, times))[1]
            last = lax.fori_loop(0, count, lambda t, x: step(x, (flows[t], times[t]))[0], start)
            return last[None]

        count = self.choose([1, length])
        actual, expected = (np.asarray(x(f)(flows, count), "f8") for x in (cwise.jit, jax.jit))
        # In half precision, XLA rounds the total in each step.
        share = {"f4": 1e-5, "f2": 1e-2, "bfloat16": 5e-2}[dtype]
        np.testing.assert_allclose(actual, expected, share, atol=1e-6)
        return loops_in(cwise.jit(f).explain(flows, count))

    def selecting(self):
        """Selects with costly sides inside one another, on rows of very different sizes."""
        seed, depth = self.rng.integers(2**32), self.choose([2, 3])

        def costly(x):
            return (jnp.sin(jnp.cos(jnp.sin(x))) + jnp.cos(x)) / 2

        def nested(rng, flags, x, depth):
            if depth == 0:
                return costly(x) if rng.random() < 0.7 else x / 2
            flag, sides = choose(rng, flags), [nested(rng, flags, x, depth - 1), x / 2]
            if rng.random() < 0.5:
                sides[1] = nested(rng, flags, x, depth - 1)
            chosen = jnp.where(flag, *(sides[i] for i in rng.permutation(2)))
            return costly(chosen) if rng.random() < 0.6 else chosen

        def f(scales, draws):
            def step(x, draw):
                x = nested(np.random.default_rng(seed), list(draw > 0), x, depth)
                return x, x * scales

            return lax.scan(step, jnp.ones_like(scales), draws)[1].T

        scales = 10.0 ** self.rng.integers(-20, 20, 37).astype("f4")
        draws = self.rng.standard_normal((5, 3, 37), "f4")
        assert_each_row_agrees(cwise.jit(f)(scales, draws), jax.jit(f)(scales, draws))
        return loops_in(cwise.jit(f).explain(scales, draws))


if __name__ == "__main__":
    random_programs.main(RandomFloatLoop, __doc__)
