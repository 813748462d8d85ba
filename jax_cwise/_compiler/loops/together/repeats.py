"""A loop along an axis of a row, so that the source does not grow with that axis."""

from collections.abc import Callable, Sequence

from jax_cwise._compiler.loops.program import LANE, Repeat, Scalar, Variable
from jax_cwise._compiler.loops.thread import Thread

Step = Callable[[int | Scalar, Sequence[Scalar]], list[Scalar]]


def repeated(
    thread: Thread, count: int, step: Step, firsts: Sequence[Scalar], unrolls: bool
) -> list[Scalar]:
    state = list(firsts)
    if unrolls or count < 2:
        for number in range(count):
            state = step(number, state)
        return state
    counter = Scalar(LANE, below=count)
    currents, lasts = ([Scalar(x.dtype) for x in firsts] for _ in range(2))
    with thread.code.block(is_a_loop=True, given=[counter, *currents]) as body:
        nexts = step(counter, currents)
    thread.code.add(
        Repeat(list(map(Variable, firsts, currents, nexts, lasts)), body, counter, False)
    )
    return lasts
