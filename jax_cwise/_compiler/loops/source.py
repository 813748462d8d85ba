"""A thread's program as CUDA. kernels/device/loops.cuh has what it is written with."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jax_cwise._compiler.cuda import records
from jax_cwise._compiler.cuda.scalars import ALL_C_TYPES, bits_of, literal_text
from jax_cwise._compiler.loops import program, streams
from jax_cwise._compiler.loops.program import (
    Barrier,
    Block,
    Compute,
    Declare,
    ExitUnless,
    Load,
    Memory,
    Offset,
    Program,
    Repeat,
    Scalar,
    Space,
    Stages,
    Statement,
    Store,
    Switch,
)

_SOURCE = """\
#include "loops.cuh"

namespace cwise {{

{arrays}
extern "C" __global__ void __launch_bounds__({block_size}, 1)
cwise_fused(const __grid_constant__ Arrays arrays) {{
  const Position thread = Position{{blockIdx.x}} * {block_size} + threadIdx.x;
  AwaitPreviousKernel(false);
  if (thread >= {threads}) return;
{body}
}}

}}  // namespace cwise
"""


def write(code: Program, fields: Mapping[Memory, records.Field], block_size: int) -> str:
    names: dict[Scalar | Memory, str] = {x: f"arrays.{field.name}" for x, field in fields.items()}
    writer = _Writer(code, {**names, code.thread: "thread"})
    return _SOURCE.format(
        arrays=records.declare("Arrays", list(fields.values())),
        block_size=block_size,
        threads=code.thread.below,
        body=_indented([*_team_of(code, block_size), *writer.tables(), *writer.lines(code.body)]),
    )


def _team_of(code: Program, block_size: int) -> Iterator[str]:
    if code.team > 1:
        yield f"const Team<{code.team}, {block_size}, {code.shared_bytes}> team;"


def _indented(lines: Iterable[str]) -> str:
    return textwrap.indent("\n".join(lines), "  ")


def _braced(head: str, lines: Iterable[str], tail: str = "") -> str:
    return "\n".join(filter(None, [f"{head} {{".lstrip(), _indented(lines), f"}}{tail}"]))


class _Writer:
    def __init__(self, code: Program, names: dict[Scalar | Memory, str]) -> None:
        self._code, self._names = code, names

    def lines(self, block: Block) -> Iterator[str]:
        for statement in block:
            yield from self._lines_of(statement)

    def tables(self) -> Iterator[str]:
        """The compiler folds a read of one once it knows the index, as it does in a stage."""
        read = (x.memory for x in program.walk(self._code.body) if isinstance(x, Load))
        for memory in dict.fromkeys(read):
            if memory.contents is not None:
                bits = bits_of(memory.contents)
                numbers = ", ".join(f"{x:#x}" for x in bits.tolist())
                element = ALL_C_TYPES[bits.dtype]
                yield f"static const {element} {self._name(memory)}[] = {{{numbers}}};"

    def _name(self, x: Scalar | Memory) -> str:
        if isinstance(x, Scalar) and x.literal is not None:
            return literal_text(x.literal)
        return self._names.setdefault(x, f"v{len(self._names)}")

    def _defined(self, x: Scalar, value: str, qualifier: str = "const ") -> str:
        return f"{qualifier}{ALL_C_TYPES[x.dtype]} {self._name(x)} = {value};"

    def _offset(self, offset: Offset, memory: Memory) -> str:
        long = "ll" * (memory.size >= 2**31)  # A lane's index has 32 bits.
        terms = [
            self._name(x) + (f" * {stride}{long}" if stride != 1 or long else "")
            for x, stride in offset.terms
        ]
        return " + ".join([*terms, str(offset.constant)] if offset.constant or not terms else terms)

    def _loaded(self, load: Load) -> str:
        if program.is_searched(load.memory):
            return f"{self._name(load.memory)}.Get{self._search(load.offset, load.memory)})"
        element = f"{self._name(load.memory)}[{self._offset(load.offset, load.memory)}]"
        is_bits = load.memory.contents is not None
        return f"BitCast<{ALL_C_TYPES[load.memory.dtype]}>({element})" if is_bits else element

    def _search(self, offset: Offset, memory: Memory) -> str:
        """The positions that the offset may be, and which of them it is."""
        match offset.terms:
            case []:
                return f"<{offset.constant}, 0, 1>(0"
            case [(index, stride)]:
                return f"<{offset.constant}, {stride}, {index.below}>({self._name(index)}"
        return f"<0, 1, {memory.size}>({self._offset(offset, memory)}"

    def _lines_of(self, statement: Statement) -> Iterator[str]:
        match statement:
            case Compute(result, text, operands):
                yield self._defined(result, text.format(*map(self._name, operands)))
            case Load(result):
                yield self._defined(result, self._loaded(statement))
            case Store(value, memory, offset, conditions):
                name, x = self._name(memory), self._name(value)
                store = (
                    f"{name}.Set{self._search(offset, memory)}, {x});"
                    if program.is_searched(memory)
                    else f"{name}[{self._offset(offset, memory)}] = {x};"
                )
                yield (
                    f"if ({' && '.join(map(self._name, conditions))}) {store}"
                    if conditions
                    else store
                )
            case Declare(memory):
                yield self._declared(memory)
            case Barrier():
                yield "team.Wait();"
            case ExitUnless(predicate):
                yield f"if (!{self._name(predicate)}) break;"
            case Repeat():
                yield from self._loop(statement)
            case Switch():
                yield from self._switch(statement)

    def _declared(self, memory: Memory) -> str:
        name, element = self._name(memory), ALL_C_TYPES[memory.dtype]
        if memory.space is Space.SHARED:
            return f"auto* const {name} = team.Array<{element}>({self._code.places[memory]});"
        if program.is_searched(memory):
            return f"Searched<{element}, {memory.size}> {name};"
        return f"{element} {name}[{memory.size}];"

    def _loop(self, loop: Repeat) -> Iterator[str]:
        yield from (self._defined(x.current, self._name(x.first), "") for x in loop.variables)
        if loop.stages is not None:
            yield from self._stages(loop, loop.stages)
        elif loop.counter is None:
            yield _braced("for (;;)", [*self.lines(loop.body), *self._carried_on(loop)])
        else:
            yield from self._scan(loop, loop.counter)
        yield from (self._defined(x.last, self._name(x.current)) for x in loop.variables)

    def _stages(self, loop: Repeat, stages: Stages) -> Iterator[str]:
        first, current = self._name(stages.variable.first), self._name(stages.variable.current)
        start = [f"if (stage < {first}) continue;", f"{current} = stage;"]
        yield "#pragma unroll"
        yield _braced(
            f"for (int stage = 0; stage < {stages.limit}; ++stage)",
            [*start, *self.lines(loop.body), *self._carried_on(loop)],
        )

    def _carried_on(self, loop: Repeat) -> Iterator[str]:
        """One carry may become another, so those are copied before any is changed."""
        currents = {x.current for x in loop.variables}
        copies = {x.next: Scalar(x.next.dtype) for x in loop.variables if x.next in currents}
        yield from (self._defined(copy, self._name(x)) for x, copy in copies.items())
        yield from self._assigned(
            [x.current for x in loop.variables],
            [copies.get(x.next, x.next) for x in loop.variables],
        )

    def _assigned(self, targets: Sequence[Scalar], values: Sequence[Scalar]) -> Iterator[str]:
        for target, value in zip(targets, values, strict=True):
            yield f"{self._name(target)} = {self._name(value)};"

    def _scan(self, loop: Repeat, counter: Scalar) -> Iterator[str]:
        fetched, depth, lead = streams.read_ahead(loop, self._code)
        time = self._name(counter)
        items = f"Items{time[1:]}"
        members = (f"{ALL_C_TYPES[x.result.dtype]} {self._name(x.result)};" for x in fetched)
        yield _braced(f"struct {items}", members, ";")
        early = {x.result for x in fetched}
        step = [
            *(self._defined(x.result, f"items.{self._name(x.result)}") for x in fetched),
            *self.lines([x for x in loop.body if not (isinstance(x, Load) and x.result in early)]),
            *self._carried_on(loop),
        ]
        loads = _braced(f"return {items}", (f"read({self._loaded(x)})," for x in fetched), ";")
        yield f"Scan<{counter.below}, {depth}, {lead}, {str(loop.reverse).lower()}>("
        yield _indented([_braced(f"[&](Position {time}, auto read) CWISE_INLINE", [loads], ",")])
        yield _indented(
            [_braced(f"[&](Position {time}, const {items}& items) CWISE_INLINE", step, ");")]
        )

    def _switch(self, switch: Switch) -> Iterator[str]:
        yield from (f"{ALL_C_TYPES[x.dtype]} {self._name(x)};" for x in switch.results)
        for number, case in enumerate(switch.cases):
            test = f"if ({self._name(switch.number)} == {number})" * (
                number + 1 < len(switch.cases)
            )
            lines = [*self.lines(case.body), *self._assigned(switch.results, case.results)]
            yield _braced(f"else {test}".rstrip() if number else test, lines)
