"""A case of every elementwise primitive that kernels have, and edge values to try it on."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
from helpers import FLOATS, INTEGERS
from jax import lax

DTYPES = ["bool", *INTEGERS, *FLOATS]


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
