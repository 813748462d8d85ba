"""The table of the libraries that the benchmark tries, with a CPU and a GPU side by side."""

import importlib.metadata
from collections.abc import Mapping

from contenders import OURS, PLAIN
from contest import Figures
from loop_tables import Results, speed_text
from pages import table

# For each program, its library's distribution, and what it does.
PROGRAMS = {
    "adaptive-ensemble": ("diffrax", "An ensemble of adaptive solves"),
    "robertson": ("diffrax", "An ensemble of stiff solves"),
    "sde": ("diffrax", "An ensemble of SDEs"),
    "neural-ode": ("diffrax", "Training a neural ODE"),
    "curve-fits": ("optimistix", "Thousands of curve fits"),
    "numpyro-nuts": ("numpyro", "NUTS on many chains"),
    "blackjax-nuts": ("blackjax", "NUTS on many chains"),
    "hierarchical": ("blackjax", "A hierarchical model, with many chains"),
    "hierarchical-4": ("blackjax", "A larger one, with four chains"),
    "dynamax-kalman": ("dynamax", "A Kalman filter"),
    "dynamax-kalman-gradient": ("dynamax", "Its gradient"),
    "dynamax-hmm-gradient": ("dynamax", "The gradient of a hidden Markov model"),
    "tinygp": ("tinygp", "The gradient of a light curve's likelihood"),
    "mjx-cartpole": ("mujoco-mjx", "A cartpole"),
    "brax-pendulum": ("brax", "A pendulum"),
    "brax-hopper": ("brax", "A hopper"),
    "rollouts": ("gymnax", "Rollouts of small policies"),
    "ppo-iteration": ("gymnax", "An iteration of PPO"),
    "pgx-connect-four": ("pgx", "Connect four"),
    "jumanji-snake": ("jumanji", "Snake"),
    "xminigrid": ("xminigrid", "An empty grid"),
    "mctx": ("mctx", "Gumbel MuZero"),
    "jaxley": ("jaxley", "A branched cell"),
    "jaxley-gradient": ("jaxley", "Its gradient"),
    "lineax-cg": ("lineax", "CG on small systems"),
    "ott-sinkhorn": ("ott-jax", "Sinkhorn on small clouds"),
    "dynamiqs": ("dynamiqs", "A master equation"),
    "optax-ctc": ("optax", "The gradient of the CTC loss"),
}


def versions_for(names: list[str]) -> dict[str, str]:
    """Returns the installed version of each library that these programs use."""
    libraries = (PROGRAMS[name][0] for name in names if name in PROGRAMS)
    return {x: importlib.metadata.version(x) for x in libraries}


def libraries(on_a_cpu: Results, on_a_gpu: Results, versions: Mapping[str, str]) -> str:
    def gain(own: Mapping[str, Figures] | None) -> str:
        if own is None:
            return "not timed"
        if not own[OURS].estimates:
            return "no kernel"
        return speed_text(own[OURS].speed_against(own[PLAIN]), target=0)

    rows = (
        [
            f"{library} {versions[library]}",
            f"{work} (`{name}`)",
            *(gain(x.get(name)) for x in (on_a_cpu, on_a_gpu)),
        ]
        for name, (library, work) in PROGRAMS.items()
        if library in versions
    )
    return table(["Library", "Program", "CPU", "GPU"], rows)
