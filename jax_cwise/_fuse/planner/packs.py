"""Lets kernels read and write packed leaves where they lie.

`open_up` takes off a graph's edges the nodes that unpack its arguments and pack its results. The
leaves are then arguments and results like any others, and are planned as such. Afterwards `connect`
points the kernels at their places. What XLA needs is copied out first, in one launch, and what it
computes is copied in last.

Only our kernels touch a vector that is written, and each hands it on to the next. So XLA runs them
in our order, and has no reason to copy it.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_cwise._core import cost
from jax_cwise._core.sharding import Aval
from jax_cwise._fuse.codegen import expressions
from jax_cwise._fuse.codegen.call import Pack, Place
from jax_cwise._fuse.codegen.program import Program
from jax_cwise._fuse.planner.graph import Graph, Node, Read, Value
from jax_cwise._fuse.planner.placement import Placement
from jax_cwise._fuse.planner.regions import Region
from jax_cwise._fuse.planner.setting import Argument, Reuse, Setting, Spread
from jax_cwise._fuse.planner.stages import Kernel, Stage, work_of
from jax_cwise._ops.pack import Slots, pack_p, unpack_p


class Member(NamedTuple):
    """A leaf in a vector, with the node that unpacks or packs it."""

    value: Value
    aval: Aval
    place: Place
    node: Node

    @property
    def is_uniform(self) -> bool:
        """Whether a scalar stands for it, which then has to be copied to every element."""
        return self.value.aval.size != self.aval.size


@dataclasses.dataclass
class Packs:
    starts: dict[Pack, Value | None]  # The argument that each vector is at first, or else zeros.
    ends: dict[Pack, Value]  # The result that a written one becomes.
    unpacked: list[Member]
    packed: list[Member]


def open_up(graph: Graph, setting: Setting) -> tuple[Graph, Setting, Packs]:
    """The graph's new arguments and results come after its own."""
    sources, sinks = _sources(graph, setting), _sinks(graph, setting)
    packs = Packs({}, {}, [], [])
    layouts = [*(slots for _, slots in sources), *(x.eqn.params["slots"] for x in sinks.values())]
    if all(len(slots.members) <= cost.FEW_COPIES for slots in layouts):
        return graph, setting, packs

    def add(vector: Aval, start: Value | None, unpacking: list[Node], sink: Node | None) -> None:
        pack = Pack(len(packs.starts), vector.dtype, vector.size, is_written=sink is not None)
        packs.starts[pack] = start
        for node in unpacking:
            packs.unpacked += _members(node, node.outputs, node.eqn.outvars, pack)
        if sink is not None:
            packs.ends[pack] = sink.outputs[0]
            packs.packed += _members(sink, sink.inputs, sink.eqn.invars, pack)

    for position, sink in sinks.items():
        # A result starts as the argument that it replaces, so a leaf that it keeps costs nothing.
        vector, slots = sink.outputs[0].aval, sink.eqn.params["slots"]
        alike = [x for x, own in sources if own == slots and x.aval.dtype == vector.dtype]
        donated = graph.inputs[setting.replaced[position]] if position in setting.replaced else None
        start = donated if donated in alike else next(iter(alike), None)
        add(vector, start, sources.pop((start, slots)) if start else [], sink)
    for (start, _), unpacking in sources.items():
        add(start.aval, start, unpacking, None)
    return *_with_members(graph, setting, packs), packs


def _can_open(vector: Aval, setting: Setting) -> bool:
    return vector.dtype in expressions.C_TYPES and not setting.on_unknown_mesh


def _sources(graph: Graph, setting: Setting) -> dict[tuple[Value, Slots], list[Node]]:
    found, arguments = collections.defaultdict(list), set(graph.inputs)
    for node in graph.nodes:
        vector = node.inputs[0] if node.eqn.primitive is unpack_p else None
        if vector and vector in arguments and _can_open(vector.aval, setting):
            found[vector, node.eqn.params["slots"]].append(node)
    return found


def _sinks(graph: Graph, setting: Setting) -> dict[int, Node]:
    """By their positions among the results."""
    read = {x for node in graph.nodes for x in node.inputs}
    return {
        position: x.node
        for position, x in enumerate(graph.outputs)
        if x.node and x.node.eqn.primitive is pack_p and _can_open(x.aval, setting)
        if x not in read and graph.outputs.count(x) == 1
    }


def _members(node: Node, values: list[Value], atoms: Sequence[Aval], pack: Pack) -> list[Member]:
    slots = node.eqn.params["slots"].members
    wanted = node.eqn.params.get("wanted", range(len(slots)))
    return [
        Member(x, atom.aval, Place(pack, slots[i].offset), node)
        for x, atom, i in zip(values, atoms, wanted, strict=True)
    ]


def _with_members(graph: Graph, setting: Setting, packs: Packs) -> tuple[Graph, Setting]:
    def argument(member: Member) -> Argument:
        reuse = Reuse.YES if member.place.pack.is_written else Reuse.NO
        return Argument("", reuse, Spread(((),) * member.aval.ndim, is_certain=True))

    for x in (*(member.value for member in packs.unpacked), *packs.ends.values()):
        x.node = None
    gone = {member.node for member in packs.unpacked + packs.packed}
    positions = {x.place: i for i, x in enumerate(packs.unpacked, len(graph.inputs))}
    replaced = {
        result: positions[x.place]
        for result, x in enumerate(packs.packed, len(graph.outputs))
        if x.place in positions
    }
    opened = dataclasses.replace(
        graph,
        inputs=graph.inputs + [x.value for x in packs.unpacked],
        nodes=[node for node in graph.nodes if node not in gone],
        outputs=graph.outputs + [x.value for x in packs.packed],
        in_packs=frozenset(x.value for x in packs.unpacked + packs.packed),
    )
    arguments = [*setting.arguments, *map(argument, packs.unpacked)]
    return opened, setting._replace(arguments=arguments, replaced={**setting.replaced, **replaced})


def connect(stages: list[Stage], graph: Graph, packs: Packs, placement: Placement) -> list[Stage]:
    """Gives the kernels' regions their places, and adds the kernels that copy."""
    if not packs.starts:
        return stages
    places = {x.value: x.place for x in packs.unpacked}
    changed = [x for x in packs.packed if places.get(x.value) != x.place]
    own_results = graph.outputs[: len(graph.outputs) - len(packs.packed)]
    uses = _Uses(stages, placement, own_results)

    moved = {x.value for x in changed}
    copied_out = [x for x in packs.unpacked if x.value in uses.need_a_buffer or x.value in moved]
    kernels = [stage for stage in stages if isinstance(stage, Kernel)]
    casts = next(filter(_only_casts_arguments, kernels), Kernel([], []))
    _point_at(places, casts.regions)
    for member in copied_out:
        del places[member.value]

    stores = collections.Counter(x.value for x in changed)
    olds = collections.defaultdict(list)
    for x, place in places.items():
        olds[place].append(x)
    copied_in, hoisted = [], set(casts.regions)
    for member in changed:
        region = uses.writer_in_place(member.value, olds[member.place])
        if region is None or region in hoisted or stores[member.value] > 1 or member.is_uniform:
            copied_in.append(member)
        else:
            region.written_at[region.outputs.index(member.value)] = member.place
            places[member.value] = member.place
    _point_at(places, [region for kernel in kernels for region in kernel.regions])

    first = _kernels([*map(_copy_out, copied_out), *casts.regions])
    last = _kernels(list(map(_copy_in, copied_in)))
    return [*first, *(stage for stage in stages if stage is not casts), *last]


class _Uses:
    """Who reads and writes each value, and in which stage."""

    def __init__(self, stages: Sequence[Stage], placement: Placement, results: list[Value]) -> None:
        self.need_a_buffer = set(results)
        self._readers: dict[Value, list[tuple[int, Region, Read]]] = collections.defaultdict(list)
        self._writers: dict[Value, tuple[int, Region]] = {}
        for number, stage in enumerate(stages):
            for work in work_of(stage):
                if not isinstance(work, Region) or any(placement.axes_of_region(work) or ()):
                    self.need_a_buffer.update(work.inputs)
                    continue
                self.need_a_buffer.update(work.inputs[len(work.reads) :])
                for read in work.reads:
                    self._readers[read.source].append((number, work, read))
                whole = (x for x in work.outputs if not (x.node and x.node.destination))
                self._writers.update(dict.fromkeys(whole, (number, work)))

    def writer_in_place(self, new: Value, olds: Sequence[Value]) -> Region | None:
        """The region that computes `new`, if nothing needs the old values once it has run."""
        if new not in self._writers or new in self.need_a_buffer:
            return None
        stage, region = self._writers[new]
        is_safe = (
            number < stage or (reader is region and read.is_whole)
            for old in olds
            for number, reader, read in self._readers[old]
        )
        return region if all(is_safe) else None


def _only_casts_arguments(stage: Kernel) -> bool:
    """Such a kernel can share the first launch, though it may then overwrite nothing."""
    return all(
        [node.name for node in region.nodes] == ["convert_element_type"]
        and region.inputs == region.arrays  # The number of a row would not be there yet.
        and region.arrays[0].node is None
        for region in stage.regions
    )


def _point_at(places: dict[Value, Place], regions: Sequence[Region]) -> None:
    for region in regions:
        region.read_at.update({k: places[x] for k, x in enumerate(region.arrays) if x in places})


def _copy(member: Member) -> Region:
    x, program = member.value, Program.copying(member.aval.dtype)
    return Region(program, [member.node], Value(member.aval), [Read(x)], [], [x])


def _copy_out(member: Member) -> Region:
    return dataclasses.replace(_copy(member), read_at={0: member.place})


def _copy_in(member: Member) -> Region:
    region = dataclasses.replace(_copy(member), written_at={0: member.place})
    if not member.value.is_scalar:
        return region
    fill = Program.filling(member.aval.dtype)
    return dataclasses.replace(region, program=fill, reads=[], scalars=[member.value])


def _kernels(regions: list[Region]) -> Iterator[Kernel]:
    for own in cost.for_each_call(regions):
        yield Kernel(list(own), [1] * len(own))
