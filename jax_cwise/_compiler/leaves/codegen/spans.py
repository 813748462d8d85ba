"""Joins leaves that lie end to end in their packs, so that a table does not grow with them.

The host copies the table at each launch. A span ends at a gap, which must not get a NaN.
"""

from jax_cwise._compiler.ir.primitives import draw_p
from jax_cwise._compiler.leaves.codegen.call import Leaf, Place, Twins


def join(twins: Twins) -> list[Leaf | None]:
    """Returns each leaf grown to the span that it starts, or None if it continues a span."""
    leaves: list[Leaf | None] = list(twins.leaves)
    draws = any(step.primitive is draw_p for step in twins.program.steps)
    if draws or twins.per_leaf or (twins.program.totals and not twins.unfinished):
        return leaves  # The kernel must tell them apart.

    inside = [(i, leaf) for i, leaf in enumerate(twins.leaves) if _lies_in_packs(twins, leaf)]
    spans: dict[tuple[Place, ...], tuple[int, Leaf]] = {}  # By where they end.
    for position, leaf in sorted(inside, key=lambda pair: _places(pair[1], 0)):
        first, span = position, leaf
        if earlier := spans.pop(_places(leaf, 0), None):
            first, span = earlier[0], earlier[1]._replace(shape=(earlier[1].size + leaf.size,))
            leaves[position] = None
        leaves[first] = span
        spans[_places(span, span.size)] = first, span
    return leaves


def _lies_in_packs(twins: Twins, leaf: Leaf) -> bool:
    """Returns whether the leaf has only whole arrays, all of which lie in packs."""
    is_flat = leaf.kept is None and not leaf.slabs and all(x is None for x in leaf.patterns)
    arrays = len(twins.program.arrays) + len(twins.program.outputs)
    return is_flat and len(leaf.read_at) + len(leaf.written_at) == arrays


def _places(leaf: Leaf, element: int) -> tuple[Place, ...]:
    """Returns where each of the leaf's arrays and outputs has this element."""
    starts = (side[k] for side in (leaf.read_at, leaf.written_at) for k in sorted(side))
    return tuple(Place(pack, offset + element) for pack, offset in starts)
