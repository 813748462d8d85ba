"""Every primitive that kernels have, in every dtype, against XLA on edge values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FLOATS, cuda_text, exact, kernels_in
from jax import lax
from jax.extend.core import Primitive, primitives
from jax.interpreters import batching
from primitive_cases import DTYPES, cases, edge_pairs

import jax_cwise as cwise
from jax_cwise._compiler.ir.primitives import INFO
from jax_cwise._core import compat

IN_KERNELS = {name for name, info in INFO.items() if set(info.kinds) & set("if")}
GENERIC = [
    compat.private("jax._src.interpreters.batching", f"{kind}_batcher")
    for kind in ("vectorized", "broadcast")
]
pytestmark = pytest.mark.x64


def batches(dtype):
    """Functions that apply a few cases to two twin leaves, which makes one kernel of them."""
    items = list(cases(dtype).items())
    for start in range(0, len(items), 4):

        def f(leaves, own=items[start : start + 4]):
            return [{name: case(*leaf) for name, case in own} for leaf in leaves]

        yield f


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.sweep(every=3)
def test_every_case_compiles(dtype):
    leaves = [edge_pairs(dtype)] * 2
    with jax.numpy_dtype_promotion("standard"):
        for f in [*batches(dtype), reductions]:
            fused = cwise.fuse(f, implementation="cuda")
            assert "not an elementwise" not in fused.explain(leaves)
            assert "fuse" in kernels_in(cuda_text(fused, leaves))


def test_the_cases_cover_the_tables():
    with jax.numpy_dtype_promotion("standard"):
        traced = [
            jax.make_jaxpr(f)(*edge_pairs(d))
            for d in ("int8", "float32")
            for f in cases(d).values()
        ]
    names = {eqn.primitive.name for jaxpr in traced for eqn in jaxpr.eqns}
    assert (IN_KERNELS & set(exported_primitives())) - names == {"add_any", "copy", "complex"}


# What stays with XLA, though it is elementwise.
LEFT_OUT = """
    conj real imag reduce_precision mulhi
    threefry2x32 random_seed random_fold_in random_bits random_split
    polygamma zeta igamma igammac igamma_grad_a regularized_incomplete_beta
    sinpi cospi tanpi asinpi acospi atanpi atan2pi exp2m1 log2p1 fma fmuladd polynomial
"""
HANDLED_APART = """
    select_n convert_element_type bitcast_convert_type integer_pow round copy stop_gradient name
    stage
"""


def exported_primitives():
    found = [*vars(lax).values(), *vars(primitives).values()]
    return {p.name: p for p in found if isinstance(p, Primitive)}


def is_elementwise(primitive):
    """JAX gives such primitives one of two batching rules."""
    return getattr(batching.fancy_primitive_batchers.get(primitive), "func", None) in GENERIC


def test_jax_has_gained_no_elementwise_primitive_unnoticed():
    elementwise = {name for name, p in exported_primitives().items() if is_elementwise(p)}
    assert {"sin", "add", "lgamma"} <= elementwise
    assert not elementwise - IN_KERNELS - {*LEFT_OUT.split(), *HANDLED_APART.split()}


def plain_jit(f):
    """With the CPU's usual emitters. The quicker ones that conftest.py picks cannot clamp bools."""
    usual = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else None
    return jax.jit(f, compiler_options=usual)


def differs(name, actual, expected):
    if actual.dtype.name not in FLOATS:
        return actual != expected
    info, a, b = jnp.finfo(actual.dtype), exact(actual), exact(expected)
    if not name.startswith("~"):
        return ~((a == b) & (np.signbit(a) == np.signbit(b)) | np.isnan(a) & np.isnan(b))
    eps = 4 if actual.dtype.itemsize == 2 else 64
    return ~np.isclose(a, b, eps * float(info.eps), float(info.tiny), equal_nan=True)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES)
def test_edge_values_as_in_xla(dtype):
    x, y = edge_pairs(dtype)
    wrong = {}
    with jax.numpy_dtype_promotion("standard"):
        for f in batches(dtype):
            actual = jax.device_get(cwise.fuse(f, implementation="cuda")([(x, y)] * 2)[1])
            for name, expected in jax.device_get(plain_jit(f)([(x, y)])[0]).items():
                if (bad := differs(name, actual[name], expected)).any():
                    wrong[name] = [str(v[bad][:3]) for v in (x, y, actual[name], expected)]
    assert not wrong, str(wrong)


def reductions(leaves):
    names = ["max", "min"] + ["sum"] * (leaves[0][0].dtype != bool)
    names += ["and", "or"] * (leaves[0][0].dtype.name not in FLOATS)
    return [[getattr(lax, f"reduce_{name}")(x, (0,)) for name in names] for x, _ in leaves]


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES)
def test_reductions_as_in_xla(dtype):
    x, y = edge_pairs(dtype)
    arrays = [x, y[:3], np.tile(x[-1:], 9000), np.tile(x[:1], 50_000)]
    if dtype in FLOATS:
        arrays = [x, np.array([1, -3, 2], x.dtype), np.full(9000, -np.inf, x.dtype)]
    leaves = [(array, None) for array in arrays]
    actual = cwise.fuse(reductions, implementation="cuda")(leaves)
    for a, b in zip(*map(jax.tree.leaves, (actual, jax.jit(reductions)(leaves))), strict=True):
        assert a.dtype == b.dtype and not differs("", np.asarray(a), np.asarray(b))
