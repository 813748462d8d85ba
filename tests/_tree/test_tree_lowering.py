"""How many custom calls a tree takes. None of this needs a GPU."""

import jax
import jax.numpy as jnp
import pytest
from helpers import cuda_text, kernels_in, largest_broadcast

import jax_cwise as cwise

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("kernels_for_small_trees")]


def tree(count, rows=(), dtypes=("f4", "bfloat16")):
    return [
        jax.ShapeDtypeStruct((*rows, 16 + i % 3), dtypes[i % len(dtypes)]) for i in range(count)
    ]


def gradient(f, argnums=0):
    return jax.grad(lambda *args: cwise.tree.l2_loss(f(*args)), argnums)


flags = jax.ShapeDtypeStruct((4,), bool)
rows = tree(30, (4,))

PROGRAMS = {
    "norm": (cwise.tree.norm, (tree(5000),), ["l2_loss"]),
    "norms": (lambda t: cwise.tree.norm(t, per_leaf=True), (rows,), ["l2_loss", "norm"]),
    "all_finite": (cwise.tree.all_finite, (rows,), ["all_finite"]),
    "vmap norm": (jax.vmap(cwise.tree.norm), (rows,), ["l2_loss"]),
    "grad norm": (jax.grad(cwise.tree.norm), (rows,), ["l2_loss", "scale"]),
    "grad norms": (
        gradient(lambda t: cwise.tree.norm(t, per_leaf=True)),
        (rows,),
        ["l2_loss", "norm", "scale", "over_norm", "scale"],
    ),
    "select": (cwise.tree.select, (flags, tree(30), rows), ["select"]),
    "vmap select": (jax.vmap(cwise.tree.select, (0, None, 0)), (flags, tree(30), rows), ["select"]),
    "grad select": (
        gradient(cwise.tree.select, 2),
        (flags, rows, rows),
        ["select", "scale", "select"],
    ),
    "clip": (cwise.tree.clip, (rows, 0.0, 1.0), ["clip"] * 2),
    "grad bound": (
        gradient(cwise.tree.clip, 1),
        (tree(30, dtypes=["f4"]), 0.0, 1.0),
        ["clip", "scale", "clip_tangent", "sum"],
    ),
    "clip_by_global_norm": (cwise.tree.clip_by_global_norm, (rows, 1.0), ["l2_loss", "scale"]),
    "grad clip_by_global_norm": (
        gradient(lambda t: cwise.tree.clip_by_global_norm(t, 1.0)[0]),
        (rows,),
        ["l2_loss", "scale", "scale", "scale", "dot", "scale"],
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_calls_do_not_grow_with_the_leaves(name):
    f, args, kernels = PROGRAMS[name]
    text = cuda_text(f, *args)
    assert sorted(kernels_in(text)) == sorted(kernels)
    assert largest_broadcast(text) <= 4
    assert "concatenate" not in text and "stablehlo.reduce" not in text


def test_optax_leaves_the_scaling_to_xla():
    text = cuda_text(cwise.optax.clip_by_global_norm(1.0).update, rows, None)
    assert kernels_in(text) == ["l2_loss"]


@pytest.mark.parametrize(
    "f",
    [
        lambda t: cwise.tree.clip(t, 0, 1)[3],
        lambda t: cwise.tree.select(jnp.ones(4, bool), t, t)[3],
        lambda t: cwise.tree.norm(t, per_leaf=True)[3],
    ],
)
def test_unused_leaves_are_dropped(f):
    assert "%arg1" not in cuda_text(f, rows)


def test_every_reused_leaf_is_aliased():
    text = cuda_text(lambda *args: cwise.tree.select(*args, reuse="y"), flags, tree(30), rows)
    assert text.count("operand_index") == 30


def test_a_packed_leaf_costs_the_others_nothing():
    mixed = tree(6, (4,), ("f4", "int4"))
    assert kernels_in(cuda_text(cwise.tree.select, flags, mixed, mixed)) == ["select"]
