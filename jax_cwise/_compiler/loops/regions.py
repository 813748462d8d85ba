"""Work on rows that is in no loop of its own, such as an environment's step between two networks.

Such a *region* is dressed as a scan of one step, which the passes for loops then take.
"""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from jax import lax

from jax_cwise._compiler.ir.graph import Body, Graph, Node, Value, node_like, reachable
from jax_cwise._compiler.loops import expand, nest, rules
from jax_cwise._compiler.loops.plan import REGION, Refusal
from jax_cwise._compiler.loops.rules import indexing, random, sums
from jax_cwise._core import cost

_FEWEST_ROWS = 16


def find_regions(graph: Graph[Node], in_a_loop: bool) -> Iterator[list[Node]]:
    """None has a path that leaves it and comes back."""
    taken: set[Node] = set()
    if in_a_loop and sum(map(_takes_a_launch, graph.nodes)) >= cost.LEAST_LAUNCHES_OF_A_REGION:
        for region in _stretches_of_row_work(graph):
            launches = sum(map(_takes_a_launch, region))
            if launches >= cost.LEAST_LAUNCHES_OF_A_REGION and any(
                map(_has_a_key_for_each_row, region)
            ):
                taken.update(region)
                yield region
    if any(x.name == "random_gamma" for x in graph.nodes):  # XLA turns each into two loops.
        live = graph.without_dead_nodes().nodes
        yield from ([x] for x in live if x.name == "random_gamma" and x not in taken)


def as_a_scan(
    region: Sequence[Node], graph: Graph[Node], replaced: Mapping[int, int]
) -> tuple[Node, Graph[Node]]:
    """The scan, and the graph with it in the region's place."""
    inside, made = set(region), {x for node in region for x in node.outputs}
    others = [x for x in graph.nodes if x not in inside]
    operands = [
        x for x in dict.fromkeys(x for node in region for x in node.inputs) if x not in made
    ]
    read = {*graph.outputs, *(x for node in others for x in node.inputs)}
    results = [x for node in region for x in node.outputs if x in read]
    # As a carry, a result can take the buffer of the state that it replaces, which saves a copy.
    olds = {graph.outputs[result]: graph.inputs[argument] for result, argument in replaced.items()}
    carried = {x: operands.index(olds[x]) for x in results if olds.get(x) in operands}
    streams = {x: Value(x.aval.update(shape=(1, *x.shape))) for x in results if x not in carried}

    # A carry's result is a value of its own inside the scan.
    inner = {x: Value(x.aval) for x in carried}
    nodes = [
        dataclasses.replace(x, inputs=_renamed(x.inputs, inner), outputs=_renamed(x.outputs, inner))
        for x in region
    ]
    near, step = region[-1], Graph(operands, nodes, [*inner.values(), *streams])
    scan = node_like(near, lax.scan_p, operands, [*carried, *streams.values()], length=1)
    scan = dataclasses.replace(
        scan, bodies=[Body(REGION, None, step, 0, dict(enumerate(carried.values())))]
    )
    squeezes = [
        node_like(near, lax.squeeze_p, [whole], [x], dimensions=(0,))
        for x, whole in streams.items()
    ]

    needs_it, earlier, later = set(made), list[Node](), list[Node]()
    for node in others:
        if needs_it.isdisjoint(node.inputs) and not (later and node.eqn.effects):
            earlier.append(node)
        else:
            later.append(node)
            needs_it.update(node.outputs)
    return scan, dataclasses.replace(graph, nodes=[*earlier, scan, *squeezes, *later])


def _renamed(values: Sequence[Value], names: Mapping[Value, Value]) -> list[Value]:
    return [names.get(x, x) for x in values]


def _has_a_key_for_each_row(node: Node) -> bool:
    """That tells environments from the leaves of a model, which have a planner of their own."""
    return node.name in random.HASHING and node.inputs[0].aval.size >= _FEWEST_ROWS


def _takes_a_launch(node: Node) -> bool:
    """XLA seldom merges these with what reads them."""
    return node.name in random.HASHING or node.name in sums.RULES


def _stretches_of_row_work(graph: Graph[Node]) -> Iterator[list[Node]]:
    """Each node goes as late as it can, which brings the draws for a reset to the step."""
    sizes = (n for node in graph.nodes for x in node.outputs for n in x.shape if isinstance(n, int))
    counts = collections.Counter(n for n in sizes if n >= _FEWEST_ROWS)
    if not counts or any(node.eqn.effects for node in graph.nodes):
        return
    graph = graph.without_dead_nodes()
    rows = max(counts, key=counts.__getitem__)
    suited = {node for node in graph.nodes if _is_row_work(node, rows)}

    others_after = dict.fromkeys(graph.nodes, 0)  # The most on any path.
    for node in reversed(graph.nodes):
        for maker in graph.makers_of(node.inputs):
            others_after[maker] = max(
                others_after[maker], others_after[node] + (node not in suited)
            )
    neighbours = collections.defaultdict(list)
    for node in suited:
        for maker in graph.makers_of(node.inputs):
            if maker in suited and others_after[maker] == others_after[node]:
                neighbours[node].append(maker)
                neighbours[maker].append(node)

    for node in graph.nodes:
        if node in suited:
            connected = set(reachable([node], neighbours.__getitem__))
            suited -= connected
            yield [x for x in graph.nodes if x in connected] if len(connected) > 1 else [node]


def _is_row_work(node: Node, rows: int) -> bool:
    def is_small(x: Value) -> bool:
        size, most = getattr(x.aval, "size", None), cost.MOST_ELEMENTS_IN_A_REGION
        return isinstance(size, int) and size <= most * (rows if rows in x.shape else 1)

    if not all(map(is_small, node.inputs[node.name in indexing.READS :] + node.outputs)):
        return False
    try:
        nodes = [x for step in expand.stand_in(node).steps for x in nest.nodes_in(step)]
    except Refusal:
        return False
    return not any(rules.objection_to(x) or _joins_rows(x, rows) for x in nodes)


def _joins_rows(node: Node, rows: int) -> bool:
    labels = rules.of(node).labels(node)
    kept = {label for own in labels.results for label in own} - {None}
    pairs = zip(node.inputs + node.outputs, (*labels.operands, *labels.results), strict=True)
    return any(
        size == rows and label not in kept
        for x, own in pairs
        for size, label in zip(x.shape, own, strict=True)
    )
