"""Lets kernels read and write packed leaves where they lie.

What XLA needs is copied out first, in one launch, and what it computes is copied in last.

Only our kernels touch a vector that is written, and each hands it on to the next. So XLA runs them
in our order, and has no reason to copy it.
"""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from jax_cwise._compiler.ir.graph import Value
from jax_cwise._compiler.leaves.codegen.call import Place
from jax_cwise._compiler.leaves.codegen.program import LeafProgram
from jax_cwise._compiler.leaves.shard import Placement
from jax_cwise._compiler.leaves.stages import KernelStage, Region, Stage, Use, Uses, kernels_in
from jax_cwise._compiler.leaves.work import Member, Read, WorkGraph
from jax_cwise._core import cost


def connect(graph: WorkGraph, placement: Placement, stages: list[Stage], uses: Uses) -> list[Stage]:
    """Returns the stages with places in their regions, and with kernels that copy in and out."""
    if not graph.packs.starts:
        return stages
    places = {x.value: x.place for x in graph.packs.unpacked}
    changed = [x for x in graph.packs.packed if places.get(x.value) != x.place]
    only_casting = (x for x in kernels_in(stages) if _only_casts_arguments(x, graph))
    casts = next(only_casting, KernelStage([], []))
    hoisted = [_with_places(region, places, {}) for region in casts.work]

    need_a_buffer, in_shards = set(graph.results), set[Value]()
    writers: dict[Value, Use] = {}
    for number, stage in enumerate(stages):
        for work in stage.work:
            if not isinstance(work, Region) or placement.is_split(work.leaf):
                need_a_buffer.update(work.inputs)
                in_shards.update(work.inputs if isinstance(work, Region) else ())
                continue
            need_a_buffer.update(work.other_inputs)
            whole = (x for x in work.outputs if x not in work.updated and stage is not casts)
            writers |= dict.fromkeys(whole, Use(number, work))

    stores = collections.Counter(x.value for x in changed)
    copied_out = [x for x in graph.packs.unpacked if x.value in need_a_buffer or x.value in stores]
    writer_at = {x.place: writers[x.value] for x in changed if x.value in writers}
    for x, _, place, _ in copied_out:
        # Kernels read the original if they can, so that the copy dies when XLA has done with it.
        is_in_time = place not in writer_at or uses.may_overwrite(x, writer_at[place])
        if x in stores or x in in_shards or not is_in_time:
            del places[x]
    olds = collections.defaultdict(list)
    for x, place in places.items():
        olds[place].append(x)

    def is_written_in_place(member: Member) -> bool:
        new = member.value
        if new not in writers or new in need_a_buffer or stores[new] > 1 or member.is_uniform:
            return False
        return all(uses.may_overwrite(old, writers[new]) for old in olds[member.place])

    written = {x.value: x.place for x in changed if is_written_in_place(x)}
    places |= written

    def with_places(stage: Stage) -> Stage:
        if not isinstance(stage, KernelStage):
            return stage
        return stage._replace(work=[_with_places(x, places, written) for x in stage.work])

    first = _kernels([*map(_copy_out, copied_out), *hoisted])
    last = _kernels([_copy_in(x) for x in changed if x.value not in written])
    return [*first, *(with_places(stage) for stage in stages if stage is not casts), *last]


def _only_casts_arguments(kernel: KernelStage, graph: WorkGraph) -> bool:
    """Returns whether the kernel can share the first launch, where it overwrites nothing."""
    return all(
        [node.name for node in region.nodes] == ["convert_element_type"]
        and not region.other_inputs  # The number of a slab would not be there yet.
        and not graph.makers_of(region.arrays)
        for region in kernel.work
    )


def _with_places(
    region: Region, read: Mapping[Value, Place], written: Mapping[Value, Place]
) -> Region:
    return dataclasses.replace(
        region,
        read_at={k: read[x] for k, x in enumerate(region.arrays) if x in read},
        written_at={k: written[x] for k, x in enumerate(region.outputs) if x in written},
    )


def _copy_out(member: Member) -> Region:
    x, program = member.value, LeafProgram.copying(member.aval.dtype)
    copy = program, [member.node], Value(member.aval), [Read(x)]
    return Region(*copy, [], [x], read_at={0: member.place})


def _copy_in(member: Member) -> Region:
    region = dataclasses.replace(_copy_out(member), read_at={}, written_at={0: member.place})
    if not member.value.is_scalar:
        return region
    fill = LeafProgram.filling(member.aval.dtype)
    return dataclasses.replace(region, program=fill, reads=[], scalars=[member.value])


def _kernels(regions: Sequence[Region]) -> Iterator[KernelStage]:
    for batch in cost.for_each_call(regions):
        yield KernelStage(list(batch), [1] * len(batch))
