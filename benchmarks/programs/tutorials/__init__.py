"""The kinds of program that libraries teach with. None is an ensemble, so XLA keeps their loops."""

import pkgutil
from collections.abc import Callable

from programs.parts import Program


def _lazy(name: str) -> Callable[[bool], Program]:
    """Each module needs libraries that the other programs do not."""
    return lambda tiny: pkgutil.resolve_name(f"{__name__}.{name}")(tiny)


TUTORIALS = {
    "numpyro-svi": _lazy("posteriors.variational_network"),
    "numpyro-one-chain": _lazy("posteriors.hierarchical_chain"),
    "blackjax-one-chain": _lazy("posteriors.network_chain"),
    "blackjax-sgld": _lazy("posteriors.langevin"),
    "diffrax-heat": _lazy("equations.heat"),
    "lineax-cg": _lazy("equations.conjugate_gradients"),
    "optimistix-bfgs": _lazy("equations.quasi_newton"),
    "optax-maml": _lazy("networks.meta_learning"),
    "linen-vae": _lazy("networks.autoencoder"),
    "linen-cnn": _lazy("networks.classifier"),
    "equinox-lstm": _lazy("networks.wide_recurrence"),
}
