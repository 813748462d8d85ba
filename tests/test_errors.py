import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import GRAD_OPS

import jax_cwise as cwise

f32, i32, u8, b = (np.ones((2, 3), dtype) for dtype in ("f4", "i4", "u1", bool))
f8 = np.ones(3, jnp.float8_e5m2)

CASES = [
    (TypeError, "reciprocal: x must be float16.*signed integer.*got uint8", "reciprocal", u8),
    (TypeError, "reciprocal: x must .* got bool", "reciprocal", b),
    (TypeError, "reciprocal: x must .* got float8_e5m2", "reciprocal", f8),
    (TypeError, "reciprocal: x must be an array or a scalar; got list", "reciprocal", [1.0]),
    (TypeError, "reciprocal: x must be an array or a scalar; got NoneType", "reciprocal", None),
    *[(TypeError, f"{op}: y and dy must be .* got int32", op, i32, i32) for op in GRAD_OPS],
    *[(ValueError, rf"{op}: y and dy .* \(2, 3\) and \(\)", op, f32, 1.0) for op in GRAD_OPS],
    (TypeError, "sqrt_grad: y and dy must have a common dtype", "sqrt_grad", f32, f8),
    (TypeError, "l2_loss: x must be .* got int32", "l2_loss", i32),
    (TypeError, "l2_loss: x must be .* got complex64", "l2_loss", f32.astype("c8")),
    (TypeError, "select: cond must be bool; got int32", "select", i32, f32, f32),
    (ValueError, r"select: cond .* leading .* \(2, 3\); got shape \(3,\)", "select", b[0], f32, 0),
    (ValueError, r"select: cond .* got shape \(2, 3\)", "select", b, f32[0], f32[0]),
    (ValueError, r"select: cond .* got shape \(2,\)", "select", b[:, 0], f32[:1], f32[:1]),
    (ValueError, r"select: x and y .* \(2, 3\) and \(3, 2\)", "select", True, f32, f32.T),
    (ValueError, r"select: y must be within \[0, 255\].* got 300", "select", b, u8, 300),
    (ValueError, r"select: x must be within \[0, 255\].* got -1", "select", b, -1, u8),
    (TypeError, "clip: x must be .* got complex64", "clip", f32.astype("c8"), 0, 1),
    (TypeError, "clip: x must be .* got bool", "clip", b, 0, 1),
    (TypeError, "clip: min, for x of dtype int32, must be an integer.*float32", "clip", i32, 0.5),
    (TypeError, "clip: max, for x of dtype uint8, must .* got float32", "clip", u8, 0, f32),
    (TypeError, "clip: min, .* got complex64", "clip", f32, 1j),
    (TypeError, "clip: max must be an array or a scalar; got list", "clip", f32, 0, [1]),
    (ValueError, r"clip: min must leave some of \[0, 255\].* got 256", "clip", u8, 256),
    (ValueError, r"clip: max must leave some of \[0, 255\].* got -1", "clip", u8, None, -1),
    (ValueError, r"clip: x must be within \[0, 255\].* got 300", "clip", 300, np.uint8(0)),
    (ValueError, r"clip: min must broadcast to \(3,\).* \(2, 3\)", "clip", f32[0], f32),
    (ValueError, r"clip: max must broadcast to \(2, 3\).* \(2,\)", "clip", f32, 0, f32[:, 0]),
    (ValueError, r"clip: max must broadcast to \(1, 3\).* \(2, 3\)", "clip", f32[:1], 0, f32),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: re.sub(r"\W+", "-", case[1]))
def test_bad_arguments(case):
    error, message, name, *args = case
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: getattr(cwise, name)(*args))


CALLS = {
    "reciprocal": (f32,),
    **dict.fromkeys(GRAD_OPS, (f32, f32)),
    "select": (b, f32, f32),
    "clip": (f32, 0, 1),
    "l2_loss": (f32,),
}


@pytest.mark.parametrize("name", CALLS)
def test_bad_implementation(name):
    with pytest.raises(ValueError, match=f"{name}: implementation must be None, .* got 'gpu'"):
        getattr(cwise, name)(*CALLS[name], implementation="gpu")


@pytest.mark.parametrize("name", [name for name in CALLS if name != "l2_loss"])
def test_bad_reuse(name):
    with pytest.raises(ValueError, match=f"{name}: reuse must be None or '[xy]'.* got 'cond'"):
        getattr(cwise, name)(*CALLS[name], reuse="cond")


@pytest.mark.parametrize("dtype", ["int32", "complex64", "no such dtype"])
def test_bad_result_dtype(dtype):
    with pytest.raises(TypeError, match=f"l2_loss: dtype must be float16.* got {dtype}"):
        cwise.l2_loss(f32, dtype=dtype)


def test_keys_go_with_keys_only():
    key = jax.random.key(0)
    with pytest.raises(TypeError, match="select: x and y must have a common dtype; got key<fry>"):
        cwise.select(True, key, 0)
    with pytest.raises(TypeError, match=r"clip: x must be .* got key<fry>"):
        cwise.clip(key, 0, 1)


@pytest.mark.parametrize("name", CALLS)
def test_cuda_never_falls_back(name):
    traced = jax.jit(lambda: getattr(cwise, name)(*CALLS[name], implementation="cuda")).trace()
    with pytest.raises(RuntimeError, match=f"{name} with implementation='cuda'.* lowered for cpu"):
        traced.lower(lowering_platforms=("cpu",))
