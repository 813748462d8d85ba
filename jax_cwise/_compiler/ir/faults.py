"""What the compiler raises when it finds a mistake of its own."""

import warnings
from collections.abc import Sequence
from typing import Any

from jax_cwise._compiler.ir.graph import Value


class Fault(Exception):
    """A bug in this package, and never in the user's program, which XLA can still run."""


def report(error: Exception) -> str:
    """Warns of an error in the compiler, of any type, and returns its description."""
    text = str(error) if isinstance(error, Fault) else f"{type(error).__name__}: {error}"
    warnings.warn(
        f"jax_cwise found a bug in its own plan for a function, and left that to XLA: {text}. "
        "The results are right. Please report this.",
        stacklevel=1,
    )
    return text


def require(condition: object, claim: str) -> None:
    if not condition:
        raise Fault(f"it does not hold that {claim}")


def substitution(variables: Sequence[Any], values: Sequence[Value]) -> dict[Any, Value]:
    """Pairs variables with the values that replace them, which have their size or are uniform.

    A wrong pair may leave a graph that is consistent, so this check cannot wait for the plan.
    """
    pairs = list(zip(variables, values, strict=True))
    for variable, value in pairs:
        given, wanted = value.aval, variable.aval
        if given is wanted or not hasattr(wanted, "dtype"):  # A token has none.
            continue
        if given.dtype != wanted.dtype or not (value.is_scalar or given.size == wanted.size):
            raise Fault(f"a value of type {given} stands for a variable of type {wanted}")
    return dict(pairs)
