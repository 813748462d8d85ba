"""Removes the nodes that unpack a graph's arguments and pack its results.

The leaves are then arguments and results like any others, and are planned as such. Afterwards,
`memory/packs.py` points the kernels at their places.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from jax_cwise._compiler.cuda.scalars import has_a_c_type
from jax_cwise._compiler.ir.graph import Value
from jax_cwise._compiler.ir.setting import Argument, AutoSharding, Reuse
from jax_cwise._compiler.leaves.codegen.call import Pack, Place
from jax_cwise._compiler.leaves.work import Member, Packs, Work, WorkGraph
from jax_cwise._core import cost
from jax_cwise._ops.pack import Slots, pack_p, unpack_p


def expose_leaves(graph: WorkGraph) -> WorkGraph:
    sources, sinks = _sources(graph), _sinks(graph)
    layouts = [*(slots for _, slots in sources), *(x.eqn.params["slots"] for x in sinks.values())]
    if graph.setting.on_unknown_mesh or all(len(x.members) <= cost.FEW_COPIES for x in layouts):
        return graph
    starts: dict[Pack, Value | None] = {}
    ends: dict[Value, Pack] = {}
    unpacked: list[Member] = []
    packed: list[Member] = []

    def add(vector: Value, start: Value | None, unpacking: list[Work], sink: Work | None) -> None:
        pack = Pack(len(starts), vector.aval.dtype, vector.aval.size, is_written=sink is not None)
        starts[pack] = start
        for node in unpacking:
            unpacked.extend(_members(node, node.outputs, node.eqn.outvars, pack))
        if sink is not None:
            ends[vector] = pack
            packed.extend(_members(sink, sink.inputs, sink.eqn.invars, pack))

    for position, sink in sinks.items():
        # A result starts as the argument that it replaces, so a leaf that it keeps costs nothing.
        (vector,), slots, replaced = sink.outputs, sink.eqn.params["slots"], graph.setting.replaced
        alike = [
            x for x, layout in sources if layout == slots and x.aval.dtype == vector.aval.dtype
        ]
        donated = graph.inputs[replaced[position]] if position in replaced else None
        start = donated if donated in alike else next(iter(alike), None)
        add(vector, start, sources.pop((start, slots)) if start else [], sink)
    for (start, _), unpacking in sources.items():
        add(start, start, unpacking, None)
    return _with_members(graph, Packs(starts, ends, unpacked, packed))


def _sources(graph: WorkGraph) -> dict[tuple[Value, Slots], list[Work]]:
    found, arguments = collections.defaultdict(list), set(graph.inputs)
    for node in graph.nodes:
        vector = node.inputs[0] if node.eqn.primitive is unpack_p else None
        if vector and vector in arguments and has_a_c_type(vector.aval):
            found[vector, node.eqn.params["slots"]].append(node)
    return found


def _sinks(graph: WorkGraph) -> dict[int, Work]:
    """Returns the nodes that pack results, by the positions of those results."""
    read = {x for node in graph.nodes for x in node.inputs}
    return {
        position: graph.makers[x]
        for position, x in enumerate(graph.outputs)
        if x in graph.makers and graph.makers[x].eqn.primitive is pack_p and has_a_c_type(x.aval)
        if x not in read and graph.outputs.count(x) == 1
    }


def _members(node: Work, values: list[Value], atoms: Sequence[Any], pack: Pack) -> list[Member]:
    slots = node.eqn.params["slots"].members
    wanted = node.eqn.params.get("wanted", range(len(slots)))
    return [
        Member(x, atom.aval, Place(pack, slots[i].offset), node)
        for x, atom, i in zip(values, atoms, wanted, strict=True)
    ]


def _with_members(graph: WorkGraph, packs: Packs) -> WorkGraph:
    def argument(member: Member) -> Argument:
        reuse = Reuse.YES if member.place.pack.is_written else Reuse.NO
        return Argument("", reuse, AutoSharding(((),) * member.aval.ndim, is_certain=True))

    gone = {member.node for member in (*packs.unpacked, *packs.packed)}
    positions = {x.place: i for i, x in enumerate(packs.unpacked, len(graph.inputs))}
    replaced = {
        result: positions[x.place]
        for result, x in enumerate(packs.packed, len(graph.outputs))
        if x.place in positions
    }
    setting = graph.setting._replace(
        arguments=[*graph.setting.arguments, *map(argument, packs.unpacked)],
        replaced={**graph.setting.replaced, **replaced},
    )
    return dataclasses.replace(
        graph,
        inputs=graph.inputs + [x.value for x in packs.unpacked],
        nodes=[node for node in graph.nodes if node not in gone],
        outputs=graph.outputs + [x.value for x in packs.packed],
        setting=setting,
        packs=packs,
    )
