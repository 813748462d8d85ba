"""What a kernel costs and saves against XLA. Times are microseconds on an H100, in a CUDA graph."""

import math
from collections.abc import Sequence
from typing import Literal, TypeVar

import jax

from jax_cwise._core import columns
from jax_cwise._core.arguments import Implementation
from jax_cwise._core.sharding import Aval

T = TypeVar("T")

# A primitive's `implementation`. With None, an op on one array takes its kernel wherever it can.
# The tree ops exist for speed, so they turn None into "by cost".
Policy = Implementation | Literal["by cost"]

XLA_LAUNCH = 1.3
XLA_LAUNCH_IN_A_LOOP = 2.0  # The host makes these launches one by one.
OUR_LAUNCH = 2.3
BYTES_PER_MICROSECOND = 3e6
FLOPS_PER_MICROSECOND = 4e8
LAUNCHES_OF_A_PRODUCT = 3  # Or of a reduction of XLA's, with the elementwise work round it.
# XLA tunes its kernels for broadcasts and axes to the shape, so ours may take this much longer.
UNTUNED_SHARE = 0.1
# How often XLA reduces an array along some axes as it writes it, and so never reads it back.
REDUCED_AS_WRITTEN = 0.25
SHORT_PROGRAM = 300  # Equations. The GPU finishes so few before the host has launched them.
NEGLIGIBLE_HOST_TIME = 100  # Any call costs about half of this.
# The host spends about 5 on each buffer that a call replaces. On a CPU, one that it only reads
# costs about a third as much.
HOST_ARGUMENT, HOST_RESULT = 1.5, 3.5
# The temporary arrays that one call may keep alive together, where XLA would need one at a time.
MOST_HELD_BYTES = 64e6
# A packed leaf is copied out for XLA, in time and memory that must be worth a buffer. On a CPU, a
# buffer costs less and a copy more.
MOST_PACKED_BYTES, _MOST_PACKED_BYTES_ON_A_CPU = 1_000_000, 4096
# XLA copies this many arrays about as fast as a kernel would, and needs nothing compiled.
FEW_COPIES = 4
# XLA's compile time grows faster than the number of a call's results.
MOST_LEAVES = 500
# A reduction's two launches cost what about four of XLA's do, and in compiled programs XLA merges
# half or more of a small tree's launches into their neighbours.
LEAST_LEAVES = 12
# It also does a small leaf's work of several levels in one launch, and all their scalars in a few.
# So where XLA has most of the work, kernels on fewer alike leaves than this save nothing.
LEAST_TWINS = 8

# ---- XLA's graphs ----

TEST_ON_THE_HOST = 15  # XLA waits for each test of a `while_loop`, unless the loop is in a graph.
LAUNCHES_OF_A_GRAPH = 5  # XLA makes none of fewer.
LAUNCHES_ABREAST = 7  # The GPU gets through so many at once faster than the host launches them.
# A step gets a graph with branches if its GPU is this much busier than its host.
GPU_OVER_HOST_FOR_BRANCHES = 1.5
LEAST_PRODUCTS_TO_OVERLAP, SHORT_PRODUCT = 100, 8  # The time includes the work round one.
# Branches cannot share buffers. A program that then needs more of its device's pool does without.
SHARE_OF_MEMORY_WITH_BRANCHES = 0.02


def policy_of_a_tree_op(implementation: Implementation) -> Policy:
    return implementation or "by cost"


def tree_kernel_pays(op: str, operands: Sequence[Sequence[Aval]]) -> bool:
    """Whether a tree op's kernel is likely to beat its jnp definition, whatever is around it."""
    leaves = columns.leaves(operands)
    # That is how environments are reset. XLA selects in the launch that steps each leaf, and
    # computes the new state there too, so there is no launch to save.
    resets_rows = op == "select" and leaves[0][0].ndim > 0
    if len(leaves) >= LEAST_LEAVES and not resets_rows:
        return True
    # Otherwise the bytes must outweigh our launch, and one for each leaf that XLA cannot fuse.
    traffic = sum(max(map(round_trip, leaf)) for leaf in leaves)
    return traffic >= OUR_LAUNCH + XLA_LAUNCH * len(leaves)


def most_bytes_to_pack() -> int:
    return MOST_PACKED_BYTES if jax.default_backend() == "gpu" else _MOST_PACKED_BYTES_ON_A_CPU


def host_time_that_packing_saves(arguments: Sequence[Aval], results: Sequence[Aval]) -> float:
    def small_ones_in(avals: Sequence[Aval]) -> int:
        return sum(0 < bytes_of(aval) <= MOST_PACKED_BYTES for aval in avals)

    return HOST_ARGUMENT * small_ones_in(arguments) + HOST_RESULT * small_ones_in(results)


def round_trip(aval: Aval) -> float:
    """The time to write an array and read it back."""
    return 2 * bytes_of(aval) / BYTES_PER_MICROSECOND


def bytes_of(aval: Aval) -> int:
    """A symbolic size counts as small, and a token as nothing."""
    return aval.size * aval.dtype.itemsize if isinstance(getattr(aval, "size", None), int) else 0


def for_each_call(leaves: Sequence[T]) -> list[Sequence[T]]:
    """The leaves, in the fewest runs of about one length that XLA compiles quickly."""
    calls = math.ceil(len(leaves) / MOST_LEAVES)
    return [leaves[len(leaves) * i // calls : len(leaves) * (i + 1) // calls] for i in range(calls)]
