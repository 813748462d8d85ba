"""What the programs whose time goes to loops share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import optax
from jax import lax
from models import update_by

from programs.parts import Function


class Variant(NamedTuple):
    """How large a program is, and how its loops are written."""

    is_tiny: bool = False  # For the tests.
    times_the_rows: int = 1
    times_the_steps: int = 1
    unroll: int = 1
    is_associative: bool = False
    is_for_a_cpu: bool = False

    def rows(self, usual: int) -> int:
        usual = max(usual // 8, 16) if self.is_for_a_cpu else usual
        return (4 if self.is_tiny else usual) * self.times_the_rows

    def steps(self, usual: int) -> int:
        return (3 if self.is_tiny else usual) * self.times_the_steps

    def width(self, usual: int) -> int:
        return 8 if self.is_tiny else usual

    def scan(self, step: Function, start: Any, xs: Any = None, **options: Any) -> Any:
        return lax.scan(step, start, xs, unroll=self.unroll, **options)


class Call(NamedTuple):
    """The function's first result is the one that contenders must agree on."""

    function: Function
    arguments: Sequence[Any]


def adam_step(loss: Function, params: Any, *batch: Any) -> Call:
    optimizer = optax.adam(1e-3)

    def step(params: Any, moments: Any, *batch: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(params, *batch)
        return value, update_by(optimizer)(params, moments, grads)

    return Call(step, [params, optimizer.init(params), *batch])
