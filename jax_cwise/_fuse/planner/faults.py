"""What the compiler raises when it finds a mistake of its own."""

from jax_cwise._core.sharding import Aval
from jax_cwise._fuse.planner.graph import Value


class Fault(Exception):
    """A bug in this package, and never in the user's program, which XLA can still run."""


def require(condition: object, claim: str) -> None:
    if not condition:
        raise Fault(f"it does not hold that {claim}")


def check_substitution(value: Value, variable: Aval) -> None:
    """Checks that the value can stand for a variable of this type.

    A wrong one may leave a graph that is consistent, so this cannot wait for the plan.
    """
    own: Aval = value.aval
    if own is variable or not hasattr(variable, "dtype"):  # A token has none.
        return
    if own.dtype != variable.dtype or not (value.is_scalar or own.size == variable.size):
        raise Fault(f"a value of type {own} stands for a variable of type {variable}")
