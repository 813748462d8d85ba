"""Cases for the ops on single arrays."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from case import Case, Gauge, random
from jax import lax
from timing import Step

import jax_cwise as cwise

LARGE_BYTES = 256 << 20
FLOATS = ["float32", "bfloat16", "float16", "float64"]
SIGNED = ["int8", "int16", "int32", "int64"]
INTEGERS = [*SIGNED, "uint8", "uint16", "uint32", "uint64"]


class Op(NamedTuple):
    ours: Step
    jnp: Step
    torch: Step  # Takes the torch module first.
    # x: an array, s: one whose sum fits float16, c: booleans, l and h: scalar bounds.
    operands: str
    dtypes: list[str]


def _reciprocal(x: jax.Array) -> jax.Array:
    return jnp.where(abs(x) == 1, x, 0) if jnp.issubdtype(x.dtype, jnp.integer) else 1 / x


def _l2_loss(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return (jnp.sum(wide * wide) / 2).astype(x.dtype)


def _clamp(torch: Any, x: Any, low: Any, high: Any) -> Any:
    return torch.clamp(x, 1, 100) if low.ndim == high.ndim == 0 else torch.clamp(x, low, high)


OPS = {
    "reciprocal": Op(
        cwise.reciprocal, _reciprocal, lambda t, x: t.reciprocal(x), "x", FLOATS + SIGNED
    ),
    "reciprocal_grad": Op(
        cwise.reciprocal_grad, lambda y, dy: -dy * y * y, lambda t, y, dy: -dy * y * y, "xx", FLOATS
    ),
    "sqrt_grad": Op(
        cwise.sqrt_grad, lambda y, dy: dy / (2 * y), lambda t, y, dy: dy / (2 * y), "xx", FLOATS
    ),
    "rsqrt_grad": Op(
        cwise.rsqrt_grad,
        lambda y, dy: -0.5 * dy * y * y * y,
        lambda t, y, dy: -0.5 * dy * y**3,
        "xx",
        FLOATS,
    ),
    "tanh_grad": Op(
        cwise.tanh_grad,
        lambda y, dy: dy * (1 - y * y),
        lambda t, y, dy: t.ops.aten.tanh_backward(dy, y),
        "xx",
        FLOATS,
    ),
    "sigmoid_grad": Op(
        cwise.sigmoid_grad,
        lambda y, dy: dy * y * (1 - y),
        lambda t, y, dy: t.ops.aten.sigmoid_backward(dy, y),
        "xx",
        FLOATS,
    ),
    "clip": Op(cwise.clip, jnp.clip, _clamp, "xlh", FLOATS + INTEGERS),
    "select": Op(cwise.select, jnp.where, lambda t, *a: t.where(*a), "cxx", FLOATS + SIGNED),
    "l2_loss": Op(cwise.l2_loss, _l2_loss, lambda t, x: t.linalg.vector_norm(x), "s", FLOATS),
}


def _operands(kinds: str, size: int, dtype: str) -> list[jax.Array]:
    bounds = {"l": 1, "h": 100} if "int" in dtype else {"l": -1, "h": 1}

    def operand(seed: int, kind: str) -> jax.Array:
        if kind in bounds:
            return jnp.asarray(bounds[kind], dtype)
        values = random((size,), "bool" if kind == "c" else dtype, seed)
        return values / 64 if kind == "s" else values

    return list(map(operand, itertools.count(), kinds))


def _in_torch(step: Step) -> Step:
    return lambda *args: functools.partial(step, *args)


def _case(group: str, name: str, op: Op, dtype: str, size: int, **targets: float) -> Case:
    arrays = op.operands.count("x") + 1  # The result, or what a sum reads.
    moved = size * (arrays * jnp.dtype(dtype).itemsize + op.operands.count("c"))
    torch_has_it = dtype in FLOATS or (dtype in INTEGERS[:5] and name != "reciprocal")
    return Case(
        f"{group}/{name}/{dtype}",
        functools.partial(_operands, op.operands, size, dtype),
        op.ours,
        {"jnp": op.jnp},
        targets,
        torch=_in_torch(op.torch) if torch_has_it else None,
        moved_bytes=moved if "copy" in targets else 0,
        steps=100,
    )


def _large_size(dtype: str) -> int:
    return LARGE_BYTES // jnp.dtype(dtype).itemsize


def large() -> Iterator[Case]:
    def case(group: str, name: str, op: Op, dtype: str, extra: int = 0) -> Case:
        least = 1.4 if name == "clip" and dtype.endswith("int8") else 0.98
        return _case(group, name, op, dtype, _large_size(dtype) + extra, jnp=least, copy=0.9)

    for dtype in FLOATS + INTEGERS:
        yield from (case("large", n, op, dtype) for n, op in OPS.items() if dtype in op.dtypes)
    for dtype in "float32", "bfloat16", "int8":
        for name in "reciprocal", "tanh_grad", "clip", "select", "l2_loss":
            if dtype in OPS[name].dtypes:
                yield case("odd", name, OPS[name], dtype, extra=12_345)
    for name, kinds in ("array min", "xxh"), ("array max", "xlx"), ("array bounds", "xxx"):
        op = OPS["clip"]._replace(operands=kinds, jnp=_min_then_max)
        yield case("large", f"clip, {name}", op, "float32")


def _min_then_max(x: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    """`jnp.clip`, but with `low` winning where random bounds cross."""
    return jnp.maximum(jnp.minimum(x, high), low)


def _where_rows(cond: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.where(cond[..., None], x, y)


def selects() -> Iterator[Case]:
    def inputs(dtype: str, cols: int, share: float | None) -> list[jax.Array]:
        shape = (-(-2 * _large_size(dtype) // cols), cols)
        cond = True if share is None else np.random.default_rng(0).random(shape[0]) < share
        return [jnp.asarray(cond), random(shape, dtype, 0), random(shape, dtype, 1)]

    def case(name: str, dtype: str, cols: int, share: float | None, **options: Any) -> Case:
        fields: dict[str, Any] = dict(
            ours=cwise.select,
            peers={"jnp": _where_rows},
            targets={"jnp": 1.4},
            torch=_in_torch(lambda t, cond, x, y: t.where(cond[..., None], x, y)),
            moved_bytes=4 * LARGE_BYTES,
            steps=100,
        )
        make = functools.partial(inputs, dtype, cols, share)
        return Case(f"select/{name}/{dtype}", make, **fields | options)

    branch = {"jnp": _where_rows, "lax.cond": lambda c, x, y: lax.cond(c, lambda: x, lambda: y)}
    yield case("scalar", "float32", 8192, None, peers=branch)
    yield case("scalar", "uint8", 8192, None, peers=branch)
    yield case("rows of 32 KB", "float32", 8192, 0.5)
    yield case("rows of 1 KB", "float32", 256, 0.5)
    yield case("rows of 1028 B", "float32", 257, 0.5)
    yield case("rows of 1 KB", "bfloat16", 512, 0.5)
    yield case("rows of 1 KB", "uint8", 1024, 0.5)
    yield case("rows of 1025 B", "uint8", 1025, 0.5)
    yield case("rows of 1 KB, vmap", "float32", 256, 0.5, ours=jax.vmap(cwise.select))
    yield case("rows of 12 B", "float32", 3, 0.5, targets={})
    yield case("rows of 3 B", "uint8", 3, 0.5, targets={})

    for rows, cols, share in (
        ("32 KB", 8192, 0.01),
        ("1 KB", 256, 0.01),
        ("32 KB", 8192, 0.5),
        ("32 KB", 8192, 1.0),
    ):
        yield Case(
            f"select/reuse, {share:.0%} of rows of {rows}/float32",
            lambda args=("float32", cols, share): inputs(*args)[::-1],  # type: ignore[misc]
            lambda y, x, cond: (cwise.select(cond, x, y, reuse="y"),),
            {"jnp": lambda y, x, cond: (_where_rows(cond, x, y),)},
            {"jnp": 10} if share == 0.01 else {},
            carried=1,
        )


def row_sums() -> Iterator[Case]:
    shapes = [(8, 2**23), (2**10, 2**16), (2**13, 8191), (2**16, 2**10), (2**18, 257), (2**20, 64)]
    for dtype in "float32", "bfloat16":
        for rows, cols in shapes:
            shape = (rows * 4 // jnp.dtype(dtype).itemsize, cols)
            yield Case(
                f"vmap/l2_loss, {shape[0]} x {cols}/{dtype}",
                lambda args=(shape, dtype): [random(*args)],  # type: ignore[misc]
                jax.vmap(cwise.l2_loss),
                {"jnp": jax.vmap(_l2_loss)},
                {"jnp": 0.98 if cols == 64 else 0.95},
                torch=_in_torch(lambda t, x: t.linalg.vector_norm(x, dim=1)),
            )


def broadcast_bounds() -> Iterator[Case]:
    def inputs(shape: tuple[int, int]) -> list[jax.Array]:
        bound = abs(random(shape, "float32"))
        return [random((2**18, 256), "float32"), -bound, bound]

    for name, shape in ("row", (2**18, 1)), ("column", (1, 256)):
        yield Case(
            f"large/clip, bounds for each {name}/float32",
            functools.partial(inputs, shape),
            cwise.clip,
            {"jnp": jnp.clip},
            {"jnp": 0.98},
        )


def small() -> Iterator[Case]:
    for log2 in 10, 13, 16, 19, 22:
        for name in "reciprocal", "clip", "select", "l2_loss":
            for dtype in ("float32", "bfloat16")[: 2 if name == "l2_loss" else 1]:
                least = 0.8 if name == "l2_loss" else 0.9
                case = _case("small", name, OPS[name], dtype, 2**log2, jnp=least)
                yield dataclasses.replace(case, name=f"small/{name}, {dtype}/2^{log2}", steps=1000)


def eager() -> Iterator[Case]:
    # jnp's own functions, or one jitted function where jnp would take several calls.
    peers: dict[str, Step] = {"reciprocal": jnp.reciprocal, "clip": jnp.clip, "select": jnp.where}
    for name in "reciprocal", "tanh_grad", "clip", "select", "l2_loss":
        op = OPS[name]._replace(jnp=peers.get(name) or jax.jit(OPS[name].jnp))
        case = _case("eager", name, op, "float32", 1024, jnp=1 / 1.5)
        yield dataclasses.replace(case, gauge=Gauge.EAGER, steps=500, torch=None)
    for dtype in "float32", "int8":
        yield Case(
            f"eager/clip, Python bounds/{dtype}",
            lambda dtype=dtype: [random((1024,), dtype)],  # type: ignore[misc]
            lambda x: cwise.clip(x, 0, 1),
            {"jnp": lambda x: jnp.clip(x, 0, 1)},
            {"jnp": 1 / 1.5},
            gauge=Gauge.EAGER,
            steps=500,
        )


def chains() -> Iterator[Case]:
    yield Case(
        "chain/tanh(clip(2x + 1))/float32",
        lambda: [random((_large_size("float32"),), "float32")],
        lambda x: jnp.tanh(cwise.clip(2 * x + 1, -1, 1)),
        {"jnp": lambda x: jnp.tanh(jnp.clip(2 * x + 1, -1, 1))},
        {},
    )


def on_gpu() -> Iterator[Case]:
    for cases in large, broadcast_bounds, selects, row_sums, small, eager, chains:
        yield from cases()


def on_cpu() -> Iterator[Case]:
    for dtype in "float32", "bfloat16", "float64", "int8":
        for name, op in OPS.items():
            if dtype in op.dtypes:
                case = _case("cpu", name, op, dtype, _large_size(dtype), jnp=0.95)
                yield dataclasses.replace(case, steps=3)
    yield from eager()
