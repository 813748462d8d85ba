"""Symbolic execution of a nest. Values with equal terms are equal, whatever the loop is given.

A term is a value number, seen through any transposes and broadcasts. Known flags are folded, and a
write of what was just read from the same place leaves its array unchanged.
"""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.core import Tracer

from jax_cwise._compiler.ir.graph import Node, Value, identity_of
from jax_cwise._compiler.ir.numbering import Numbering
from jax_cwise._compiler.loops.nest import expand, labels, windows
from jax_cwise._compiler.loops.nest.labels import View
from jax_cwise._compiler.loops.nest.structure import Cond, Equation, Loop

FALSE, TRUE = ((np.dtype(bool), np.bool_(x).tobytes()) for x in (False, True))
_WRAP_AN_INDEX = {"lt", "add", "select_n"}
_PLAIN_WRITES = {"scatter", "dynamic_update_slice"}
# Two equal results of these may lie along different axes, of which a row knows nothing.
_MAKE_AN_AXIS = {"iota", "random_bits", "random_split"}
_CHANGE_NO_NUMBER = {"sharding", "out_sharding", "weak_type"}


class Term(NamedTuple):
    source: Hashable  # An array that is given or computed, or the bits of a literal.
    view: tuple[int | None, ...]  # For each axis, the source's axis, or None if it is repeated.

    def viewed(self, view: View) -> "Term":
        return Term(self.source, tuple(i if i is None else self.view[i] for i in view))


@dataclasses.dataclass
class Terms:
    known: dict[Value, Term] = dataclasses.field(default_factory=dict)
    # Sources of flags that are taken to be all `TRUE` or all `FALSE`.
    assumed: Mapping[Hashable, Hashable] = dataclasses.field(default_factory=dict)
    # Every copy shares these, so that the same work has the same source in all of them.
    _numbering: Numbering[object] = dataclasses.field(
        default_factory=lambda: Numbering(_CHANGE_NO_NUMBER)
    )
    _definitions: dict[Hashable, tuple[Node, list[Term]]] = dataclasses.field(default_factory=dict)
    _indices: dict[Hashable, Term] = dataclasses.field(default_factory=dict)

    def of(self, value: Value) -> Term:
        term = self.known.get(value) or _whole(_source_of_what_is_given(value), value)
        flag = self.assumed.get(term.source)
        return term if flag is None else Term(flag, (None,) * len(term.view))

    def given(self, terms: Mapping[Value, Term]) -> "Terms":
        return dataclasses.replace(self, known={**self.known, **terms})

    def assuming(self, flags: Term, flag: Hashable) -> "Terms":
        return dataclasses.replace(self.given({}), assumed={**self.assumed, flags.source: flag})

    def run(self, equations: Iterable[Equation]) -> "Terms":
        for equation in equations:
            if isinstance(equation, Loop):
                found = self._after_a_loop(equation)
            elif isinstance(equation, Cond):
                found = self._after_a_cond(equation)
            else:
                found = self._after_a_node(equation)
            self.known |= {x: found.get(x) or _whole(object(), x) for x in equation.outputs}
        return self

    def _after_a_loop(self, loop: Loop) -> dict[Value, Term]:
        """Returns the terms of the carries that never change. Knowing one may reveal another."""
        invariant: dict[Value, Term] = {}
        while True:
            inner = self.given(invariant).run(loop.body)
            same = [x for x in loop.carries if inner.of(x.next) == inner.of(x.current)]
            if not (more := [x for x in same if x.current not in invariant]):
                return {
                    x.last: invariant[x.current] for x in loop.carries if x.current in invariant
                }
            invariant |= {x.current: self.of(x.first) for x in more}

    def _after_a_cond(self, cond: Cond) -> dict[Value, Term]:
        results = [list(map(self.run(x.equations).of, x.results)) for x in cond.branches]
        by_output = zip(cond.outputs, *results, strict=True)
        return {x: terms[0] for x, *terms in by_output if len(set(terms)) == 1}

    def _after_a_node(self, node: Node) -> dict[Value, Term]:
        operands = list(map(self.of, node.inputs))
        if expand.is_an_identity(node):
            return dict(zip(node.outputs, operands, strict=False))
        if labels.objection_to(node) or node.name in _MAKE_AN_AXIS:
            return {}
        if (view := labels.view_by(node)) is not None:
            return {node.outputs[0]: operands[0].viewed(view)}
        if node.info.is_elementwise:
            return {node.outputs[0]: self._elementwise(node, operands)}
        if node.name in _PLAIN_WRITES and self._writes_back_what_is_there(node, operands):
            return {node.outputs[0]: operands[0]}
        shapes = (x.shape for x in node.inputs)
        source = self._source_of(node, *operands, *shapes)
        self._definitions[source, 0] = node, operands
        return {x: _whole((source, i), x) for i, x in enumerate(node.outputs)}

    def _source_of(self, node: Node, *operands: Hashable) -> object:
        return self._numbering.first_like(node, operands, object())

    def _elementwise(self, node: Node, given: Sequence[Term]) -> Term:
        """Returns a term whose source has only the axes along which some operand varies."""
        rank = len(node.outputs[0].shape)
        operands = [Term(source, view or (None,) * rank) for source, view in given]
        if (plain := _folded_logic(node, operands)) is not None:
            return plain
        varying = [i for i in range(rank) if any(x.view[i] is not None for x in operands)]

        def narrowed(terms: Iterable[Term]) -> list[Term]:
            return [term.viewed(varying) for term in terms]

        source = self._source_of(node, *narrowed(operands))
        as_indices = narrowed(map(self._index, operands))
        dtypes = [x.aval.dtype for x in node.inputs + node.outputs]
        if node.name == "convert_element_type" and dtypes == [np.int64, np.int32]:
            self._indices[source] = as_indices[0]
        elif node.name in _WRAP_AN_INDEX:
            along = tuple(range(len(varying)))
            self._indices[source] = Term(self._source_of(node, "index", *as_indices), along)
        return Term(source, tuple(varying.index(i) if i in varying else None for i in range(rank)))

    def _index(self, term: Term) -> Term:
        """Returns an index's term without its width. Reads narrow before wrapping, writes after."""
        match term.source:
            case (np.dtype(kind="i") as dtype, bytes(bits)):
                return Term(np.frombuffer(bits, dtype).item(), term.view)
        if (index := self._indices.get(term.source)) is None:
            return term
        return index.viewed(term.view)

    def _writes_back_what_is_there(self, write: Node, operands: Sequence[Term]) -> bool:
        new = operands[2 if write.name == "scatter" else 1]
        read, read_from = self._definitions.get(new.source, (None, []))
        if read is None or read.name not in windows.READS or operands[0] != read_from[0]:
            return False
        if windows.fills(read) and not windows.fills(write):
            return False
        written, found = self._footprint_of(write, operands), self._footprint_of(read, read_from)
        axes = [None if i is None else found.axes[i] for i in new.view]
        return written == found._replace(axes=axes)

    def _footprint_of(self, node: Node, operands: Sequence[Term]) -> "_Footprint":
        table = node.inputs[0].shape
        if node.name.startswith("dynamic"):
            window = node.inputs[1] if node.name in windows.UPDATES else node.outputs[0]
            sizes = shape = window.shape
            starts: dict[int, Hashable] = {
                axis: (self._index(x).source, frozenset())
                for axis, x in enumerate(operands[-len(table) :])
            }
            axes: Sequence[Hashable] = range(len(table))
        else:
            found = windows.Windows.of(node)
            sizes = tuple(found.sizes)
            shape = found.stack.shape
            along = found.index_axes
            axes = found.stack_axes
            components = map(self._index, self._components_of(operands[1], node.inputs[1]))
            starts = {
                axis: (
                    x.source,
                    frozenset(p for p in zip(along, x.view, strict=False) if p[1] is not None),
                )
                for axis, x in zip(found.indexed, components, strict=True)
            }
        return _Footprint(
            sizes,
            {axis: start for axis, start in starts.items() if sizes[axis] < table[axis]},
            [None if size == 1 else axis for axis, size in zip(axes, shape, strict=True)],
        )

    def _components_of(self, indices: Term, value: Value) -> list[Term]:
        """Returns the terms of an index array's components, which lie along its last axis."""
        count = value.shape[-1]
        maker, parts = self._definitions.get(indices.source, (None, []))
        if maker and maker.name == "concatenate" and indices == _whole(indices.source, value):
            is_along_it = maker.eqn.params["dimension"] == len(value.shape) - 1
            if is_along_it and len(parts) == count and maker.outputs[0].shape == value.shape:
                return parts
        return [indices] if count == 1 else [Term(object(), ()) for _ in range(count)]


class _Footprint(NamedTuple):
    """The elements of a table that a read or a write touches."""

    sizes: Sequence[int]
    starts: Mapping[int, Hashable]
    axes: Sequence[Hashable]  # What each axis of the array of those elements runs along.


def _source_of_what_is_given(value: Value) -> Hashable:
    """Treats equal JAX scalars as one literal, since libraries close over each many times."""
    is_known = isinstance(value.constant, jax.Array) and not isinstance(value.constant, Tracer)
    if is_known and value.is_scalar and isinstance(value.aval.dtype, np.dtype):
        return identity_of(Value(value.aval, np.asarray(value.constant)))
    return identity_of(value)


def _whole(source: Hashable, value: Value) -> Term:
    return Term(source, tuple(None if size == 1 else i for i, size in enumerate(value.shape)))


def _folded_logic(node: Node, operands: Sequence[Term]) -> Term | None:
    """Folds a select or a logical operation whose result the known flags decide."""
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
