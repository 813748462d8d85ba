"""What is decided about a loop: a kernel, or the reason why it stays with XLA."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import Primitive

from jax_cwise._compiler.cuda.launch import Kernel
from jax_cwise._compiler.ir.graph import Graph, Node
from jax_cwise._compiler.ir.setting import Axes

# It stands in a graph for a loop that has a kernel. Its parameter `plan` is a `LoopPlan`.
loop_p = Primitive("cwise_loop")
loop_p.multiple_results = True

REGION = "row work"  # The label of the body of a scan that `regions.py` has made.


class Result(NamedTuple):
    split: Axes  # That of the kernel's array.
    summed_axes: int  # That array has these after the result's own, with a part from each row.
    is_rechecked: bool  # Whether the fallback runs if this sum is not finite.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LoopPlan:
    """The kernel takes the `shard_numbers`, and then the node's operands."""

    kernel: Kernel
    shard_numbers: Sequence[tuple[np.ndarray, Axes]]
    operands: Sequence[Axes]
    results: Sequence[Result]
    has_checks: bool  # Whether the kernel's first result says which rows failed one.
    # What XLA runs if a check or a recheck fails. Its inputs are the last of the node's operands,
    # and its outputs are some of the node's results.
    fallback: Graph[Node] | None
    replaceable: Sequence[int]  # The positions of those results.
    # For `explain`.
    loop: Node
    rows: tuple[int, ...]
    team: int
    state: int  # The numbers that a row carries.
    registers: int
    replaced: int  # The launches that XLA would have spent.
    microseconds: float

    @property
    def is_a_region(self) -> bool:
        return self.loop.bodies[0].label == REGION


class Obstacle(enum.Enum):
    """`frontend/wording.py` has the words."""

    EFFECT = enum.auto()
    ANNOTATED = enum.auto()
    UNKNOWN_PRIMITIVE = enum.auto()
    UNKNOWN_PARAMETER = enum.auto()
    DTYPE = enum.auto()
    GENERATOR = enum.auto()
    EMPTY = enum.auto()
    SYMBOLIC_SHAPE = enum.auto()
    MIXES_ROWS = enum.auto()
    TOO_LONG = enum.auto()
    TOO_LARGE = enum.auto()
    TOO_MUCH_MEMORY = enum.auto()
    CHECKS_ON_A_MESH = enum.auto()
    TOO_MANY_PARTS = enum.auto()
    UNKNOWN_SHARDING = enum.auto()
    SPLITS_A_ROW = enum.auto()
    NO_GAIN = enum.auto()
    NO_FALLBACK = enum.auto()
    TIME_LIMIT = enum.auto()
    UNKNOWN_VOTE = enum.auto()
    FAULT = enum.auto()


@dataclasses.dataclass
class Refusal(Exception):
    """Any pass may raise it."""

    obstacle: Obstacle
    node: Node | None = None  # The equation to blame, if there is one.
    detail: object = None
