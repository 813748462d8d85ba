"""What programs hold when lowered for a GPU. None of this needs one."""

import jax
import jax.numpy as jnp
import pytest
from helpers import GRAD_OPS, cuda_text, kernels_in, largest_broadcast

import jax_cwise as cwise

pytestmark = pytest.mark.kernels


def array(*shape, dtype="f4"):
    return jax.ShapeDtypeStruct(shape, dtype)


x, scalar, row = array(8, 32), array(), array(32)
flag, flags = array(dtype=bool), array(8, dtype=bool)


def backward(f, argnums):
    """The cotangents of some of `f`'s arguments, from that of its result."""

    def cotangents(cotangent, *args):
        def g(*chosen):
            given = dict(zip(argnums, chosen, strict=True))
            return f(*(given.get(i, arg) for i, arg in enumerate(args)))

        return jax.vjp(g, *(args[i] for i in argnums))[1](cotangent)

    return cotangents


PROGRAMS = {
    "reciprocal": (cwise.reciprocal, (x,), ["reciprocal"]),
    **{name: (getattr(cwise, name), (x, x), [name]) for name in GRAD_OPS},
    "l2_loss": (cwise.l2_loss, (x,), ["l2_loss"]),
    "select scalar": (cwise.select, (flag, x, x), ["select"]),
    "select rows": (cwise.select, (flags, row, x), ["select"]),
    "select scalar branch": (cwise.select, (flags, x, scalar), ["select"]),
    "clip scalars": (cwise.clip, (x, scalar, scalar), ["clip"]),
    "clip one bound": (cwise.clip, (x, x), ["clip"]),
    "clip rows": (cwise.clip, (x, row, array(8, 1)), ["clip"]),
    "clip channels": (cwise.clip, (array(4, 8, 32), array(8, 1)), ["clip"]),
    "grad reciprocal": (backward(cwise.reciprocal, [0]), (x, x), ["reciprocal", "reciprocal_grad"]),
    "grad tanh_grad dy": (backward(cwise.tanh_grad, [1]), (x, x, x), ["tanh_grad"]),
    "grad l2_loss": (jax.grad(cwise.l2_loss), (x,), ["scale"]),
    "grad select": (backward(cwise.select, [1, 2]), (x, flags, x, x), ["select"] * 2),
    "grad clip": (backward(cwise.clip, [0]), (x, x, scalar, scalar), ["clip_tangent"]),
    "grad bounds": (backward(cwise.clip, [1, 2]), (x, x, scalar, scalar), ["clip_tangent"] * 2),
    "vmap select": (jax.vmap(cwise.select), (flags, x, x), ["select"]),
    "vmap select one row": (jax.vmap(cwise.select, (0, None, 0)), (flags, row, x), ["select"]),
    "vmap select rows": (
        jax.vmap(cwise.select, (None, 0, 0)),
        (flags, array(4, 8, 32), array(4, 8, 32)),
        ["select"],
    ),
    "vmap select axis 1": (
        jax.vmap(cwise.select, 1),
        (array(8, 4, dtype=bool), array(8, 4, 32), array(8, 4, 32)),
        ["select"],
    ),
    "vmap clip": (jax.vmap(cwise.clip), (x, array(8), array(8)), ["clip"]),
    "vmap clip bounds": (jax.vmap(cwise.clip, (None, 0, None)), (row, array(8), scalar), ["clip"]),
    "vmap tanh_grad": (jax.vmap(cwise.tanh_grad, (None, 0)), (row, x), ["tanh_grad"]),
    "vmap l2_loss": (jax.vmap(jax.vmap(cwise.l2_loss)), (array(4, 8, 32),), ["l2_loss"]),
    "grad vmap l2_loss": (backward(jax.vmap(cwise.l2_loss), [0]), (array(8), x), ["scale"]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_runs_in_kernels_without_a_broadcast(name):
    f, args, kernels = PROGRAMS[name]
    text = cuda_text(f, *args)
    assert kernels_in(text) == kernels
    assert largest_broadcast(text) <= 8
    assert "stablehlo.while" not in text


def test_second_derivatives_run_in_kernels():
    text = cuda_text(backward(cwise.sigmoid_grad, [0]), x, x, x)
    assert set(kernels_in(text)) == {"product"}


def test_vmap_over_an_inner_axis_does_not_transpose():
    f = jax.vmap(cwise.clip, (1, 0, None), 1)
    assert "tensor<32x8x" not in cuda_text(f, x, row, scalar)


def chain(x, implementation):
    y = cwise.clip(
        cwise.reciprocal(x, implementation=implementation), 0, 1, implementation=implementation
    )
    return cwise.l2_loss(y, implementation=implementation)


def test_rules_keep_the_implementation():
    text = cuda_text(jax.vmap(jax.hessian(lambda x: chain(x, "xla"))), x)
    assert "custom_call" not in text
    gradient = jax.jit(jax.vmap(jax.grad(lambda x: chain(x, "cuda"))))
    assert "implementation=None" not in str(gradient.trace(x).jaxpr)


@pytest.mark.parametrize("platform", ["cpu", "rocm", "tpu"])
def test_other_platforms_take_jnp(platform):
    lowered = (
        jax.jit(jax.grad(lambda x: chain(x, None))).trace(x).lower(lowering_platforms=(platform,))
    )
    assert "custom_call" not in lowered.as_text()


def test_reuse_aliases_an_operand_of_the_results_shape():
    def aliases(reuse, *args):
        text = cuda_text(lambda *args: cwise.select(*args, reuse=reuse), *args)
        return [i for i in range(3) if f"operand_index = {i}" in text]

    assert aliases(None, flags, x, x) == []
    assert aliases("x", flags, x, x) == [1]
    assert aliases("y", flags, row, x) == [2]
    assert aliases("x", flags, row, x) == []


def test_packed_dtypes_have_no_kernel():
    packed = array(8, dtype=jnp.int4)
    assert kernels_in(cuda_text(cwise.select, flags, packed, packed)) == []
    with pytest.raises(RuntimeError, match="int4 packs several elements in a byte"):
        cuda_text(lambda *args: cwise.select(*args, implementation="cuda"), flags, packed, packed)
