"""Every primitive that kernels have, in every dtype, against XLA on edge values."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FLOATS, INTEGERS, cuda_text, exact, kernels_in
from jax import lax
from jax.extend.core import Primitive, primitives
from jax.interpreters import batching

import jax_cwise as cwise
from jax_cwise._compiler.ir.primitives import INFO
from jax_cwise._core import compat

DTYPES = ["bool", *INTEGERS, *FLOATS]
IN_KERNELS = {name for name, info in INFO.items() if set(info.kinds) & set("if")}
GENERIC = [
    compat.private("jax._src.interpreters.batching", f"{kind}_batcher")
    for kind in ("vectorized", "broadcast")
]
pytestmark = pytest.mark.x64


def named(names, arity):
    def call(name, *args):
        return getattr(lax, name)(*args[:arity])

    return {name: functools.partial(call, name) for name in names.split() if hasattr(lax, name)}


def cases(dtype):
    """Functions of two arrays, by name. Those that start with ~ are not exact."""
    found = named("eq ne lt le gt ge max min", 2)
    if dtype != "float16":
        found |= {p.name: p.bind for p in (lax.eq_to_p, lax.lt_to_p, lax.le_to_p)}
    found["clamp"] = lambda x, y: lax.clamp(y, x, lax.max(x, y))
    found["select"] = lambda x, y: lax.select_n((x > y).astype("i4") + (x >= y), x, y, x)
    found |= {f"to {d}": lambda x, _, d=d: x.astype(d) for d in DTYPES if d != dtype}
    if dtype not in FLOATS:
        found |= named("bitwise_and bitwise_or bitwise_xor", 2) | named("bitwise_not", 1)
    if dtype == "bool":
        return found
    bits = f"{'i' if dtype[0] == 'u' else 'u'}{jnp.dtype(dtype).itemsize}"
    found["bitcast"] = lambda x, _: lax.bitcast_convert_type(x, bits)
    found |= named("add sub mul rem", 2) | named("neg sign square one_minus_square", 1)
    found |= {} if dtype[0] == "u" else named("abs", 1)
    if dtype in INTEGERS:
        found |= named("div shift_left shift_right_logical shift_right_arithmetic", 2)
        return found | named("population_count clz", 1) | {"cube": lambda x, _: x**3}
    found |= named("floor ceil round is_finite", 1) | {"rint": lambda x, _: jnp.rint(x)}
    rounded = named("div pow atan2", 2) | named("sqrt rsqrt cbrt exp exp2 expm1 log log2 log1p", 1)
    rounded |= named("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", 1)
    rounded |= named("logistic erf erfc erf_inv", 1)
    rounded |= {f"power {n}": lambda x, _, n=n: lax.integer_pow(x, n) for n in (-2, 0, 5)}
    rounded |= named("bessel_i0e bessel_i1e", 1)
    # XLA is not exact at their zeros, and its digamma of 0 depends on its version.
    rounded["lgamma"] = lambda x, _: lax.lgamma(x) + 9
    rounded["digamma"] = lambda x, _: lax.digamma(jnp.where(x == 0, 1, x)) + 9
    found |= named("nextafter", 2) if jnp.dtype(dtype).itemsize > 2 else {}
    rounded["integer exponent"] = lambda x, y: lax.pow(x, (y > 1).astype("i4") * 3)
    return found | {f"~{name}": f for name, f in rounded.items()}


def edge_pairs(dtype):
    if dtype == "bool":
        values = [False, True]
    elif dtype in INTEGERS:
        limits = np.iinfo(dtype)
        values = [0, 1, 2, 7, limits.bits - 1, limits.bits, 100, limits.max, limits.max // 2 + 1]
        values += [-1, -7, limits.min] if limits.min else []
    else:
        values = [
            s * v for v in (0.0, 1e-3, 0.5, 1, 1.5, 2.5, 7, 300, 3e9, np.inf) for s in (1, -1)
        ]
        values.append(np.nan)
    with np.errstate(over="ignore"):
        return tuple(np.array(list(itertools.product(values, repeat=2)), jnp.dtype(dtype)).T)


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
