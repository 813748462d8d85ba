"""Rules for JAX's other interpreters: `checkify`, `jet`, `sparsify` and the key reuse checker.

They each have a table of rules, with one for `jit`. A primitive of ours that stands for a jaxpr
borrows that one, so their answers are exactly those for the jaxpr.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.extend.core.primitives import jit_p

from jax_cwise._core import compat, imports

# jaxpr_of(*avals, **params) is the closed jaxpr that an equation stands for.
JaxprOf = Callable[..., Any]

_expansions: Any = jet.jet_rules
_checks: Any = compat.private("jax._src.checkify", "error_checks")


def check_and_expand_as(primitive: Primitive, jaxpr_of: JaxprOf) -> None:
    """Gives a primitive rules for `checkify` and `jet`."""

    def params_for(args: Any, params: Any) -> dict[str, Any]:
        return _jit_params(jaxpr_of(*map(jax.typeof, args), **params), primitive.name)

    def expand(primals: Any, series: Any, **params: Any) -> Any:
        return _expansions[jit_p](primals, series, **params_for(primals, params))

    def check(*args: Any, **params: Any) -> Any:
        operands = args[compat.checkify_leading_arguments(args) :]
        return _checks[jit_p](*args, **params_for(operands, params))

    _expansions[primitive] = expand
    with compat.optional("let checkify look inside it"):
        _checks[primitive] = check


def sparsify_as(primitive: Primitive, jaxpr_of: JaxprOf) -> None:
    """Gives a primitive its rule for `sparsify`, which we leave to users to import: it is slow."""

    def register(sparse: Any) -> None:
        def rule(env: Any, *values: Any, **params: Any) -> Any:
            jit_params = _jit_params(jaxpr_of(**params), primitive.name)
            return sparse.sparse_rules_bcoo[jit_p](env, *values, **jit_params)

        sparse.sparse_rules_bcoo[primitive] = rule

    imports.when_imported("jax.experimental.sparse.transform", register)


def track_keys_as(primitive: Primitive, jaxpr_of: JaxprOf) -> None:
    """Gives a primitive its rule for `jax.debug_key_reuse`."""
    with compat.optional("let debug_key_reuse look inside it"):
        rules = compat.private("jax.experimental.key_reuse._core", "key_reuse_signatures")
        of_jit = rules[jit_p]
        rules[primitive] = type(of_jit)(
            lambda eqn: of_jit.signature(eqn.replace(params={"jaxpr": jaxpr_of(**eqn.params)}))
        )


def _jit_params(jaxpr: Any, name: str) -> dict[str, Any]:
    """Those of a `jit` equation for the jaxpr, with every option left at its default."""
    (example,) = jax.make_jaxpr(compat.jit(lambda x: lax.neg(x)))(1.0).eqns
    inputs, outputs = len(jaxpr.in_avals), len(jaxpr.out_avals)
    lengths = dict.fromkeys(["in_shardings", "in_layouts", "donated_invars"], inputs)
    lengths |= dict.fromkeys(["out_shardings", "out_layouts"], outputs)
    repeated = {key: example.params[key] * length for key, length in lengths.items()}
    return {**example.params, **repeated, "jaxpr": jaxpr, "name": name}
