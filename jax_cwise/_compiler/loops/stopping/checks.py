"""Replaces each `equinox.error_if` in a loop with a flag. If a row raises it, XLA runs the loop.

So the error comes from the code that raises it under `jax.jit`, with the same message.
"""

from collections.abc import Mapping

from jax import lax

from jax_cwise._compiler.ir.graph import Node, Value, node_like
from jax_cwise._compiler.ir.primitives import fail_if_p
from jax_cwise._compiler.loops.nest import libraries, structure
from jax_cwise._compiler.loops.nest.structure import Cond, Equation, Loop


def replace_error_callbacks(loop: Loop) -> Loop:
    makers = {x: node for node in structure.nodes_in(loop) for x in node.outputs}

    def replacement(cond: Equation) -> list[Equation]:
        if not isinstance(cond, Cond) or len(cond.branches) != 2:
            return [cond]
        passed, failed = cond.branches
        if not any(libraries.raises_an_error(structure.node_of(x)) for x in failed.equations):
            return [cond]
        pairs = zip(passed.results, cond.outputs, strict=True)
        return [
            node_like(cond.node, fail_if_p, [_flags_behind(cond.predicate, makers)], []),
            *passed.equations,
            *(node_like(cond.node, lax.copy_p, [x], [output]) for x, output in pairs),
        ]

    return structure.rewrite(loop, replacement)


def _flags_behind(x: Value, makers: Mapping[Value, Node]) -> Value:
    """Returns the rows' own flags, if the value only says whether any of them is set."""
    maker = makers.get(x)
    if maker and maker.name in ("convert_element_type", "reduce_or"):
        (source,) = maker.inputs
        return _flags_behind(source, makers) if source.aval.dtype == bool else x
    return x
