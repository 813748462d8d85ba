"""Notices a step that changes the Flax NNX objects which it unpacked, and returns its old `Packed`.

NNX's objects change in place, so that step looks right, and would never train.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
from jax.extend.core import Var, jaxprs_in_params

from jax_cwise._compiler.ir import primitives
from jax_cwise._compiler.ir.primitives import Trait
from jax_cwise._core import compat, frameworks
from jax_cwise._tree.packed import Packed

T = TypeVar("T")


class Watch:
    def __init__(self) -> None:
        self._unpacked: list[tuple[Packed[Any], Any, Any, list[Any]]] = []
        self._assignments: list[tuple[str, Var | None, Var | None]] = []

    @contextlib.contextmanager
    def while_tracing(self) -> Iterator[None]:
        token = frameworks.nnx_watcher.set(self)
        try:
            yield
        finally:
            frameworks.nnx_watcher.reset(token)
            self._unpacked.clear()

    def note_unpacked(self, source: Packed[Any], tree: Any) -> None:
        if compat.option("jax_check_tracer_leaks"):
            return  # It would blame us for holding those of a loop's body.
        variable = frameworks.nnx().Variable
        for path, x in jax.tree.leaves_with_path(tree, lambda x: isinstance(x, variable)):
            if isinstance(x, variable):
                self._unpacked.append((source, path, x, jax.tree.leaves(x)))

    def note_returned(self, result: Any) -> None:
        """Records assignments, unless the result has another state that may hold them."""
        leaves = jax.tree.leaves(result, _is_a_state) if self._unpacked else []
        returned = {id(x) for x in leaves if _is_a_state(x)}
        for source, path, variable, olds in self._unpacked:
            name = f"{type(variable).__name__} at {jax.tree_util.keystr(path)}"
            for old, new in zip(olds, jax.tree.leaves(variable), strict=False):
                if returned == {id(source)} and new is not old:
                    before, after = map(compat.variable_of, (old, new))
                    self._assignments.append((name, before, after))

    def check(self, jaxpr: Any) -> None:
        originals = _originals_in(jaxpr) if self._assignments else {}
        for name, old, new in self._assignments:
            if new in originals and originals[new] is not originals.get(old):
                raise ValueError(
                    f"jax_cwise: the function changes a Flax NNX variable, the {name}, and returns "
                    "the Packed that it came from, so the change is lost. Return cwise.pack of the "
                    "changed objects. To drop a change on purpose, make it to an nnx.clone."
                )


def returned(result: T) -> T:
    """Shows the result of the user's function to the watch, if there is one."""
    if watch := frameworks.nnx_watcher.get():
        watch.note_returned(result)
    return result


def _is_a_state(x: Any) -> bool:
    return isinstance(x, Packed) or frameworks.is_of_nnx(x)


def _originals_in(jaxpr: Any) -> dict[Any, Any]:
    """Maps each variable to the one that it is a copy of, or else to itself.

    NNX's own transformations assign every variable, after passing it through a call.
    """
    originals = {x: x for x in jaxpr.invars}
    for eqn in jaxpr.eqns:
        traits = primitives.info_of(eqn.primitive).traits
        is_a_copy = traits & (Trait.IDENTITY | Trait.VIEW) or eqn.primitive.name == "transpose"
        sources = eqn.invars[:1] if is_a_copy else [None] * len(eqn.outvars)
        for body in jaxprs_in_params(eqn.params):
            if len(body.outvars) == len(eqn.outvars):
                inner = _originals_in(body)
                operands = dict(zip(body.invars[::-1], eqn.invars[::-1], strict=False))
                sources = [operands.get(_look_up(x, inner)) for x in body.outvars]
        for x, source in zip(eqn.outvars, sources, strict=True):
            originals[x] = _look_up(source, originals) or x
    return originals


def _look_up(atom: Any, originals: dict[Any, Any]) -> Any:
    return originals.get(atom) if isinstance(atom, Var) else None
