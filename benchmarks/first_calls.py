"""How long a whole program takes to trace and compile. docs/performance.md gives the method."""

from collections.abc import Callable

from contenders import OURS, PACKED, PLAIN, compile_afresh
from programs import NOTHING_TO_GAIN, PROGRAMS

LABELS = PLAIN, OURS, PACKED

Seconds = dict[str, float]  # By contender.


def prepare(name: str, tiny: bool) -> Callable[[], Seconds]:
    program = PROGRAMS[name](tiny)

    def take_turn() -> Seconds:
        return {label: compile_afresh(program, label)[0] for label in LABELS}

    def measure() -> Seconds:
        count = 2 if name in NOTHING_TO_GAIN else 1  # These are quick, and so vary most.
        turns = [take_turn() for _ in range(count)]
        return {label: min(turn[label] for turn in turns) for label in LABELS}

    take_turn()  # XLA autotunes once in a process, which would all fall on the first contender.
    return measure
