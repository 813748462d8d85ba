"""The primitives that have an expression in `ir/primitives.py`."""

import jax.numpy as jnp
import numpy as np

from jax_cwise._compiler.ir import primitives
from jax_cwise._compiler.ir.graph import Node
from jax_cwise._compiler.loops.arrays import Array
from jax_cwise._compiler.loops.definitions import libraries
from jax_cwise._compiler.loops.program import Scalar
from jax_cwise._compiler.loops.rules.rule import Linearity, Rule, along, linear
from jax_cwise._compiler.loops.thread import BOOL, Thread, dtype_of


def _run(thread: Thread, node: Node, *operands: Array) -> Array:
    params = {**node.eqn.params, "sharding": None, "out_sharding": None}  # A row has no mesh.
    dtype = thread.dtype_of(node.outputs[0])
    may_fuse = node.name != "mul" or not libraries.is_in_a_sampler(node)

    def element(*scalars: Scalar) -> Scalar:
        if node.name == "select_n" and len(scalars) == 3:
            return _selected(thread, *scalars)
        if node.name in ("mul", "div") and dtype != node.outputs[0].aval.dtype:
            return _scaled_part(thread, node.name, *(thread.convert(x, dtype) for x in scalars))
        return thread.apply(node.name, *scalars, dtype=dtype, params=params, may_fuse=may_fuse)

    return thread.mapped(element, *operands)


def _scaled_part(thread: Thread, name: str, x: Scalar, y: Scalar) -> Scalar:
    """A double has digits to spare for a reciprocal, which need not be taken in each step."""
    if name == "div" and x.dtype == np.float64:
        name, y = "mul", thread.apply("div", thread.code.literal(1, y.dtype), y)
    return thread.apply(name, x, y)


def _selected(thread: Thread, flag: Scalar, otherwise: Scalar, x: Scalar) -> Scalar:
    """In the form that `branches.py` knows. `vmap` of a `cond` selects by integers, and in vain."""
    if x is otherwise:
        return x
    flag = flag if flag.dtype == BOOL else thread.code.compute("{0} > 0", [flag], BOOL)
    return thread.apply("select_n", flag, otherwise, x)


def _linearity(node: Node) -> Linearity:
    source, result = dtype_of(node.inputs[0]), dtype_of(node.outputs[0])
    is_inexact = jnp.issubdtype(source, jnp.inexact)
    match node.name:
        case "add" | "add_any" | "sub" | "neg" | "real" | "imag" | "conj" | "complex":
            return linear(node)
        case "select_n":
            return Linearity(terms=range(1, len(node.inputs)))
        case "convert_element_type" if is_inexact and np.can_cast(source, result):
            return linear(node)
        case "mul":
            return Linearity(factors=(0, 1))
        case "div" if is_inexact:
            return Linearity(factors=(0,))
    return Linearity()


_RULE = Rule(along(lambda _: ()), _run, _linearity)
RULES = {name: _RULE for name, rule in primitives.RULES.items() if rule.is_elementwise}
