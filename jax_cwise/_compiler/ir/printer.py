"""Graphs as text, for those who work on the compiler."""

import logging
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

from jax_cwise._compiler.ir.graph import Graph, Node, Value, literal

_logger = logging.getLogger("jax_cwise.passes")


class Printer:
    """Gives each value one name in all that it prints, so that passes can be compared."""

    def __init__(self) -> None:
        self._names: dict[Value, str] = {}

    def log(self, name: str, text: Callable[[], str]) -> None:
        """Shows what a pass has made, if anyone is listening."""
        if _logger.isEnabledFor(logging.DEBUG):
            _logger.debug("%s:\n%s", name, text())

    def name(self, x: Value) -> str:
        known = literal(x)
        return self._names.setdefault(x, f"%{len(self._names)}") if known is None else str(known)

    def names(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))

    def typed(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self.name(x)}: {x.aval.str_short(True)}" for x in values)

    def node(self, node: Node) -> str:
        return f"{self.typed(node.outputs)} = {node.eqn.primitive.name}({self.names(node.inputs)})"

    def graph(self, graph: Graph[Any], notes: Iterable[str] | None = None) -> str:
        """Prints a note beside each node if there are notes, and otherwise the nodes' bodies."""
        lines = [f"given {self.typed(graph.inputs)}"]
        for node, note in zip(graph.nodes, notes or [""] * len(graph.nodes), strict=True):
            lines.append(f"  {self.node(node)}{note and f'  # {note}'}")
            for body in () if note else node.bodies:
                lines.append(textwrap.indent(f"{body.label}, {self.graph(body.graph)}", "    "))
        return "\n".join([*lines, f"return {self.names(graph.outputs)}"])
