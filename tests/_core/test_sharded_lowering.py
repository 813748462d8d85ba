"""Sharded programs lowered for GPUs that need not be there."""

import re

import jax
import pytest
from helpers import Bound, cuda_text, kernels_in
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import KINDS

import jax_cwise as cwise

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("kernels_for_small_trees")]


def abstract_mesh(kind, sizes=(4, 2)):
    return AbstractMesh(sizes, ("a", "b"), KINDS[kind])


def sharded(mesh, shape, *spec, dtype="f4"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


def operand_types(text):
    """The operands of each of our custom calls."""
    calls = re.findall(r"custom_call @jax_cwise_.*: \((.*)\) ->", text)
    return [re.findall(r"tensor<(\w+)>", call) for call in calls]


def test_kernels_see_local_shapes():
    mesh = abstract_mesh("explicit")
    x, cond = sharded(mesh, (8, 6), "a", "b"), sharded(mesh, (8,), dtype=bool)
    text = cuda_text(lambda *a: cwise.select(*a, reuse="y"), cond, sharded(mesh, (6,)), x)
    assert operand_types(text) == [["2xi1", "1x3xf32", "2x3xf32"]]
    assert "operand_index = 2" in text

    text = cuda_text(jax.grad(cwise.tree.norm), [x, x, sharded(mesh, (8, 6))])
    assert operand_types(text) == [
        ["2x3xf32", "2x3xf32"],
        ["8x6xf32"],
        ["f32", "2x3xf32", "2x3xf32", "8x6xf32"],
    ]
    assert text.count("stablehlo.all_reduce") == 1


def test_data_parallel_gradients_get_tree_kernels_without_a_collective():
    grads = [sharded(abstract_mesh("explicit"), (8, 6))] * 3
    text = cuda_text(lambda t: cwise.tree.clip_by_global_norm(t, 1.0), grads)
    assert kernels_in(text) == ["l2_loss", "scale"] and "all_reduce" not in text


@pytest.mark.parametrize(
    "kind, manual, local",
    [("auto", "ab", "2x6xf32"), ("explicit", "ab", "2x6xf32"), ("explicit", "a", "2x3xf32")],
)
def test_inside_shard_map(kind, manual, local):
    mesh = abstract_mesh(kind)
    f = jax.shard_map(
        Bound("cuda").reciprocal,
        mesh=mesh,
        in_specs=P("a"),
        out_specs=P("a"),
        axis_names=set(manual),
    )
    x = sharded(mesh, (8, 6), "a", None if "b" in manual else "b")
    assert operand_types(cuda_text(f, x)) == [[local]]


@pytest.mark.parametrize("kind", ["auto", "mixed"])
def test_auto_axes_take_jnp_or_raise(kind):
    x = sharded(abstract_mesh(kind), (8, 6), "a")
    assert kernels_in(cuda_text(cwise.reciprocal, x)) == []
    with pytest.raises(RuntimeError, match=r"would gather.* Explicit axes, or .*shard_map"):
        cuda_text(Bound("cuda").reciprocal, x)


def test_auto_axes_of_size_one_do_not_count():
    x = sharded(abstract_mesh("mixed", (8, 1)), (8, 6), "a")
    assert operand_types(cuda_text(cwise.reciprocal, x)) == [["1x6xf32"]]


@pytest.mark.parametrize("kind", KINDS)
def test_one_device_pays_nothing(kind):
    text = cuda_text(cwise.tree.norm, [sharded(abstract_mesh(kind, (1, 1)), (8, 6), "a")])
    assert kernels_in(text) == ["l2_loss"]
    assert "manual_computation" not in text and "all_reduce" not in text


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_mesh_of_one_gpu(kind):
    ops = Bound("cuda")
    mesh = jax.make_mesh((1, 1), ("a", "b"), KINDS[kind], devices=jax.devices()[:1])

    def f(x):
        return jax.grad(lambda x: ops.tree.norm([ops.clip(x, 0, 4)], axis_name=axis_name))(x)

    with jax.set_mesh(mesh):
        x = jax.device_put(jax.numpy.array([3.0, 4.0]), P("a"))
        axis_name = None
        results = [f(x)]
        axis_name = "a"
        results.append(jax.jit(jax.shard_map(f, in_specs=P("a"), out_specs=P("a")))(x))
    for result in results:
        assert result.tolist() == pytest.approx([0.6, 0.8])
