"""Rules of the compiler's design that no import contract can state."""

import ast
import collections
import logging
import pathlib
import re
import subprocess
import sys

import jax.numpy as jnp
import pytest
from jax import lax
from loop_helpers import ROWS, check, normal

import jax_cwise as cwise
from jax_cwise._compiler.cuda.target import Cuda
from jax_cwise._compiler.ir import primitives, unsupported
from jax_cwise._compiler.loops import passes
from jax_cwise._compiler.loops.lowering import rules, team_rules
from jax_cwise._compiler.loops.nest import definitions, labels

PACKAGE = pathlib.Path(cwise.__file__).parent
PAGE = pathlib.Path(__file__).parents[2] / "docs" / "inside-loops.md"


def trees_in(folder):
    return [(path, ast.parse(path.read_text())) for path in sorted(folder.rglob("*.py"))]


def test_a_types_name_has_one_meaning():
    homes = collections.defaultdict(list)
    for path, tree in trees_in(PACKAGE / "_compiler"):
        classes = [x.name for x in tree.body if isinstance(x, ast.ClassDef)]
        assigned = [ast.unparse(x.targets[0]) for x in tree.body if isinstance(x, ast.Assign)]
        for name in (x.lstrip("_") for x in classes + assigned):
            if re.fullmatch(r"[A-Z][a-z]\w*", name):
                homes[name].append(path.name)
    assert "Program" in homes
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


@pytest.mark.parametrize("folder", ["ir", "kernel", "loops"])
def test_only_a_target_knows_cpp(folder):
    trees = trees_in(PACKAGE / "_compiler" / folder)
    constants = [
        x.value for _, tree in trees for x in ast.walk(tree) if isinstance(x, ast.Constant)
    ]
    cpp = re.compile(r"\w::\w|_cast<|\{0\}|;$|unsigned|threadIdx")
    assert constants and not [x for x in constants if isinstance(x, str) and cpp.search(x)]


def test_each_primitive_with_labels_has_a_rule():
    assert team_rules.RULES.keys() < rules.RULES.keys() == labels.LABELLERS.keys()


@pytest.mark.cuda
@pytest.mark.usefixtures("kernels_for_short_loops")
def test_loops_are_planned_without_leaves(monkeypatch):
    def f(x, tree):
        def branch(x):
            return lax.fori_loop(0, 9, lambda _, x: jnp.sin(x), 2 * x)

        return lax.cond(x.sum() < 99, branch, jnp.cos, x), [y * y + 1 for y in tree]

    arguments = normal(ROWS), [normal(i + 2) for i in range(20)]
    assert "kernel 1: 20 leaves" in cwise.jit(f).explain(*arguments)
    monkeypatch.setattr(Cuda, "fuses_leaves", False)
    report = check(f, *arguments)
    assert "kernel 1" not in report and "not fused" not in report


@pytest.mark.kernels
@pytest.mark.usefixtures("standard_promotion")
def test_the_manual_follows_a_loop_through_every_pass(caplog):
    text = PAGE.read_text()
    with caplog.at_level(logging.DEBUG, "jax_cwise.passes"):
        exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {})
    logged = [x.args for x in caplog.records if x.name == "jax_cwise.passes"]
    shown = {name: listing.strip() for name, listing in reversed(logged)}

    for one_pass in (*passes.PASSES, *passes.KERNEL_PASSES, *Cuda().last_passes):
        assert one_pass.__name__ in shown and f"**`{one_pass.__name__}`**" in text
    listings = dict(re.findall(r'```text title="(\w+)"\n(.*?)\n```', text, re.DOTALL))
    del listings["import"]  # That one is JAX's to change.
    assert len(listings) > 5
    for name, listing in listings.items():
        assert re.sub(r"%\d+", "%", listing) == re.sub(r"%\d+", "%", shown[name])


# These never reach a nest: they are inlined, dropped as identities, or are control flow.
OPENED = {"cond", "scan", "while", "jit", "remat2", "platform_index", "eval_jaxpr", "closed_call"}
OPENED |= {"call", "core_call", "custom_jvp_call", "custom_vjp_call"}
PRIMITIVES_OF_JAX = """
import gc, jax, jax.numpy, jax.scipy.linalg, jax.scipy.sparse.linalg, jax.scipy.special
from jax.extend.core import Primitive
print(*{x.name for x in gc.get_objects() if isinstance(x, Primitive)})
"""


def test_each_primitive_of_jax_has_a_rule_or_a_reason():
    """A release of JAX that adds a primitive fails this, until someone has decided about it."""
    names = set(
        subprocess.check_output([sys.executable, "-c", PRIMITIVES_OF_JAX], text=True).split()
    )
    identities = {
        x for x, info in primitives.INFO.items() if primitives.Trait.IDENTITY in info.traits
    }
    supported = {*labels.LABELLERS, *definitions.DEFINITIONS, *identities, *OPENED}
    assert len(names) > 200 and names - supported - unsupported.REASONS.keys() == set()
    assert supported.isdisjoint(unsupported.REASONS)
