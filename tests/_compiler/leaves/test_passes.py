"""The passes can be read one by one, and the plan shows all that runs."""

import logging

import jax
import jax.numpy as jnp
import pytest
from helpers import cuda_text, kernels_in
from jax import lax

import jax_cwise as cwise

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("standard_promotion")]

TREE = [jax.ShapeDtypeStruct((3 + i,), "f4") for i in range(6)]


def normalise(tree):
    norm = jnp.sqrt(sum(jnp.sum(x * x) for x in tree))
    return [x / norm for x in tree]


def shown_by_each_pass(caplog, f):
    with caplog.at_level(logging.DEBUG, "jax_cwise.passes"):
        cwise.jit(f, donate_argnums=0).explain(TREE)
    return [record.args for record in caplog.records if record.name == "jax_cwise.passes"]


def test_each_pass_is_shown(caplog):
    shown = dict(shown_by_each_pass(caplog, normalise))
    assert list(shown) == ["import", "simplify", "shard", "partition", "memory", "emit"]
    assert shown["import"].count("= add(") == 6 and shown["simplify"].count("# fold") == 1
    assert shown["partition"].count("kernel\n") == shown["emit"].count("= kernel(") == 3
    assert shown["memory"].count("overwrites") == 6


def test_importing_keeps_shapes_and_control_flow_and_is_done_once(caplog):
    def f(tree):
        step = jax.jit(lambda _, tree: [(x[None] + jnp.ones((1, x.size)))[0] for x in tree])
        return lax.fori_loop(0, 3, step, tree)

    # Without a GPU, the plan for the CPU follows.
    outer, inner, *_ = (text for name, text in shown_by_each_pass(caplog, f) if name == "import")
    assert "scan, given" in outer and "jit(" not in outer
    assert outer.count("broadcast_in_dim") == inner.count("broadcast_in_dim") == 12


def test_the_kernel_that_takes_results_out_of_a_vector_is_in_the_plan():
    sums = cwise.fuse(lambda tree: [x.sum() for x in tree])
    report = sums.explain(TREE)
    assert "takes 6 results out of a vector" in report
    assert report.count("launches:") == len(kernels_in(cuda_text(sums, TREE))) == 2
    assert sums.generated_source(TREE).count("__global__") == 2
