"""Why work stays with XLA. `frontend/wording.py` has a sentence for each reason."""

import enum


class Reason(enum.Enum):
    # No kernel could do the equation.
    EFFECT = enum.auto()
    ANNOTATED = enum.auto()
    SEVERAL_RESULTS = enum.auto()
    DTYPE = enum.auto()
    EMPTY = enum.auto()
    UNREDUCED = enum.auto()
    UNKNOWN_PRIMITIVE = enum.auto()
    UNKNOWN_REDUCTION = enum.auto()
    MIXED_SHARDINGS = enum.auto()
    BROADCAST = enum.auto()
    AXES = enum.auto()
    # It is one of this package's ops.
    OWN_KERNEL = enum.auto()
    OWN_KERNEL_AS_IT_IS_ALONE = enum.auto()
    # No kernel could do the region.
    UNKNOWN_SHARDING = enum.auto()
    UNEVEN_SHARDS = enum.auto()
    SHARDED_BITS = enum.auto()
    TOO_MANY_OPERANDS = enum.auto()
    # A kernel would not pay.
    SCALAR_ARITHMETIC = enum.auto()
    NO_TWIN = enum.auto()
    TOO_FEW_LEAVES = enum.auto()
    TOO_MUCH_MEMORY = enum.auto()
    FUSED_WITH_READERS = enum.auto()
    FUSED_WITH_SOURCES = enum.auto()
    ACCUMULATES = enum.auto()
    NOT_IN_A_LOOP = enum.auto()
    XLA_WAS_ASKED_FOR = enum.auto()
