"""Makes a `scan` carry a large packed vector, where a step unpacks it before and packs it after.

Unpacked, the leaves would be a second copy of the state. But each iteration now copies the leaves
that XLA reads, so this is only done for a vector that is too large to hold twice.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from jax_cwise._compiler.ir import faults
from jax_cwise._compiler.ir.graph import Graph, Node, Value
from jax_cwise._compiler.ir.inline import inline
from jax_cwise._compiler.ir.refusal import Refusals
from jax_cwise._compiler.ir.setting import Setting
from jax_cwise._core import compat, cost, precision
from jax_cwise._ops.pack import pack, pack_p, unpack, unpack_p


class _RoundTrip(NamedTuple):
    unpacking: Node
    scan: Node
    packing: Node
    carries: Mapping[int, int]  # For each leaf that the scan changes, its place in the carry.


def carry_large_packs(
    graph: Graph[Node], refusals: Refusals, setting: Setting
) -> tuple[Graph[Node], Refusals]:
    refusals = dict(refusals)
    while setting.is_unsharded and (trip := next(_round_trips(graph), None)):
        graph, scan = _carried(trip, graph)
        if refusal := refusals.pop(trip.scan.bodies[0].graph, None):
            refusals[scan.bodies[0].graph] = refusal
    return graph, refusals


def _round_trips(graph: Graph[Node]) -> Iterator[_RoundTrip]:
    def large(primitive: Any) -> list[Node]:
        candidates = (x for x in graph.nodes if x.eqn.primitive is primitive)
        return [x for x in candidates if _bytes_in(x.outputs) > cost.MOST_HELD_BYTES]

    for packing in large(pack_p):
        scan = next((x for x in graph.makers_of(packing.inputs) if x.name == "scan"), None)
        if scan and scan.bodies:
            yield from filter(None, (_round_trip(x, scan, packing) for x in large(unpack_p)))


def _bytes_in(values: list[Value]) -> int:
    return sum(cost.bytes_of(x.aval) for x in values)


def _round_trip(unpacking: Node, scan: Node, packing: Node) -> _RoundTrip | None:
    """Returns the trip if each leaf goes back to its place, through the carry or unchanged."""
    is_whole = len(unpacking.outputs) == len(packing.inputs)
    if not is_whole or unpacking.eqn.params["slots"] != packing.eqn.params["slots"]:
        return None
    constants, count = compat.scan_counts(scan.eqn.params)
    places = {(scan.inputs[constants + k], scan.outputs[k]): k for k in range(count)}
    pairs = enumerate(zip(unpacking.outputs, packing.inputs, strict=True))
    changed = {leaf: (old, new) for leaf, (old, new) in pairs if old is not new}
    if not all(pair in places for pair in changed.values()):
        return None
    return _RoundTrip(unpacking, scan, packing, {i: places[x] for i, x in changed.items()})


def _carried(trip: _RoundTrip, graph: Graph[Node]) -> tuple[Graph[Node], Node]:
    """Returns the graph with a scan that carries the vector, and that scan."""
    unpacking, scan, packing, carries = trip
    read = {x for node in graph.nodes if node is not packing for x in node.inputs}
    read.update(graph.outputs)
    wanted = tuple(leaf for leaf in carries if packing.inputs[leaf] in read)
    inputs = [*unpacking.inputs, *scan.inputs]
    others = [x for k, x in enumerate(scan.outputs) if k not in carries.values()]
    outputs = [*packing.outputs, *(packing.inputs[leaf] for leaf in wanted), *others]

    avals = [x.aval for x in (*unpacking.eqn.invars, *scan.eqn.invars)]
    with (
        scan.eqn.ctx.manager,
        precision.enough_for(precision.dtypes_in(scan.bodies[0].jaxpr.jaxpr)),
    ):
        new = inline(jax.make_jaxpr(lambda *args: _scan(trip, wanted, *args))(*avals))
    renamed = dict(faults.substitution(new.inputs, inputs))
    results = [renamed.get(x, x) for x in new.outputs]
    renamed |= faults.substitution(outputs, results)

    nodes: list[Node] = []
    for node in graph.nodes:
        replacing = [dataclasses.replace(x, origin=scan.origin) for x in new.nodes if node is scan]
        for x in replacing or [node] * (node is not packing):
            nodes.append(dataclasses.replace(x, inputs=[renamed.get(y, y) for y in x.inputs]))
    graph = Graph(graph.inputs, nodes, [renamed.get(x, x) for x in graph.outputs])
    return graph.without_dead_nodes(), next(x for x in new.nodes if x.name == "scan")


def _scan(trip: _RoundTrip, wanted: tuple[int, ...], vector: Array, *operands: Array) -> Any:
    """Returns the new vector, the `wanted` leaves from it, and the scan's other results."""
    params, slots = trip.scan.eqn.params, trip.packing.eqn.params["slots"]
    constants, count = compat.scan_counts(params)
    loose = [k for k in range(count) if k not in trip.carries.values()]
    frozen = {x: leaf for leaf, x in enumerate(trip.unpacking.outputs) if leaf not in trip.carries}

    def step(carry: Any, items: Any) -> Any:
        leaves = unpack(carry[0], slots)
        given = zip(trip.scan.inputs[:constants], operands, strict=False)
        fixed = [leaves[frozen[x]] if x in frozen else operand for x, operand in given]
        state = {k: leaves[leaf] for leaf, k in trip.carries.items()}
        state |= zip(loose, carry[1], strict=True)
        results = jaxpr_as_fun(params["jaxpr"])(*fixed, *map(state.get, range(count)), *items)
        for leaf, k in trip.carries.items():
            leaves[leaf] = results[k]
        return (pack(leaves, slots), [results[k] for k in loose]), results[count:]

    (vector, lasts), stacked = lax.scan(
        step,
        (vector, [operands[constants + k] for k in loose]),
        operands[constants + count :],
        **{name: params[name] for name in ("length", "reverse", "unroll")},
    )
    leaves = unpack_p.bind(vector, slots=slots, wanted=wanted) if wanted else []
    return [vector, *leaves, *lasts, *stacked]
