"""A release of JAX that moves or changes something private costs a feature, and never a program."""

import pathlib
import re
import subprocess
import sys

import pytest

import jax_cwise

PROGRAM = """
import importlib, sys, tempfile, types, warnings
import jax, jax.numpy as jnp, numpy as np
from jax import lax, random
fate, names = sys.argv[1], sys.argv[2:]
jax.config.update("jax_compilation_cache_dir", (folder := tempfile.TemporaryDirectory()).name)
warnings.filterwarnings("error", ".*found a bug")

class Changed:
    \"\"\"A module of JAX's, as the package sees it.\"\"\"
    def __init__(self, module): vars(self)["module"] = module
    def __getattr__(self, name):
        if not any(name.startswith(x) for x in names): return getattr(self.module, name)
        if fate == "moved": raise AttributeError(name)
        return lambda *, a_new_parameter: None

import_module = importlib.import_module
def import_changed(name, *rest):
    is_ours = sys._getframe(1).f_globals["__name__"] == "jax_cwise._core.compat"
    return Changed(import_module(name)) if is_ours else import_module(name, *rest)
importlib.import_module = import_changed
import jax_cwise as cwise

def f(packed, key):
    x, tree = packed.unpack()
    def step(x, key):
        drawn = random.gamma(key, 2.0, x.shape) + random.poisson(random.clone(key), 3.0)
        return jnp.sin(x) + lax.stop_gradient(drawn) + jnp.linalg.qr(jnp.eye(2))[1][0, 0], None
    x = lax.scan(step, x, random.split(key, 3))[0]
    return lax.fori_loop(0, 99, lambda _, x: jnp.cos(x), x).sum() + sum(map(jnp.sum, tree))

def results(jit):
    def loss(x, key): return jit(f)(cwise.pack((x, [x, 2 * x])), key)
    return jax.vmap(jax.value_and_grad(loss), (0, None))(jnp.eye(2), random.key(0))

for ours, plain in zip(results(cwise.jit), results(jax.jit)):
    np.testing.assert_allclose(ours, plain, 1e-5)
traced = cwise.jit(f).trace(cwise.pack((jnp.ones(64), [])), random.key(0))
traced.lower(lowering_platforms=("cuda",))

from jax_cwise._core import compiler_options
lowered = jax.jit(jnp.sin).lower(1.0)
compiler_options.propose(lowered.compiler_ir(), {})
assert lowered.compile()(0.0) == 0
"""

SOURCE = "".join(x.read_text() for x in pathlib.Path(jax_cwise.__file__).parent.rglob("*.py"))
NAMES = {*re.findall(r'\bprivate\(\s*[\w."]+,\s*"(\w+)"', SOURCE)}
NAMES |= {"layout_constraint", "sharding_constraint", "relayout"}
# Without these, nothing is fused on JAX 0.10, which would hide the rest.
OF_CALLS = {"jvp_jaxpr", "backward_pass", "batch_jaxpr2", "partial_eval_jaxpr_nounits_fwd"}


def run_without(fate, names):
    run = subprocess.run([sys.executable, "-P", "-c", PROGRAM, fate, *names], capture_output=True)
    assert run.returncode == 0, run.stderr.decode()[-3000:]


@pytest.mark.kernels
@pytest.mark.parametrize("fate", ["moved", "changed"])
@pytest.mark.parametrize("names", [NAMES - OF_CALLS, OF_CALLS], ids=["most", "of calls"])
def test_many_at_once(fate, names):
    assert OF_CALLS < NAMES and len(NAMES) > 20
    run_without(fate, names)


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.parametrize("fate", ["moved", "changed"])
@pytest.mark.parametrize("name", sorted(NAMES))
def test_each_alone(fate, name):
    run_without(fate, [name])
