"""Goes through the imported graph once, and adds to the work graph what stands for each node."""

import functools
from collections.abc import Callable, Hashable, Sequence, Set
from typing import Any

from jax.extend.source_info_util import SourceInfo
from jax.sharding import PartitionSpec

from jax_cwise._compiler.ir import faults
from jax_cwise._compiler.ir.graph import Graph, Jaxpr, Node, Value, identity_of, literal, types_in
from jax_cwise._compiler.ir.inline import inline, within
from jax_cwise._compiler.ir.numbering import Numbering
from jax_cwise._compiler.ir.setting import Setting
from jax_cwise._compiler.leaves.simplify import classify, own_ops, rewrites
from jax_cwise._compiler.leaves.simplify.classify import Classification
from jax_cwise._compiler.leaves.work import Kind, Work, WorkGraph
from jax_cwise._compiler.reasons import Reason
from jax_cwise._core import compat
from jax_cwise._core.op import Op
from jax_cwise._core.sharding import Aval
from jax_cwise._ops import pack


def work_graph(imported: Graph[Node], setting: Setting) -> WorkGraph:
    """Builds the graph. If the setting `is_unsharded`, reshapes vanish and `accesses` apply."""
    builder = _WorkBuilder(setting, imported.inputs)
    outputs = builder.add_all(imported, imported.inputs, None, own_ops.joining(imported, setting))
    graph = WorkGraph(imported.inputs, builder.nodes, outputs, setting, builder.changes_nodes)
    return graph.without_dead_nodes()


class _WorkBuilder:
    def __init__(self, setting: Setting, arguments: Sequence[Value]) -> None:
        self.nodes: list[Work] = []
        self.changes_nodes = False
        self._setting = setting
        self._makers: dict[Value, Work] = {}
        self._numbering = Numbering[Work]()
        self._shapes_of_arguments = {x.shape for x in arguments}
        self._totals: dict[Value, Value] = {}  # For the results of `_as_a_leaf`, their scalars.

    def add_all(
        self,
        graph: Graph[Node],
        args: Sequence[Value],
        call: SourceInfo | None,
        joining: Set[Node] | None = None,
    ) -> list[Value]:
        """Adds a graph's nodes, and expands the tree ops in `joining`: by default, all of them."""
        env = faults.substitution(graph.inputs, args)
        for node in graph.nodes:
            eqn = classify.without_redundant_sharding(node.eqn)
            inputs = [env.get(x, x) for x in node.inputs]  # A constant stands for itself.
            renamed = Node(eqn, inputs, node.outputs, within(call, node.origin), node.bodies)
            results = self._add(renamed, joining is None or node in joining)
            env |= faults.substitution(node.outputs, results)
        return [env.get(x, x) for x in graph.outputs]

    def _add(self, node: Node, is_joining: bool) -> list[Value]:
        is_unsharded = self._setting.is_unsharded
        if node.eqn.primitive is pack.unpack_p:
            self._shapes_of_arguments.update(x.shape for x in node.eqn.params["slots"].members)
        if is_unsharded and (leaf := self._as_a_leaf(node)) is not None:
            return [leaf]
        if classify.changes_no_value(node) or (is_unsharded and classify.is_a_view(node)):
            return node.inputs
        if (results := self._rewrite(node)) is not None:
            return results

        inputs = [self._totals.get(x, x) for x in node.inputs]
        if (scalars := classify.stacked_scalars(node, inputs, self._makers)) is not None:
            return self._append(node, scalars, Classification(Kind.STACK))
        if (op := Op.of(node.eqn.primitive)) is None:
            return self._append(node, node.inputs, classify.of(node, self._makers, is_unsharded))
        reason = own_ops.why_it_keeps_its_kernel(node)
        if reason is None or (reason is Reason.OWN_KERNEL_AS_IT_IS_ALONE and is_joining):
            return self._expand(op.definition, node)
        return self._append(node, node.inputs, Classification(Kind.OTHER, reason))

    def _append(self, node: Node, inputs: list[Value], found: Classification) -> list[Value]:
        is_scalar = found.kind is Kind.SCALAR
        outputs = [Value(_scalar(x.aval) if is_scalar else x.aval) for x in node.outputs]
        parts = node.eqn, inputs, outputs, node.origin, node.bodies
        work = Work(*parts, position=len(self.nodes), **found._asdict())
        # Every leaf tends to repeat the same scalar arithmetic. And if two copies of some work
        # went to a kernel and to XLA, they might round differently.
        may_repeat = work.kind in (Kind.SCALAR, Kind.MAP, Kind.REDUCE)
        earlier = self._numbering.first_like(work, _operands_of(work), work) if may_repeat else work
        if earlier is not work:
            return earlier.outputs
        self.nodes.append(work)
        self._makers |= dict.fromkeys(outputs, work)
        return outputs

    def _add_jaxpr(self, jaxpr: Jaxpr, args: Sequence[Value], node: Node) -> list[Value]:
        return self.add_all(inline(jaxpr, self._setting.implementation), args, node.origin)

    def _expand(self, define: Callable[..., Jaxpr], node: Node) -> list[Value]:
        self.changes_nodes = True
        with node.eqn.ctx.manager:
            definition = define(*(var.aval for var in node.eqn.invars), **node.eqn.params)
        return self._add_jaxpr(definition, node.inputs, node)

    def _rewrite(self, node: Node) -> list[Value] | None:
        primitive = node.eqn.primitive
        if primitive in (pack.pack_p, pack.unpack_p) and self._setting.implementation == "xla":
            return self._expand(functools.partial(pack.definition, primitive), node)
        if compat.is_annotated(node.eqn):
            return None
        if rewrites.is_a_sum_of_products(node):
            return self._add_jaxpr(rewrites.dot_as_a_sum(node.eqn), node.inputs, node)
        if node.name != "cond" or not node.bodies or not rewrites.branches_agree(node.eqn):
            return None
        branches, (index, *operands) = [body.graph for body in node.bodies], node.inputs
        predicate = rewrites.predicate_of(index, self._makers)
        if (known := literal(predicate or index)) is not None and 0 <= known < len(branches):
            taken = branches[int(known)]
            if not any(x.bodies for x in taken.nodes):  # Loops are planned in the body they are in.
                return self.add_all(taken, operands, node.origin)
        if predicate is None or not self._selects(node):
            return None
        both = [x for branch in branches for x in self.add_all(branch, operands, node.origin)]
        return self._add_jaxpr(rewrites.selection(node.eqn), [predicate, *both], node)

    def _selects(self, cond: Node) -> bool:
        if rewrites.runs_both_branches(cond):
            return True
        setting = self._setting
        may_choose = setting.in_a_loop and setting.is_unsharded and setting.implementation != "xla"
        is_chosen = may_choose and rewrites.only_picks_small_arrays(cond)
        self.changes_nodes |= is_chosen
        return is_chosen

    def _as_a_leaf(self, node: Node) -> Value | None:
        """Returns the gradient of a one-element leaf as an array, like the other gradients.

        JAX computes it as a scalar, and work on that would be no twin of the work on the others.
        """
        total = classify.total_made_an_array(node, self._makers)
        if total is None or node.outputs[0].shape not in self._shapes_of_arguments:
            return None
        if total.inputs[0].aval.size == 1:
            return total.inputs[0]
        reshaped = Node(total.eqn, total.inputs, node.outputs, total.origin)
        found = Classification(Kind.REDUCE, None, total.reads, ())
        (leaf,) = self._append(reshaped, total.inputs, found)
        self._totals[leaf] = node.inputs[0]
        return leaf


def _operands_of(node: Work) -> Hashable:
    """Returns a key for the node's operands, and for how it reads them."""
    result = types_in(node.eqn)[-1]
    # With reshapes gone, the same inputs may be broadcast or reduced in other ways, or further.
    extent: Any = None if node.kind is Kind.SCALAR else result.size
    layout = extent, node.kept, *(read.pattern for read in node.reads)
    operands = map(identity_of, node.inputs)
    return result.manual_axis_type, layout, *operands


def _scalar(aval: Aval) -> Aval:
    return aval.update(shape=(), sharding=aval.sharding.update(spec=PartitionSpec()))
