"""From a jaxpr to a graph."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal
from jax.extend.source_info_util import SourceInfo
from jax.sharding import PartitionSpec

from jax_cwise._core import compat
from jax_cwise._core.arguments import Implementation
from jax_cwise._core.op import Op
from jax_cwise._core.sharding import Aval
from jax_cwise._fuse.planner import faults, kinds, primitives, rewrites
from jax_cwise._fuse.planner.graph import (
    Graph,
    Jaxpr,
    Kind,
    Node,
    Value,
    fuse_p,
    identity_of,
    literal,
    types_in,
)
from jax_cwise._ops import pack

_COULD_JOIN = "keeps its own kernel, with no elementwise work beside it"


def flatten(
    jaxpr: Jaxpr,
    implementation: Implementation = None,
    *,
    expand_trees: bool = False,
    is_unsharded: bool = False,
) -> Graph:
    """The part of a jaxpr that its effects and results need.

    Our ops become the equations of their jnp definitions. A tree op keeps its own kernel,
    unless it adjoins other elementwise work or `expand_trees`. A fused function inside is inlined,
    unless it asks for another `implementation`. If the jaxpr `is_unsharded`, reshapes vanish, and
    regions can have `accesses` of every kind.
    """
    graph = _Builder(implementation, is_unsharded, lambda _: expand_trees).build(jaxpr)
    if expand_trees or not (joining := _joining(graph)):
        return graph
    return _Builder(implementation, is_unsharded, lambda eqn: id(eqn) in joining).build(jaxpr)


_judged: weakref.WeakKeyDictionary[Jaxpr, dict[Implementation, bool]] = weakref.WeakKeyDictionary()


def _is_cheap(branch: Jaxpr, implementation: Implementation) -> bool:
    """Each `cond` round a branch asks again, so in a nest the answer has to be remembered."""
    answers = _judged.setdefault(branch, {})
    if implementation not in answers:
        answers[implementation] = rewrites.is_cheap(flatten(branch, implementation))
    return answers[implementation]


def _joining(graph: Graph) -> set[int]:
    """The ids of the tree ops' equations that pass arrays to or from other fusible work."""

    def is_fusible(node: Node | None) -> bool:
        return node is not None and (node.reason == _COULD_JOIN or node.in_a_region)

    return {
        id(end.eqn)
        for node in filter(is_fusible, graph.nodes)
        for value in node.inputs
        if not value.is_scalar and value.node and is_fusible(value.node)
        for end in (node, value.node)
        if end.reason == _COULD_JOIN
    }


class _Builder:
    def __init__(
        self,
        implementation: Implementation,
        is_unsharded: bool,
        expands: Callable[[JaxprEqn], bool],
    ) -> None:
        """`expands` chooses among the tree ops that regions could do."""
        self.nodes: list[Node] = []
        self._implementation = implementation
        self._is_unsharded = is_unsharded
        self._expands = expands
        self._has_expanded_ops = False
        self._earlier: dict[Any, Node] = {}
        self._shapes_of_arguments: set[Any] = set()
        self._totals: dict[Value, Value] = {}  # For the results of `_as_a_leaf`, their scalars.

    def build(self, jaxpr: Jaxpr) -> Graph:
        inputs = [Value(aval) for aval in jaxpr.in_avals]
        self._shapes_of_arguments = {x.shape for x in inputs}
        outputs = self._inline(jaxpr, inputs, None)
        live, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if node.eqn.effects or not live.isdisjoint(node.outputs):
                live.update(node.inputs)
                nodes.append(node)
        return Graph(inputs, nodes[::-1], outputs, self._has_expanded_ops)

    def _inline(self, closed: Jaxpr, args: Sequence[Value], call: SourceInfo | None) -> list[Value]:
        jaxpr = closed.jaxpr
        env: dict[Any, Value] = {}

        def substitute(variables: Sequence[Any], values: Sequence[Value]) -> None:
            for variable, value in zip(variables, values, strict=True):
                faults.check_substitution(value, variable.aval)
                env[variable] = value

        substitute(jaxpr.invars, args)
        for var, constant in zip(jaxpr.constvars, closed.consts, strict=True):
            env[var] = Value(var.aval, constant=constant)

        def read(atom: Any) -> Value:
            return Value(atom.aval, constant=atom.val) if isinstance(atom, Literal) else env[atom]

        for eqn in jaxpr.eqns:
            own = eqn.source_info
            origin = (
                own if call is None else call.replace(name_stack=call.name_stack + own.name_stack)
            )
            substitute(eqn.outvars, self._add(eqn, list(map(read, eqn.invars)), origin))
        return list(map(read, jaxpr.outvars))

    def _expand(
        self, define: Callable[..., Jaxpr], eqn: JaxprEqn, inputs: list[Value], origin: SourceInfo
    ) -> list[Value]:
        self._has_expanded_ops = True
        with eqn.ctx.manager:
            definition = define(*(var.aval for var in eqn.invars), **eqn.params)
        return self._inline(definition, inputs, origin)

    def _rewrite(
        self, eqn: JaxprEqn, inputs: list[Value], origin: SourceInfo
    ) -> list[Value] | None:
        name = "" if compat.is_annotated(eqn) else primitives.name_of(eqn.primitive)
        if name == "dot_general" and (summed := rewrites.dot_as_a_sum(eqn)):
            return self._inline(summed, inputs, origin)
        if eqn.primitive in (pack.pack_p, pack.unpack_p) and self._implementation == "xla":
            define = functools.partial(pack.definition, eqn.primitive)
            return self._expand(define, eqn, inputs, origin)
        if name != "cond" or not rewrites.branches_agree(eqn):
            return None
        branches, (index, *operands) = eqn.params["branches"], inputs
        predicate = rewrites.predicate_of(index)
        if (known := literal(predicate or index)) is not None and 0 <= known < len(branches):
            return self._inline(branches[int(known)], operands, origin)
        if predicate is None or len(branches) != 2:
            return None
        runs_both = all(_is_cheap(branch, self._implementation) for branch in branches)
        if not runs_both or (select := rewrites.selection(eqn)) is None:
            return None
        both = [x for branch in branches for x in self._inline(branch, operands, origin)]
        return self._inline(select, [predicate, *both], origin)

    def _as_a_leaf(self, eqn: JaxprEqn, inputs: list[Value]) -> Value | None:
        """The gradient of a leaf of one element, as an array like the other leaves' gradients.

        JAX computes it as a scalar, and work on that would be no twin of the work on the others.
        """
        total = kinds.total_made_an_array(eqn, inputs) if self._is_unsharded else None
        aval: Aval = eqn.outvars[0].aval if total else None
        if total is None or aval.shape not in self._shapes_of_arguments:
            return None
        if total.inputs[0].aval.size == 1:
            return total.inputs[0]
        node = dataclasses.replace(total, position=len(self.nodes), kept=())
        node.outputs = [Value(aval, node)]
        self.nodes.append(node)
        self._totals[node.outputs[0]] = inputs[0]
        return node.outputs[0]

    def _add(self, eqn: JaxprEqn, inputs: list[Value], origin: SourceInfo) -> list[Value]:
        if (callee := _callee(eqn, self._implementation)) is not None:
            if primitives.name_of(eqn.primitive) == "jit":
                origin = origin.replace(
                    name_stack=origin.name_stack.extend(f"jit({eqn.params['name']})")
                )
            return self._inline(callee, inputs, origin)
        if eqn.primitive is pack.unpack_p:
            self._shapes_of_arguments.update(x.shape for x in eqn.params["slots"].members)
        eqn = kinds.without_idle_sharding(eqn)
        if (leaf := self._as_a_leaf(eqn, inputs)) is not None:
            return [leaf]
        if kinds.changes_no_value(eqn, inputs) or (self._is_unsharded and kinds.is_a_view(eqn)):
            return inputs
        if (results := self._rewrite(eqn, inputs, origin)) is not None:
            return results

        if (op := Op.of(eqn.primitive)) is None:
            found = kinds.of(eqn, inputs, self._is_unsharded)
        else:
            avals, counts = [atom.aval for atom in eqn.invars], eqn.params["counts"]
            chosen = op.implementation_for(eqn.params["implementation"], avals, counts)
            unforced = chosen is None and eqn.params.get("reuse") is None
            if chosen == "xla" or (unforced and max(counts) == 1):
                return self._expand(op.definition, eqn, inputs, origin)
            could_join = unforced and kinds.suits_regions(eqn)
            if could_join and self._expands(eqn):
                return self._expand(op.definition, eqn, inputs, origin)
            found = kinds.Sorted(Kind.OTHER, _COULD_JOIN if could_join else "keeps its own kernel")
        scalars = kinds.stacked_scalars(eqn, [self._totals.get(x, x) for x in inputs])
        if scalars is not None:
            found, inputs = kinds.Sorted(Kind.STACK), scalars
        node = Node(
            eqn=eqn, inputs=inputs, position=len(self.nodes), origin=origin, **found._asdict()
        )
        kind = node.kind
        # Every leaf tends to repeat the same scalar arithmetic. And if two copies of some work
        # went to a kernel and to XLA, they might round differently.
        may_repeat = kind in (Kind.SCALAR, Kind.MAP, Kind.REDUCE)
        if may_repeat and (earlier := self._earlier.setdefault(_recipe(node), node)) is not node:
            return earlier.outputs
        avals = [var.aval for var in eqn.outvars]
        node.outputs = [Value(_scalar(a) if kind is Kind.SCALAR else a, node) for a in avals]
        self.nodes.append(node)
        return node.outputs


def _recipe(node: Node) -> Hashable:
    """Nodes with equal recipes compute the same."""
    eqn, result = node.eqn, types_in(node.eqn)[-1]
    operands = map(identity_of, node.inputs)
    # With reshapes gone, the same inputs may be broadcast or reduced in other ways, or further.
    extent = None if node.kind is Kind.SCALAR else result.size
    layout = extent, node.kept, *(read.pattern for read in node.reads)
    return eqn.primitive, result.manual_axis_type, layout, *eqn.params.items(), *operands


def _callee(eqn: JaxprEqn, implementation: Implementation) -> Jaxpr | None:
    """The body of a call that means nothing more than its body, once derivatives are taken."""
    params = eqn.params
    if compat.is_annotated(eqn):
        return None
    if eqn.primitive is fuse_p:
        return params["call_jaxpr"] if params["implementation"] in (None, implementation) else None
    match primitives.name_of(eqn.primitive):
        case "custom_jvp_call" | "custom_vjp_call" | "closed_call":
            return params["call_jaxpr"]
        case "jit":
            shardings = (*params["in_shardings"], *params["out_shardings"])
            constrained = any(isinstance(s, jax.sharding.Sharding) for s in shardings)
            laid_out = any((*params["in_layouts"], *params["out_layouts"]))
            return None if constrained or laid_out else params["jaxpr"]
    return None


def _scalar(aval: Aval) -> Aval:
    return aval.update(shape=(), sharding=aval.sharding.update(spec=PartitionSpec()))
