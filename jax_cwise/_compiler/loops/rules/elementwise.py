"""The primitives that have an expression in `ir/primitives.py`."""

import jax.numpy as jnp
import numpy as np

from jax_cwise._compiler.ir import primitives
from jax_cwise._compiler.ir.graph import Node
from jax_cwise._compiler.loops.arrays import Array
from jax_cwise._compiler.loops.program import Scalar
from jax_cwise._compiler.loops.rules.rule import Linearity, Rule, along, linear
from jax_cwise._compiler.loops.thread import BOOL, Thread, dtype_of


def _run(thread: Thread, node: Node, *operands: Array) -> Array:
    params = {**node.eqn.params, "sharding": None}  # A cast may state one.

    def element(*scalars: Scalar) -> Scalar:
        if node.name == "select_n" and len(scalars) == 3:
            return _selected(thread, *scalars)
        return thread.apply(node.name, *scalars, dtype=dtype_of(node.outputs[0]), params=params)

    return thread.mapped(element, *operands)


def _selected(thread: Thread, flag: Scalar, otherwise: Scalar, x: Scalar) -> Scalar:
    """In the form that `branches.py` knows. `vmap` of a `cond` selects by integers, and in vain."""
    if x is otherwise:
        return x
    flag = flag if flag.dtype == BOOL else thread.code.compute("{0} > 0", [flag], BOOL)
    return thread.apply("select_n", flag, otherwise, x)


def _linearity(node: Node) -> Linearity:
    source, result = dtype_of(node.inputs[0]), dtype_of(node.outputs[0])
    is_inexact = jnp.issubdtype(source, jnp.inexact)
    may_scale = result != np.float16  # A part could underflow where the sum does not.
    match node.name:
        case "add" | "add_any" | "sub" | "neg" | "real" | "imag" | "conj" | "complex":
            return linear(node)
        case "select_n":
            return Linearity(terms=range(1, len(node.inputs)))
        case "convert_element_type" if is_inexact and np.can_cast(source, result):
            return linear(node)
        case "mul" if may_scale:
            return Linearity(factors=(0, 1))
        case "div" if may_scale and is_inexact:
            return Linearity(factors=(0,))
    return Linearity()


_RULE = Rule(along(lambda _: ()), _run, _linearity, " ".join(primitives.KNOWN_PARAMS))
RULES = {name: _RULE for name, rule in primitives.RULES.items() if rule.is_elementwise}
