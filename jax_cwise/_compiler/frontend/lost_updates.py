"""Notices a function that changes a Flax NNX variable, and then drops the new value.

The variables are those of `jit`'s arguments, and those that the function unpacks. Neither kind
goes back to the caller unless it is returned. What becomes of a new value is read from the jaxpr.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import Var, jaxprs_in_params

from jax_cwise._compiler.ir import primitives
from jax_cwise._compiler.ir.primitives import Trait
from jax_cwise._core import compat, frameworks


class Watch:
    def __init__(self) -> None:
        self._changes: list[tuple[str, Var | None, Var]] = []

    @contextlib.contextmanager
    def while_tracing(self) -> Iterator[None]:
        watched: list[tuple[Any, Any, list[Any]]] = []

        def watch(tree: Any) -> None:
            if compat.option("jax_check_tracer_leaks"):
                return  # It would blame us for holding those of a loop's body.
            variable = frameworks.nnx().Variable
            for path, x in jax.tree.leaves_with_path(tree, lambda x: isinstance(x, variable)):
                if isinstance(x, variable):
                    watched.append((path, x, jax.tree.leaves(x)))

        token = frameworks.nnx_watcher.set(watch)
        try:
            yield
        finally:
            frameworks.nnx_watcher.reset(token)
        for path, x, before in watched:
            for old, new in zip(before, jax.tree.leaves(x), strict=False):
                if new is not old and (traced := compat.variable_of(new)) is not None:
                    name = f"{type(x).__name__} at {jax.tree_util.keystr(path)}"
                    self._changes.append((name, compat.variable_of(old), traced))

    def check(self, jaxpr: Any) -> None:
        if not self._changes:
            return
        flow = _Flow(jaxpr)
        for name, old, new in self._changes:
            origin = flow.origin_of(new)
            if origin is not flow.origin_of(old) and flow.is_dropped(origin):
                raise ValueError(
                    f"jax_cwise: the function changes a Flax NNX variable, the {name}, and does "
                    "not return it, so the change is lost. Return the changed objects, packed "
                    "again if they were unpacked, or write nnx.jit(cwise.fuse(fn)) for objects "
                    "that are arguments. To drop a change on purpose, make it to an nnx.clone."
                )


class _Flow:
    """Where the variables of a jaxpr, and of all those within it, come from and go."""

    def __init__(self, jaxpr: Any) -> None:
        self._copied_from: dict[Any, Any] = {}
        # The most elements of a variable that can reach a result of the jaxpr that it is in.
        self._room: dict[Any, float] = {}
        self._places: dict[Any, int] = {}  # Those of each jaxpr's arguments, from the end.
        self._seen: set[int] = set()
        self._add(jaxpr)

    def origin_of(self, x: Any) -> Any:
        return self._copied_from.get(x, x) if isinstance(x, Var) else x

    def is_dropped(self, x: Any) -> bool:
        """A variable that a transformation has replaced is unknown here, and gets the doubt."""
        return isinstance(x, Var) and self._room.get(x, math.inf) < _size(x)

    def _add(self, jaxpr: Any) -> None:
        if id(jaxpr) in self._seen:
            return
        self._seen.add(id(jaxpr))
        self._places.update(zip(jaxpr.invars, range(-len(jaxpr.invars), 0), strict=True))
        for eqn in jaxpr.eqns:
            for inner in jaxprs_in_params(eqn.params):
                self._add(inner)
            for position, x in enumerate(eqn.outvars):
                if (source := self._operand_copied_to(eqn, position)) is not None:
                    self._copied_from[x] = self.origin_of(source)

        room = dict.fromkeys((x for x in jaxpr.outvars if isinstance(x, Var)), math.inf)
        for eqn in reversed(jaxpr.eqns):
            passed = max((min(room.setdefault(x, 0), _size(x)) for x in eqn.outvars), default=0)
            if Trait.PRODUCT in primitives.rule_of(eqn.primitive).traits:
                passed = 0  # A layer's output may be as large as its weights, yet not hold them.
            for x in (x for x in eqn.invars if isinstance(x, Var)):
                room[x] = math.inf if eqn.effects else max(room.get(x, 0), passed)
        self._room.update(room)

    def _operand_copied_to(self, eqn: Any, position: int) -> Any:
        """NNX's own transformations pass every variable through a call, and may transpose it."""
        name, rule = primitives.name_of(eqn.primitive), primitives.rule_of(eqn.primitive)
        if name == "transpose" or rule.traits & (Trait.IDENTITY | Trait.VIEW):
            return eqn.invars[0]
        # A body's arguments are the last of its equation's operands.
        places = set()
        for body in jaxprs_in_params(eqn.params):
            if len(body.outvars) == len(eqn.outvars):
                origin = self.origin_of(body.outvars[position])
                places.add(self._places.get(origin) if isinstance(origin, Var) else None)
        place = places.pop() if len(places) == 1 else None
        return eqn.invars[place] if place is not None and -place <= len(eqn.invars) else None


def _size(x: Any) -> float:
    """A token and a symbolic size count as one element."""
    size = getattr(x.aval, "size", 1)
    return size if isinstance(size, int) else 1
