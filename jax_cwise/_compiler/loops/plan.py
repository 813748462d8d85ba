"""All that is decided about a loop's kernel. It is the parameter `plan` of a `loop_p` node."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_cwise._compiler.ir.graph import Graph, Node
from jax_cwise._compiler.ir.setting import Axes
from jax_cwise._compiler.kernel.target import Built

# A row's failure is 0, or its check's number times the second of these, plus its message's number.
FAILURE, MESSAGES_OF_A_CHECK = np.dtype("i4"), 2**16


class Result(NamedTuple):
    split: Axes  # How the kernel's array lies on the mesh.
    dtype: np.dtype  # In the kernel, where a partial sum may be wider than its result.
    summed_axes: int  # The kernel's array has this many more axes, with a part from each row.
    is_rechecked: bool  # Whether the fallback runs if this sum is not finite.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LoopPlan:
    """The kernel takes the `shard_numbers`, and then the first of the node's operands."""

    kernel: Built
    shard_numbers: Sequence[tuple[np.ndarray, Axes]]
    operands: Sequence[Axes]
    results: Sequence[Result]
    scratch_arrays: int  # The kernel has this many further results before all others.
    has_checks: bool  # Whether the kernel has a further, first result with each row's failure.
    raisers: Mapping[int, Callable[..., Any]]  # By the checks' numbers, if no check needs XLA.
    # What XLA runs if any other check or a recheck fails. Its inputs are the last of the node's
    # operands, and its outputs replace the node's results at the positions in `replaceable`.
    fallback: Graph[Node] | None
    replaceable: Sequence[int]
    # For `explain`.
    loop: Node
    is_a_region: bool
    grid: tuple[int, ...]
    team_size: int
    cluster_size: int
    spilled_arrays: int
    state: int  # The numbers that a row carries.
    registers: int
    replaced: int  # The launches that XLA would have spent.
    microseconds: float
    gain: float
