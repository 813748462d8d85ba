"""A variant's program in C++, as a visitor for the traversals: see kernels/device/visitor.cuh.

All of it comes from the table in `cuda/expressions.py` and from numbers, never from a user's text.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jax_cwise._compiler.cuda import expressions
from jax_cwise._compiler.cuda.scalars import C_TYPES, literal_text
from jax_cwise._compiler.ir import primitives
from jax_cwise._compiler.leaves.codegen.call import Twins
from jax_cwise._compiler.leaves.codegen.jobs import Variant
from jax_cwise._compiler.leaves.codegen.program import Instruction, LeafProgram, Total
from jax_cwise._compiler.leaves.codegen.tiling import Traversal
from jax_cwise._core import dtypes

_VISITOR = """\
struct Visitor{number} : {base} {{
  const Head& head;
  const Record{number}& leaf;
{members}
  __device__ Visitor{number}(const Head& head, const Record{number}& leaf)
      : head(head), leaf(leaf) {{}}

  template <int Lanes>
  struct Inputs {{
{inputs}  }};

  template <int Lanes>
  __device__ Inputs<Lanes> Load(At at) const {{
    return {{{loads}}};
  }}

  template <int Lanes, int Count>
  __device__ void Apply(const Inputs<Lanes>& inputs, At at, Totals (&totals)[Count]) const {{
{outputs}#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) {{
{steps}    }}
{stores}  }}
{methods}}};
"""

_REDUCER = """\
struct {name} : Visitor {{
  struct Totals {{
{members}  }};
  static constexpr bool kReduces = true;
  static __device__ Totals Identity() {{ return {{{identities}}}; }}
  static __device__ Totals Combine(Totals a, Totals b) {{ return {{{combined}}}; }}
}};
"""

_KEEP = """\
  __device__ void Keep({parameters}, Totals totals) const {{
    const Index i = {position};
    if (leaf.is_final) {{
{final}    }} else {{
{partial}    }}
  }}
"""
_KEPT_AT = {
    Traversal.LINES: ("Index line, unsigned part", "line * leaf.parts + part"),
    Traversal.COLUMNS: (
        "Index batch, unsigned part, Index column",
        "(batch * leaf.parts + part) * leaf.cols + column",
    ),
}

_BATCH_OF = "  __device__ Index BatchOf(Index line) const { return line / leaf.batch_lines; }\n"
_LINE_IN_BATCH = "(at.line - at.batch * leaf.batch_lines)"
# Where an array with these axes holds an element.
_POSITIONS = {
    "blc": "at.index",
    "": "0",
    "b": "at.batch",
    "l": _LINE_IN_BATCH,
    "c": "at.column",
    "bl": "at.line",
    "bc": "at.batch * leaf.cols + at.column",
    "lc": f"{_LINE_IN_BATCH} * leaf.cols + at.column",
}


def write(number: int, variant: Variant, twins: Twins | None) -> str:
    """Returns the struct `Visitor<number>`, which reads `Head` and `Record<number>`."""
    program = variant.program
    reducers = [_reducer(f"Fold{number}_{x.operand}", [x]) for x in program.folds]
    methods = ""
    if program.totals:
        reducers.append(_reducer(f"Reducer{number}", program.totals))
        methods += _keep(program.totals, variant.tiling.traversal)
    if variant.tiling.traversal is Traversal.LINES:
        methods += _BATCH_OF  # The compiler drops the division if nothing reads it.

    scalars = _scalars(number, variant.twins, twins) if twins else ()
    inputs, loads, lanes = _arrays(variant)
    outputs = list(enumerate(program.output_dtypes))
    steps = [*lanes, *(_statement(program, k, step) for k, step in enumerate(program.steps))]
    steps += [f"r{k}.Set(lane, {name})" for k, name in enumerate(program.outputs)]
    if program.totals:
        terms = ", ".join(f"Widen({total.operand})" for total in program.totals)
        steps.append(f"totals[lane % Count] = Combine(totals[lane % Count], {{{terms}}})")
    return "".join(reducers) + _VISITOR.format(
        number=number,
        base=f"Reducer{number}" if program.totals else "Visitor",
        members=_statements(2, scalars),
        inputs=_statements(4, inputs),
        loads=", ".join(loads),
        outputs=_statements(4, (f"Vector<{C_TYPES[x]}, Lanes> r{k} = {{}}" for k, x in outputs)),
        steps=_statements(6, steps),
        stores=_statements(4, _stores(program)),
        methods=methods,
    )


def _scalars(number: int, position: int | None, twins: Twins) -> Iterator[str]:
    """Yields the scalars' declarations. Folds come last, so the other loads overlap with them."""
    folded = {total.operand for total in twins.program.folds}
    for k, dtype in enumerate(twins.program.arrays if folded else ()):
        yield f"const {C_TYPES[dtype]} only_a{k} = *leaf.a{k}"
    for k, dtype in enumerate(twins.program.scalars):
        if k in twins.constants:
            yield f"const {C_TYPES[dtype]} s{k} = {literal_text(twins.constants[k])}"
        elif f"s{k}" not in folded:
            pointer = f"leaf.s{k}" if k in twins.per_leaf else f"head.s{k}_of_{position}"
            yield f"const {C_TYPES[dtype]} s{k} = *{pointer}"
    for _, name, dtype in twins.program.folds:
        vector = f"head.{name}_of_{position}, head.length_of_{name}_of_{position}"
        yield f"const {C_TYPES[dtype]} {name}{{FoldVector<Fold{number}_{name}>({vector}).t0}}"


def _arrays(variant: Variant) -> tuple[list[str], list[str], list[str]]:
    """Returns for each array its member of `Inputs`, its load, and its value in a lane."""
    slabs = {slab.position: slab.number for slab in variant.program.slabs_read}
    members, loads, lanes = [], [], []
    for k, (dtype, axes) in enumerate(zip(variant.program.arrays, variant.accesses, strict=True)):
        start = _start_of_slab(f"a{k}", slabs[k]) if k in slabs else f"leaf.a{k}"
        if "c" in axes and not variant.program.folds:
            members.append(f"Vector<{C_TYPES[dtype]}, Lanes> a{k}")
            loads.append(f"Vector<{C_TYPES[dtype]}, Lanes>::Load({start} + {_POSITIONS[axes]})")
            lanes.append(f"const auto a{k} = inputs.a{k}[lane]")
        else:
            members.append(f"{C_TYPES[dtype]} a{k}")
            loads.append(f"only_a{k}" if variant.program.folds else f"{start}[{_POSITIONS[axes]}]")
            lanes.append(f"const auto a{k} = inputs.a{k}")
    return members, loads, lanes


def _stores(program: LeafProgram) -> Iterator[str]:
    slabs = {slab.position: slab for slab in program.slabs_written}
    for k in range(len(program.outputs)):
        start = _start_of_slab(f"r{k}", slabs[k].number) if k in slabs else f"leaf.r{k}"
        store = f"r{k}.Store({start} + at.index)"
        may_drop = k in slabs and not slabs[k].clamps
        yield f"if (Index({slabs[k].number}) < leaf.slabs_of_r{k}) {store}" if may_drop else store


def _start_of_slab(buffer: str, number: str) -> str:
    return f"(leaf.{buffer} + ClampedSlab({number}, leaf.slabs_of_{buffer}) * leaf.slab_size)"


def _statement(program: LeafProgram, position: int, step: Instruction) -> str:
    operands = list(map(program.dtype_of, step.operands))
    name = primitives.name_of(step.primitive)
    text = expressions.of(name, dict(step.params), operands, step.dtype)
    value = text.format(*(f"Widen({name})" for name in step.operands), raw=step.operands[0])
    return f"const auto v{position} = static_cast<{C_TYPES[step.dtype]}>({value})"


def _reducer(name: str, totals: Sequence[Total]) -> str:
    members, identities, combined = [], [], []
    for k, total in enumerate(totals):
        wide = dtypes.wide(total.dtype)
        repeated = primitives.INFO[total.reduction].combiner
        text = expressions.of(repeated, {}, [wide] * 2, wide)
        assert text is not None, "the graph has only supported reductions"
        members.append(f"{C_TYPES[wide]} t{k}")
        identities.append(literal_text(primitives.identity(total.reduction, wide)))
        combined.append(f"static_cast<{C_TYPES[wide]}>({text.format(f'a.t{k}', f'b.t{k}')})")
    return _REDUCER.format(
        name=name,
        members=_statements(4, members),
        identities=", ".join(identities),
        combined=", ".join(combined),
    )


def _keep(totals: Sequence[Total], traversal: Traversal) -> str:
    def writes(types: Iterable[np.dtype]) -> str:
        names = enumerate(C_TYPES[dtype] for dtype in types)
        lines = (
            f"static_cast<{x}*>(leaf.t{k})[i] = static_cast<{x}>(totals.t{k})" for k, x in names
        )
        return _statements(6, lines)

    parameters, position = _KEPT_AT[traversal]
    return _KEEP.format(
        parameters=parameters,
        position=position,
        final=writes(total.dtype for total in totals),
        partial=writes(dtypes.wide(total.dtype) for total in totals),
    )


def _statements(indent: int, statements: Iterable[str]) -> str:
    return "".join(f"{' ' * indent}{statement};\n" for statement in statements)
