"""Writes a program of the kernel language as CUDA, with the helpers in kernels/device/loops.cuh."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from jax_cwise._compiler.cuda import expressions, records
from jax_cwise._compiler.cuda.prices import stays_in_registers
from jax_cwise._compiler.cuda.scalars import ALL_C_TYPES, bits_of, literal_text
from jax_cwise._compiler.kernel import language
from jax_cwise._compiler.kernel.language import Load, Memory, Offset, Program, Repeat, Scalar
from jax_cwise._core import dtypes

_SOURCE = """\
#include "loops.cuh"

namespace cwise {{

{arrays}
extern "C" __global__ void {cluster}__launch_bounds__({block_size}, 1)
cwise_fused(const __grid_constant__ Arrays arrays) {{
  const Position thread = Position{{blockIdx.x}} * {block_size} + threadIdx.x;
  AwaitPreviousKernel(false);
  if (thread >= {threads}) return;
{body}
}}

}}  // namespace cwise
"""
# In float32, these use the approximate instructions that XLA uses.
_IN_SINGLE_PRECISION = {
    "div": "XlaQuotient({0}, {1})",
    "logistic": "XlaQuotient(1, 1 + exp(-{0}))",
    "sqrt": "XlaRoot({0})",
}


def render(program: Program, fields: Mapping[Memory, records.Field], block_size: int) -> str:
    writer = _SourceWriter(program, {x: f"arrays.{field.name}" for x, field in fields.items()})
    return _SOURCE.format(
        arrays=records.declare("Arrays", list(fields.values())),
        cluster=f"__cluster_dims__({program.cluster_size}, 1, 1) " * (program.cluster_size > 1),
        block_size=block_size,
        threads=program.threads,
        body=_indented([*writer.prologue(block_size), *writer.lines(program.body)]),
    )


def _expression(statement: language.Compute, names: Sequence[str]) -> str:
    result, operation, operands, params = statement
    x = names[0]
    match operation:
        case "fma":
            signed = ("-" * (i in params["negated"]) + y for i, y in enumerate(names))
            fused = f"fma({', '.join(signed)})"
            return "{} == 0 && {} == 0 ? {} : ".format(*names) * ("skips_zeros" in params) + fused
        case "where":
            return "{} ? {} : {}".format(*names)
        case "shuffle":
            return f"team.Swap({x}, {params['distance']})"
        case "affine":
            suffix = "ll" * (result.dtype == language.POSITION)
            return _affine(zip(names, params["strides"], strict=True), params["constant"], suffix)
        case "digit":
            quotient = f"unsigned({x} + {params['start']}) / {params['divisor']}"
            return f"{quotient} % {params['modulus']}" if params["modulus"] else quotient
        case "clamp_index":
            return f"Clamped({x}, {result.bound - 1})"
        case "limit_index":
            return f"min(unsigned({x}), {result.bound - 1}u)"
        case "is_below":
            return f"{x if operands[0].bound else f'Index({x})'} < {params['limit']}"
        case "threefry":
            return f"lax::Threefry({x}, {names[1]})"
        case "random_bits":
            return f"lax::RandomBits<{ALL_C_TYPES[result.dtype]}>({x}, {names[1]})"
        case "make_key":
            return f"lax::KeyOfWords({x}, {names[1]})"
        case "key_word":
            return f"{x} >> {32 * params['number']}"

    text = expressions.of(operation, params, [y.dtype for y in operands], result.dtype)
    if dtypes.wide(result.dtype) == np.float32:
        text = _IN_SINGLE_PRECISION.get(operation, text)
        if operation == "integer_pow" and params["y"] < 0:
            text = f"XlaQuotient(1, lax::Power<{-params['y']}>({{0}}))"
    pairs = zip(names, operands, strict=True)
    widened = (name if dtypes.wide(y.dtype) == y.dtype else f"Widen({name})" for name, y in pairs)
    return f"static_cast<{ALL_C_TYPES[result.dtype]}>({text.format(*widened, raw=x)})"


def _affine(terms: Iterable[tuple[str, int]], constant: int, suffix: str) -> str:
    parts = [f"{name} * {stride}{suffix}".removesuffix(" * 1") for name, stride in terms]
    return " + ".join([*parts, str(constant)] if constant or not parts else parts)


def _indented(lines: Iterable[str]) -> str:
    return textwrap.indent("\n".join(lines), "  ")


def _braced(head: str, lines: Iterable[str], tail: str = "") -> str:
    return "\n".join(filter(None, [f"{head} {{".lstrip(), _indented(lines), f"}}{tail}"]))


class _SourceWriter:
    def __init__(self, program: Program, names: dict[Scalar | Memory, str]) -> None:
        self._program, self._names = program, names

    def prologue(self, block_size: int) -> Iterator[str]:
        program, team_size = self._program, self._program.team_size
        if team_size > 1:
            yield f"const Team<{team_size}, {block_size}, {program.shared_bytes}> team;"
        # NVRTC folds a load from a constant table once it knows the index, as after unrolling.
        loaded = (x.memory for x in language.walk(program.body) if isinstance(x, Load))
        for memory in dict.fromkeys(loaded):
            if memory.contents is not None:
                bits = bits_of(memory.contents)
                numbers = ", ".join(f"{x:#x}" for x in bits.tolist())
                c_type, name = ALL_C_TYPES[bits.dtype], self._name(memory)
                yield f"static const {c_type} {name}[] = {{{numbers}}};"
        uses = language.count_uses(program.body)
        for axis, x in enumerate(program.coordinates):
            stride = math.prod(program.grid[axis + 1 :]) * team_size
            yield from [self._define(x, f"Index(thread) / {stride} % {x.bound}")] * (x in uses)
        if program.lane in uses:
            yield self._define(program.lane, f"Index(thread) % {team_size}")

    def lines(self, block: language.Block) -> Iterator[str]:
        for statement in block:
            match statement:
                case language.Compute(result, _, operands):
                    text = _expression(statement, list(map(self._name, operands)))
                    yield self._define(result, text)
                case Load(result):
                    yield self._define(result, self._load(statement))
                case language.Store():
                    yield self._store(statement)
                case language.Declare(memory):
                    yield self._declare(memory)
                case language.Barrier(across_the_cluster):
                    yield "team.WaitForTheCluster();" if across_the_cluster else "team.Wait();"
                case language.ExitUnless(predicate):
                    yield f"if (!{self._name(predicate)}) break;"
                case Repeat():
                    yield from self._loop(statement)
                case language.Switch():
                    yield from self._switch(statement)

    def _name(self, x: Scalar | Memory) -> str:
        if isinstance(x, Scalar) and x.literal is not None:
            is_plain = x.dtype == np.float32 and np.isfinite(x.literal)  # NVRTC is quicker over it.
            return f"({float(x.literal).hex()}f)" if is_plain else literal_text(x.literal)
        return self._names.setdefault(x, f"v{len(self._names)}")

    def _define(self, x: Scalar, value: str, qualifier: str = "const ") -> str:
        return f"{qualifier}{ALL_C_TYPES[x.dtype]} {self._name(x)} = {value};"

    def _assign(self, targets: Iterable[Scalar], values: Iterable[Scalar]) -> Iterator[str]:
        for target, value in zip(targets, values, strict=True):
            yield f"{self._name(target)} = {self._name(value)};"

    # ---- Memory ----

    def _offset(self, offset: Offset, memory: Memory) -> str:
        terms = ((self._name(x), stride) for x, stride in offset.terms)
        return _affine(terms, offset.constant, "ll" * (memory.size >= 2**31))  # A lane has 32 bits.

    def _search(self, offset: Offset, memory: Memory) -> str:
        """Returns the arguments of `Searched`: the positions to compare with, and the index."""
        match offset.terms:
            case []:
                return f"<{offset.constant}, 0, 1>(0"
            case [(index, stride)]:
                return f"<{offset.constant}, {stride}, {index.bound}>({self._name(index)}"
        return f"<0, 1, {memory.size}>({self._offset(offset, memory)}"

    def _load(self, load: Load) -> str:
        _, memory, offset = load
        if stays_in_registers(memory):
            return f"{self._name(memory)}.Get{self._search(offset, memory)})"
        element = f"{self._name(memory)}[{self._offset(offset, memory)}]"
        is_bits = memory.contents is not None
        return f"BitCast<{ALL_C_TYPES[memory.dtype]}>({element})" if is_bits else element

    def _store(self, store: language.Store) -> str:
        value, memory, offset, predicates = store
        guard = f"if ({' && '.join(map(self._name, predicates))}) " if predicates else ""
        name, x = self._name(memory), self._name(value)
        if stays_in_registers(memory):
            return f"{guard}{name}.Set{self._search(offset, memory)}, {x});"
        return f"{guard}{name}[{self._offset(offset, memory)}] = {x};"

    def _declare(self, memory: Memory) -> str:
        name, element = self._name(memory), ALL_C_TYPES[memory.dtype]
        if memory.space is language.Space.SHARED:
            start = self._program.shared_offsets[memory]
            return f"auto* const {name} = team.Array<{element}>({start});"
        if stays_in_registers(memory):
            return f"Searched<{element}, {memory.size}> {name};"
        return f"{element} {name}[{memory.size}];"

    # ---- Control flow ----

    def _loop(self, loop: Repeat) -> Iterator[str]:
        yield from (self._define(x.current, self._name(x.first), "") for x in loop.variables)
        if loop.unrolling is not None:
            (first, current, *_), limit = map(self._name, loop.unrolling[0]), loop.unrolling.limit
            start = [f"if (stage < {first}) continue;", f"{current} = stage;"]
            yield "#pragma unroll"
            head = f"for (int stage = 0; stage < {limit}; ++stage)"
            yield _braced(head, [*start, *self._iteration(loop, loop.body)])
        elif loop.counter is None:
            yield _braced("for (;;)", self._iteration(loop, loop.body))
        else:
            yield from self._counted_loop(loop, loop.counter)
        yield from (self._define(x.last, self._name(x.current)) for x in loop.variables)

    def _iteration(self, loop: Repeat, body: language.Block) -> Iterator[str]:
        yield from self.lines(body)
        # One variable may become another, so such values are copied before any is assigned.
        currents = [x.current for x in loop.variables]
        copies = {x.next: Scalar(x.next.dtype) for x in loop.variables if x.next in currents}
        yield from (self._define(copy, self._name(x)) for x, copy in copies.items())
        yield from self._assign(currents, (copies.get(x.next, x.next) for x in loop.variables))

    def _counted_loop(self, loop: Repeat, counter: Scalar) -> Iterator[str]:
        (loads, depth, lead), time = loop.prefetch, self._name(counter)
        items, early = f"Items{time[1:]}", dict.fromkeys(x.result for x in loads)
        members = (f"{ALL_C_TYPES[x.dtype]} {self._name(x)};" for x in early)
        yield _braced(f"struct {items}", members, ";")
        rest = [x for x in loop.body if not (isinstance(x, Load) and x.result in early)]
        step = [self._define(x, f"items.{self._name(x)}") for x in early]
        step += self._iteration(loop, rest)
        fetch = _braced(f"return {items}", (f"read({self._load(x)})," for x in loads), ";")
        yield f"Scan<{counter.bound}, {depth}, {lead}, {str(loop.reverse).lower()}>("
        yield _indented([_braced(f"[&](Position {time}, auto read) CWISE_INLINE", [fetch], ",")])
        head = f"[&](Position {time}, const {items}& items) CWISE_INLINE"
        yield _indented([_braced(head, step, ");")])

    def _switch(self, switch: language.Switch) -> Iterator[str]:
        yield from (f"{ALL_C_TYPES[x.dtype]} {self._name(x)};" for x in switch.results)
        for number, case in enumerate(switch.cases):
            is_last = number + 1 == len(switch.cases)
            test = "" if is_last else f"if ({self._name(switch.number)} == {number})"
            lines = [*self.lines(case.body), *self._assign(switch.results, case.results)]
            yield _braced(f"else {test}".rstrip() if number else test, lines)
