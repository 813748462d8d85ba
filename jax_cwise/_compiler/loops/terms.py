"""Follows steps with symbols. Values with equal terms are equal, whatever the loop is given."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.core import Tracer

from jax_cwise._compiler.ir.graph import Node, Value, identity_of
from jax_cwise._compiler.loops import expand, rules
from jax_cwise._compiler.loops.arrays import View
from jax_cwise._compiler.loops.nest import Choice, Loop, Step
from jax_cwise._compiler.loops.rules import indexing, moves

FALSE, TRUE = ((np.dtype(bool), np.bool_(x).tobytes()) for x in (False, True))
_WRAP_AN_INDEX = {"lt", "add", "select_n"}
_PLAIN_WRITES = {"scatter", "dynamic_update_slice"}
# Two equal results of these may lie along different axes, of which a row knows nothing.
_MAKE_AN_AXIS = {"iota", "random_bits", "random_split"}
_CHANGE_NO_NUMBER = {"sharding", "out_sharding", "weak_type"}


class Term(NamedTuple):
    source: Hashable  # An array that is given or computed, or the bits of a literal.
    view: tuple[int | None, ...]  # For each axis, that of the source. None is a repeated one.

    def viewed(self, view: View) -> "Term":
        return Term(self.source, tuple(i if i is None else self.view[i] for i in view))


@dataclasses.dataclass
class Terms:
    known: dict[Value, Term] = dataclasses.field(default_factory=dict)
    # Sources of flags that are taken to be all `TRUE` or all `FALSE`.
    assumed: Mapping[Hashable, Hashable] = dataclasses.field(default_factory=dict)
    # Every copy shares these, so that the same work has the same source in all of them.
    _sources: dict[Hashable, object] = dataclasses.field(default_factory=dict)
    _recipes: dict[Hashable, tuple[Node, list[Term]]] = dataclasses.field(default_factory=dict)
    _indices: dict[Hashable, Term] = dataclasses.field(default_factory=dict)

    def of(self, value: Value) -> Term:
        term = self.known.get(value) or _whole(_source_of_what_is_given(value), value)
        flag = self.assumed.get(term.source)
        return term if flag is None else Term(flag, (None,) * len(term.view))

    def given(self, terms: Mapping[Value, Term]) -> "Terms":
        return dataclasses.replace(self, known={**self.known, **terms})

    def assuming(self, flags: Term, flag: Hashable) -> "Terms":
        return dataclasses.replace(self.given({}), assumed={**self.assumed, flags.source: flag})

    def run(self, steps: Iterable[Step]) -> "Terms":
        for step in steps:
            if isinstance(step, Loop):
                found = self._after_a_loop(step)
            elif isinstance(step, Choice):
                found = self._after_a_choice(step)
            else:
                found = self._after_a_node(step)
            self.known |= {x: found.get(x) or _whole(object(), x) for x in step.outputs}
        return self

    def _after_a_loop(self, loop: Loop) -> dict[Value, Term]:
        """Only a carry that never changes is known. Knowing one may show that another is such."""
        steady: dict[Value, Term] = {}
        while True:
            inner = self.given(steady).run(loop.body)
            same = [x for x in loop.carries if inner.of(x.next) == inner.of(x.current)]
            if not (more := [x for x in same if x.current not in steady]):
                return {x.last: steady[x.current] for x in loop.carries if x.current in steady}
            steady |= {x.current: self.of(x.first) for x in more}

    def _after_a_choice(self, choice: Choice) -> dict[Value, Term]:
        results = [list(map(self.run(x.steps).of, x.results)) for x in choice.branches]
        by_output = zip(choice.outputs, *results, strict=True)
        return {x: terms[0] for x, *terms in by_output if len(set(terms)) == 1}

    def _after_a_node(self, node: Node) -> dict[Value, Term]:
        operands = list(map(self.of, node.inputs))
        if expand.changes_nothing(node):
            return dict(zip(node.outputs, operands, strict=False))
        if rules.objection_to(node) or node.name in _MAKE_AN_AXIS:
            return {}
        if (view := moves.view_by(node)) is not None:
            return {node.outputs[0]: operands[0].viewed(view)}
        if node.rule.is_elementwise:
            return {node.outputs[0]: self._elementwise(node, operands)}
        if node.name in _PLAIN_WRITES and self._writes_back_what_is_there(node, operands):
            return {node.outputs[0]: operands[0]}
        shapes = (x.shape for x in node.inputs)
        source = self._source_of(node, *operands, *shapes)
        self._recipes[source, 0] = node, operands
        return {x: _whole((source, i), x) for i, x in enumerate(node.outputs)}

    def _source_of(self, node: Node, *operands: Hashable) -> object:
        params = (x for x in node.eqn.params.items() if x[0] not in _CHANGE_NO_NUMBER)
        return self._sources.setdefault((node.name, frozenset(params), *operands), object())

    def _elementwise(self, node: Node, given: Sequence[Term]) -> Term:
        """The source has only the axes along which an operand varies."""
        rank = len(node.outputs[0].shape)
        operands = [Term(source, view or (None,) * rank) for source, view in given]
        if (plain := _without_logic(node, operands)) is not None:
            return plain
        varying = [i for i in range(rank) if any(x.view[i] is not None for x in operands)]

        def recipe(own: Iterable[Term]) -> list[Term]:
            return [term.viewed(varying) for term in own]

        source, as_indices = (
            self._source_of(node, *recipe(operands)),
            recipe(map(self._index, operands)),
        )
        dtypes = [x.aval.dtype for x in node.inputs + node.outputs]
        if node.name == "convert_element_type" and dtypes == [np.int64, np.int32]:
            self._indices[source] = as_indices[0]
        elif node.name in _WRAP_AN_INDEX:
            self._indices[source] = Term(
                self._source_of(node, "index", *as_indices), tuple(range(len(varying)))
            )
        return Term(source, tuple(varying.index(i) if i in varying else None for i in range(rank)))

    def _index(self, term: Term) -> Term:
        """Ignores widths, since a read narrows an index before it wraps it, and a write after."""
        match term.source:
            case (np.dtype(kind="i") as dtype, bytes(bits)):
                return Term(np.frombuffer(bits, dtype).item(), term.view)
        if (index := self._indices.get(term.source)) is None:
            return term
        return index.viewed(term.view)

    def _writes_back_what_is_there(self, write: Node, operands: Sequence[Term]) -> bool:
        new = operands[2 if write.name == "scatter" else 1]
        read, read_from = self._recipes.get(new.source, (None, []))
        if read is None or read.name not in indexing.READS or operands[0] != read_from[0]:
            return False
        if indexing.fills(read) and not indexing.fills(write):
            return False
        written, found = self._reach_of(write, operands), self._reach_of(read, read_from)
        axes = [None if i is None else found.axes[i] for i in new.view]
        return written == found._replace(axes=axes)

    def _reach_of(self, node: Node, operands: Sequence[Term]) -> "_Reach":
        table = node.inputs[0].shape
        if node.name.startswith("dynamic"):
            sizes = shape = (
                node.inputs[1] if node.name in indexing.UPDATES else node.outputs[0]
            ).shape
            starts: dict[int, Hashable] = {
                axis: (self._index(x).source, frozenset())
                for axis, x in enumerate(operands[-len(table) :])
            }
            axes: Sequence[Hashable] = range(len(table))
        else:
            windows = indexing.Windows.of(node)
            sizes, shape = tuple(windows.sizes), indexing.all_windows_of(node).shape
            along, axes = windows.axes(node)
            components = map(self._index, self._components_of(operands[1], node.inputs[1]))
            starts = {
                axis: (
                    x.source,
                    frozenset(p for p in zip(along, x.view, strict=False) if p[1] is not None),
                )
                for axis, x in zip(windows.indexed, components, strict=True)
            }
        return _Reach(
            sizes,
            {axis: start for axis, start in starts.items() if sizes[axis] < table[axis]},
            [None if size == 1 else axis for axis, size in zip(axes, shape, strict=True)],
        )

    def _components_of(self, indices: Term, value: Value) -> list[Term]:
        """What lies along the last axis."""
        count = value.shape[-1]
        maker, parts = self._recipes.get(indices.source, (None, []))
        if maker and maker.name == "concatenate" and indices == _whole(indices.source, value):
            is_along_it = maker.eqn.params["dimension"] == len(value.shape) - 1
            if is_along_it and len(parts) == count and maker.outputs[0].shape == value.shape:
                return parts
        return [indices] if count == 1 else [Term(object(), ()) for _ in range(count)]


class _Reach(NamedTuple):
    """The elements of a table that a read or a write touches."""

    sizes: Sequence[int]
    starts: Mapping[int, Hashable]
    axes: Sequence[Hashable]  # What each axis of the array of those elements runs along.


def _source_of_what_is_given(value: Value) -> Hashable:
    """Libraries close over the same scalar many times, as arrays of JAX's."""
    is_known = isinstance(value.constant, jax.Array) and not isinstance(value.constant, Tracer)
    if is_known and value.is_scalar and isinstance(value.aval.dtype, np.dtype):
        return identity_of(Value(value.aval, np.asarray(value.constant)))
    return identity_of(value)


def _whole(source: Hashable, value: Value) -> Term:
    return Term(source, tuple(None if size == 1 else i for i, size in enumerate(value.shape)))


def _without_logic(node: Node, operands: Sequence[Term]) -> Term | None:
    """The result, where flags that are known decide it."""
    first, last = operands[0], operands[-1]
    match node.name:
        case "select_n" if first.source in (FALSE, TRUE):
            return operands[1 + (first.source == TRUE)]
        case "select_n" if len(set(operands[1:])) == 1:
            return last
        case "not" if first.source in (FALSE, TRUE):
            return first._replace(source=FALSE if first.source == TRUE else TRUE)
        case "and" | "or":
            deciding, neutral = (FALSE, TRUE) if node.name == "and" else (TRUE, FALSE)
            for one, other in (first, last), (last, first):
                if one.source in (deciding, neutral):
                    return one if one.source == deciding else other
    return None
