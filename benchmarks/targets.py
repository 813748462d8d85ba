"""What the whole programs should reach."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from contenders import BY_HAND, FRAMEWORK, OURS, PACKED, PLAIN, SETTINGS, with_setting
from contest import Figures
from first_calls import Seconds
from programs import NOTHING_TO_GAIN

_SPEEDS = {
    "gpt2-8x1024": 1.02,
    "gpt2-4x128": 1.10,
    "lora-4x128": 1.15,
    "sac": 1.2,
    "sac-8-seeds": 1.08,
    "pinn": 1.10,
    "lbfgs": 1.7,
    "dp-sgd": 1.10,
    "rollout": 5,
}
_PACKED_SPEEDS = {
    "resnet50": 1.5,
    "small-gpt": 1.25,
    "adafactor": 3.0,
    "logged": 2.1,
    "update-resnet50": 3.0,
    "update-lora": 3.0,
}
_TRANSFORMERS = "gpt2-8x1024", "gpt2-4x128", "lora-4x128", "small-gpt"


class Target(NamedTuple):
    """For a speed, the least that the contender may have. For any other figure, the most."""

    figure: str
    contender: str
    peer: str
    ratio: float

    def measured(self, figures: dict[str, Figures]) -> float:
        own, peer = figures[self.contender], figures[self.peer]
        if self.figure == "speed":
            return own.speed_against(peer)
        return getattr(own, self.figure) / getattr(peer, self.figure)

    def is_missed(self, figures: dict[str, Figures]) -> bool:
        ratio = self.measured(figures)
        return ratio < self.ratio if self.figure == "speed" else ratio > self.ratio


def _all_for(name: str) -> Iterator[Target]:
    yield Target("speed", OURS, PLAIN, _SPEEDS.get(name, 0.99))
    yield Target("speed", OURS, BY_HAND, 0.99)
    for label, setting in itertools.product((OURS, PLAIN), SETTINGS):
        yield Target("speed", OURS, with_setting(label, setting), 0.95)

    if name in _PACKED_SPEEDS:
        yield Target("speed", PACKED, PLAIN, _PACKED_SPEEDS[name])
    if name == "resnet50":
        yield Target("busy", PACKED, PLAIN, 1 / 1.3)
    yield Target("speed", PACKED, FRAMEWORK, 3.0)
    yield Target("speed", PACKED, OURS, 0.99)
    yield Target("peak_bytes", PACKED, OURS, 1.1)


def missed_in_a_first_call(name: str, seconds: Seconds) -> Iterator[str]:
    limits = {(PACKED, OURS): 1.1}
    if name in NOTHING_TO_GAIN or name in _TRANSFORMERS:
        limits[OURS, PLAIN] = 1.15 if name in NOTHING_TO_GAIN else 0.7
    for (contender, peer), limit in limits.items():
        if (ratio := seconds[contender] / seconds[peer]) > limit:
            yield f"{contender} over {peer} is {ratio:.3f}, for a target of {limit:.2f}"


def missed(name: str, figures: dict[str, Figures]) -> list[Target]:
    def is_measured(target: Target) -> bool:
        both = figures.get(target.contender), figures.get(target.peer)
        return all(own and getattr(own, target.figure, True) for own in both)

    return [
        target for target in _all_for(name) if is_measured(target) and target.is_missed(figures)
    ]
