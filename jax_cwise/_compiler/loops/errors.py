"""`equinox.error_if` in a loop. A row that fails a check says so, and XLA then runs the whole loop.

So the error is raised by the code that raises it under `jax.jit`, with the same message.
"""

from collections.abc import Mapping

from jax import lax

from jax_cwise._compiler.ir.graph import Node, Value, node_like
from jax_cwise._compiler.ir.primitives import fail_if_p
from jax_cwise._compiler.loops import nest
from jax_cwise._compiler.loops.definitions import libraries
from jax_cwise._compiler.loops.nest import Choice, Loop, Step


def without_callbacks(loop: Loop) -> Loop:
    makers = {x: node for node in nest.nodes_in(loop) for x in node.outputs}

    def replacement(step: Step) -> list[Step]:
        if not isinstance(step, Choice) or len(step.branches) != 2:
            return [step]
        usual, other = step.branches
        if not any(libraries.raises_an_error(nest.node_of(x)) for x in other.steps):
            return [step]
        pairs = zip(usual.results, step.outputs, strict=True)
        return [
            node_like(step.node, fail_if_p, [_flags_behind(step.index, makers)], []),
            *usual.steps,
            *(node_like(step.node, lax.copy_p, [x], [output]) for x, output in pairs),
        ]

    return nest.rewritten(loop, replacement)


def _flags_behind(x: Value, makers: Mapping[Value, Node]) -> Value:
    """An array that has a nonzero element if the value has."""
    maker = makers.get(x)
    if maker and maker.name in ("convert_element_type", "reduce_or"):
        (source,) = maker.inputs
        return _flags_behind(source, makers) if source.aval.dtype == bool else x
    return x
