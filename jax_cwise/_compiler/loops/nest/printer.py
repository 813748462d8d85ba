"""Nests as text, for those who work on the compiler."""

import textwrap
from collections.abc import Iterator, Sequence

from jax_cwise._compiler.ir.graph import Node, Value
from jax_cwise._compiler.ir.printer import Printer
from jax_cwise._compiler.loops.nest.structure import Cond, Equation


def text_of(equation: Equation, printer: Printer) -> str:
    return "\n".join(_lines(equation, printer))


def _lines(equation: Equation, printer: Printer) -> Iterator[str]:
    def block(equations: Sequence[Equation], word: str, results: Sequence[Value]) -> str:
        lines = [*(text_of(x, printer) for x in equations), f"{word} {printer.names(results)}"]
        return textwrap.indent("\n".join(lines), "  ")

    if isinstance(equation, Node):
        yield printer.node(equation)
    elif isinstance(equation, Cond):
        for number, (equations, results) in enumerate(equation.branches):
            predicate = printer.name(equation.predicate)
            yield f"{printer.typed(equation.outputs)} = if {predicate} is {number}:"
            yield block(equations, "yield", results)
    else:
        carries = [f"{printer.name(x.current)} = {printer.name(x.first)}" for x in equation.carries]
        items = [f"{printer.name(x.item)} in {printer.name(x.whole)}" for x in equation.reads]
        operands = ", ".join(carries + items)
        yield f"{printer.typed(equation.outputs)} = {equation.node.name}({operands}):"
        if equation.predicate:
            yield block(equation.test, "exit unless", [equation.predicate])
        results = [x.next for x in equation.carries] + [x.item for x in equation.writes]
        yield block(equation.body, "yield", results)
