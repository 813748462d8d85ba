"""Programs as text, for those who work on the compiler."""

import textwrap
from collections.abc import Iterable, Iterator

from jax_cwise._compiler.kernel import language
from jax_cwise._compiler.kernel.language import Block, Memory, Offset, Program, Scalar


def text_of(program: Program) -> str:
    printer = _ProgramPrinter()
    row, lane = printer.names(program.coordinates), printer.names([program.lane])
    head = f"for row [{row}] in {list(program.grid)}, lane {lane} in {program.team_size}:"
    return "\n".join([head, printer.indented(program.body)])


class _ProgramPrinter:
    def __init__(self) -> None:
        self._numbers: dict[Scalar | Memory, int] = {}

    def names(self, items: Iterable[Scalar | Memory]) -> str:
        def name(x: Scalar | Memory) -> str:
            if isinstance(x, Scalar) and x.literal is not None:
                return str(x.literal)
            prefix = x.space.name.lower() if isinstance(x, Memory) else "s"
            return f"{prefix}{self._numbers.setdefault(x, len(self._numbers))}"

        return ", ".join(map(name, items))

    def indented(self, block: Block, results: Iterable[Scalar] = ()) -> str:
        lines = [line for statement in block for line in self._lines(statement)]
        lines += [f"yield {yielded}"] if (yielded := self.names(results)) else []
        return textwrap.indent("\n".join(lines), "  ")

    def _element(self, memory: Memory, offset: Offset) -> str:
        terms = [f"{self.names([x])} * {stride}".removesuffix(" * 1") for x, stride in offset.terms]
        terms += [str(offset.constant)] if offset.constant or not terms else []
        return f"{self.names([memory])}[{' + '.join(terms)}]"

    def _lines(self, statement: language.Statement) -> Iterator[str]:
        names = self.names
        match statement:
            case language.Compute(result, operation, operands, params):
                given = "".join(f", {key}={value}" for key, value in params.items() if value)
                yield f"{names([result])}: {result.dtype} = {operation}({names(operands)}{given})"
            case language.Load(result, memory, offset):
                yield f"{names([result])}: {result.dtype} = {self._element(memory, offset)}"
            case language.Store(value, memory, offset, predicates):
                condition = f" if {names(predicates)}" if predicates else ""
                yield f"{self._element(memory, offset)} = {names([value])}{condition}"
            case language.Declare(memory):
                yield f"declare {names([memory])}: {memory.dtype}[{memory.size}]"
            case language.Barrier(across_the_cluster):
                yield "barrier" + " across the cluster" * across_the_cluster
            case language.ExitUnless(predicate):
                yield f"exit unless {names([predicate])}"
            case language.Repeat(variables, body, counter, reverse, unrolling, prefetch):
                starts = ", ".join(f"{names([x.current])} = {names([x.first])}" for x in variables)
                head = f" {names([counter])} in {counter.bound}" if counter else ""
                head += " reversed" * reverse
                head += f" unrolled {unrolling.limit}" if unrolling else ""
                head += f" prefetching {prefetch.depth}" * bool(prefetch.loads)
                yield f"{names(x.last for x in variables)} = repeat{head} ({starts}):"
                yield self.indented(body, (x.next for x in variables))
            case language.Switch(results, number, cases):
                for i, case in enumerate(cases):
                    yield f"{names(results)} = case {i} of {names([number])}:"
                    yield self.indented(*case)
