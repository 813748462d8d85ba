"""Which of this package's ops keep their kernels. The rest become their jnp definitions."""

from jax_cwise._compiler.cuda.scalars import has_a_c_type
from jax_cwise._compiler.ir.graph import Graph, Node, Value
from jax_cwise._compiler.ir.setting import Setting
from jax_cwise._compiler.leaves.simplify import classify
from jax_cwise._compiler.leaves.work import Kind
from jax_cwise._compiler.reasons import Reason
from jax_cwise._core import columns, sharding
from jax_cwise._core.op import Op


def why_it_keeps_its_kernel(node: Node) -> Reason | None:
    """Returns the reason, which `joining` may overrule, or None if the op is to be expanded."""
    op, params = Op.of(node.eqn.primitive), node.eqn.params
    assert op is not None
    avals: list[sharding.Aval] = [atom.aval for atom in node.eqn.invars]
    chosen = op.implementation_for(params["implementation"], avals, params["counts"])
    is_forced = chosen is not None or params.get("reuse") is not None
    if chosen == "xla" or (not is_forced and max(params["counts"]) == 1):
        return None
    suits_regions = not params.get("kept") and all(
        len({aval.shape for aval in leaf} - {()}) <= 1 and all(map(has_a_c_type, leaf))
        for leaf in columns.leaves(columns.split(avals, params["counts"]))
    )
    could_join = suits_regions and not is_forced
    return Reason.OWN_KERNEL_AS_IT_IS_ALONE if could_join else Reason.OWN_KERNEL


def joining(graph: Graph[Node], setting: Setting) -> set[Node]:
    """Returns the tree ops that pass arrays to or from other work that regions could do."""
    ops = {node for node in graph.nodes if Op.of(node.eqn.primitive)}
    # On Auto axes a tree op has no kernel of its own, but a generated one may know the sharding.
    if not ops or setting.implementation == "xla" or setting.has_auto_axes:
        return ops

    def is_fusible(node: Node) -> bool:
        if node in ops:
            return why_it_keeps_its_kernel(node) is not Reason.OWN_KERNEL
        return classify.of(node, {}, setting.is_unsharded).kind in (Kind.MAP, Kind.REDUCE, Kind.PUT)

    sources: dict[Value, Node] = {}  # For arrays, the fusible work that made their elements.
    found = set()
    for node in graph.without_dead_nodes().nodes:
        before = {sources[x] for x in node.inputs if x in sources}
        if classify.changes_no_value(node) or (setting.is_unsharded and classify.is_a_view(node)):
            sources |= dict(zip(node.outputs, before, strict=False))
        elif is_fusible(node):
            sources |= {x: node for x in node.outputs if not x.is_scalar}
            found |= {node, *before} & ops if before else set()
    return found
