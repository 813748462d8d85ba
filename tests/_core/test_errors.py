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


TREE_CASES = [
    (TypeError, r"tree.norm: tree\['a'\]\[1\] must be float16.* int32", "norm", {"a": [f32, i32]}),
    (TypeError, r"tree.l2_loss: tree\[0\] must be .* got bool", "l2_loss", [b]),
    (TypeError, r"tree\['name'\]", "all_finite", {"name": "dense"}),
    (TypeError, r"tree.clip: tree\[1\] must be .* got bool", "clip", [f32, b], 0, 1),
    (TypeError, r"tree.clip: min, for tree\[1\] of dtype int32, must", "clip", [f32, i32], 0.5),
    (ValueError, r"tree.clip: min must leave .* tree\[1\]'s dtype uint8", "clip", [f32, u8], 256),
    (ValueError, r"tree.clip: max must be a scalar; got shape \(2, 3\)", "clip", [f32], 0, f32),
    (TypeError, r"global_norm: tree\[0\] must be .* got int32", "clip_by_global_norm", [i32], 1),
    (ValueError, "max_norm must not be negative; got -1", "clip_by_global_norm", [f32], -1),
    (ValueError, "max_norm must be a scalar", "clip_by_global_norm", [f32], f32),
    (TypeError, "max_norm must be .* got complex64", "clip_by_global_norm", [f32], 1j),
    (ValueError, r"x has .*\['b'\].* y has .*\['c'\]", "select", True, {"b": 1.0}, {"c": 1.0}),
    (
        ValueError,
        r"x has no leaf where y has leaf '\[1\]'",
        "select",
        True,
        [1.0, None],
        [1.0, 2.0],
    ),
    (ValueError, "x and y must have one structure; got PyTreeDef", "select", True, [1.0], (1.0,)),
    (ValueError, r"axes of x\[1\] and y\[1\]", "select", b[:, 0], [f32, f32.T], [f32, f32.T]),
    (ValueError, r"x\[0\] and y\[0\] must broadcast", "select", True, [f32], [f32.T]),
    (TypeError, r"x\[0\] and y\[0\] must have a common dtype", "select", True, [f32], [f8]),
    (ValueError, r"tree.select: x\[0\] must be within \[0, 255\]", "select", True, [300], [u8]),
    (TypeError, "tree.select: cond must be bool", "select", 1, [], []),
]


@pytest.mark.parametrize("case", TREE_CASES, ids=lambda case: re.sub(r"\W+", "-", case[1]))
def test_bad_trees(case):
    error, message, name, *args = case
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: getattr(cwise.tree, name)(*args))


@pytest.mark.parametrize("name", cwise.tree.__all__)
def test_bad_options_on_an_empty_tree(name):
    args = {"select": (True, [], []), "clip_by_global_norm": ([], 1.0)}.get(name, ([],))
    with pytest.raises(ValueError, match=f"tree.{name}: implementation must be"):
        getattr(cwise.tree, name)(*args, implementation="gpu")
    if name.startswith(("select", "clip")):
        with pytest.raises(ValueError, match=f"tree.{name}: reuse must be"):
            getattr(cwise.tree, name)(*args, reuse="all")
