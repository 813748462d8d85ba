"""Deals a *wide* array out to a team in a counted loop, since it is too long to write out.

The team covers the array's last axes at once, and moves along the others. So neighbouring threads
have neighbouring elements, and an index is the loop's counters plus digits of the lane.
"""

import math
from collections.abc import Callable, Sequence

from jax_cwise._compiler.kernel.builder import Builder
from jax_cwise._compiler.kernel.language import LANE, Index, Offset, Scalar
from jax_cwise._compiler.loops.lowering import lanes

# It takes an index, predicates that all hold unless that element is another's, and the totals.
Visit = Callable[[Sequence[Index], Sequence[Scalar], Sequence[Scalar]], list[Scalar]]


def sweep(
    builder: Builder,
    member: Scalar,
    shape: Sequence[int],
    visit: Visit,
    totals: Sequence[Scalar] = (),
    combiner: str | None = None,
) -> list[Scalar]:
    """Visits each element once, with `member.bound` threads. No visit may read another's store."""
    if not shape:
        return sweep(builder, member, (1,), lambda _, *rest: visit((), *rest), totals, combiner)
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= member.bound)
    length, rest = shape[axis], shape[axis + 1 :]
    chunk = min(member.bound // math.prod(rest), length)
    (item,) = lanes.rounds(builder, member, chunk * math.prod(rest))
    along, *inner = lanes.unravel(builder, item, (chunk, *rest))

    def visit_a_chunk(index: Sequence[Index], totals: Sequence[Scalar]) -> list[Scalar]:
        start, is_mine = Offset().plus(index[-1], chunk), [*item.has_an_item]
        if length % chunk:  # The last chunk moves back to stay in range.
            due = builder.scalar_of(start, LANE)
            start = Offset().plus(builder.apply("limit_index", due, bound=length - chunk + 1))
            beyond = builder.scalar_of(start.plus(along).plus(due, -1), LANE)
            is_mine.append(builder.is_below(beyond, chunk))
        return visit([*index[:-1], start.plus(along), *inner], is_mine, totals)

    counts = *shape[:axis], math.ceil(length / chunk)
    return builder.nested_loops(counts, visit_a_chunk, totals, is_parallel=True, combiner=combiner)
