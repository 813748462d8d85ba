"""A lowering rule for each primitive that has labels.

A rule takes the thread, the node, and the row's share of each operand. It returns the row's share
of the result, or a list of such shares.
"""

from jax_cwise._compiler.loops.lowering.rules import (
    elementwise,
    flags,
    indexing,
    moves,
    random,
    sums,
)

RULES = elementwise.RULES | flags.RULES | indexing.RULES | moves.RULES | random.RULES | sums.RULES
