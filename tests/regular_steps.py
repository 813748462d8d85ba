"""The steps of random programs that treat all their leaves alike."""

import jax.numpy as jnp
from half_integers import wrap
from jax import lax

import jax_cwise as cwise


def each(f):
    return lambda a, b, s: [f(x, y, s.astype(x.dtype)) for x, y in zip(a, b, strict=True)]


def total(x):
    return wrap(x.astype("f4").sum()).astype(x.dtype)


def shifted(x, y, _):
    # Updating `x` itself would meet a bug of XLA's on the CPU, which reads what it has overwritten.
    return jnp.flip(x.ravel()).at[1:].set(jnp.maximum(x, y).ravel()[:-1]).reshape(x.shape)


def next_of_its_shape(a, b, _):
    return [next(y for y in [*b[i + 1 :], *b] if y.shape == x.shape) for i, x in enumerate(a)]


def first_of_its_shape(a, b, _):
    return [jnp.minimum(x, next(y for y in b if y.shape == x.shape)) for x in a]


def branch(a, b, s):
    return lax.cond(total(a[0]) > s, STEPS["multiply"], STEPS["subtract"], a, b, s)


def branch_or_keep(a, b, s):
    return lax.cond(total(b[0]) > s, STEPS["add"], lambda a, *_: a, a, b, s)


def branch_or_fill(a, b, s):
    return lax.cond(total(b[0]) > s, STEPS["shifted"], STEPS["fill"], a, b, s)


def through_views(x, y, s):
    row = wrap(x.reshape(1, -1) + s)
    return jnp.maximum(row.reshape(x.shape[::-1]), y.reshape(x.shape[::-1])).reshape(x.shape)


def dot(x, y, _):
    return wrap(x - wrap(jnp.vdot(x, y, preferred_element_type="f4")).astype(x.dtype))


def product(x, y, _):
    return jnp.tensordot(jnp.array([0, 1], x.dtype), jnp.stack([x, y]), 1)


def along(axis, f):
    return each(lambda x, y, s: f(x, y, axis % x.ndim) if x.ndim else wrap(x + s))


def centred(x, y, axis):
    return wrap(x - wrap((x * y).astype("f4").sum(axis, keepdims=True)).astype(x.dtype))


def times_a_slice(x, y, axis):
    return wrap(x * lax.index_in_dim(y, 0, axis))


def with_a_history(x, y, s):
    """The index may lie outside the buffer."""
    history, i = jnp.stack([x, y, -x]), (2 * s).astype("i4")
    history = history.at[i].set(wrap(history[i - 1] + y))
    return jnp.maximum(history[i + 1], history[i])


def loop(a, b, s):
    def body(carry, _):
        return (STEPS["subtract"](*carry, s), carry[0]), None

    return lax.scan(body, (a, b), length=3)[0][0]


# Each makes a tree from two trees and a scalar, all of half-integers.
STEPS = {
    "add": each(lambda x, y, s: wrap(x + y + s)),
    "subtract": each(lambda x, y, _: wrap(x - y)),
    "multiply": each(lambda x, y, s: wrap(x * y - s)),
    "halve": each(lambda x, y, _: jnp.ceil(x / 2) * jnp.sign(y)),
    "compare": each(lambda x, y, s: jnp.where((x < y) ^ (y >= s), -x, abs(y))),
    "integers": each(lambda x, y, _: ((2 * x).astype("i1") & (y > 0).astype("i1")).astype(x.dtype)),
    "cast": each(lambda x, y, _: jnp.maximum(x.astype("f2"), y.astype("f2")).astype(x.dtype)),
    "fill": each(lambda x, _, s: jnp.full_like(x, s)),
    "keep": lambda a, b, _: [b[i] if i % 2 else x for i, x in enumerate(a)],
    "a literal for each leaf": lambda a, *_: [wrap(x * (i - 1.5)) for i, x in enumerate(a)],
    "two scalars": each(lambda x, y, s: wrap(x * y.max() - s * x.min())),
    "sum for each leaf": each(lambda x, y, _: wrap(x - total(x * y))),
    "sum of all": lambda a, b, _: [wrap(x + total(sum(map(total, b)))) for x in a],
    "stacked": lambda a, b, _: [wrap(x + jnp.stack([y.min() for y in b]).max()) for x in a],
    "all, any": each(lambda x, y, s: jnp.where((y < 2).all() | (x == s).any(), x, y)),
    "rows": each(lambda x, y, _: jnp.minimum(x, y.max(-1, keepdims=True)) if x.ndim else x),
    "sums of columns": along(0, centred),
    "sums of rows": along(-1, centred),
    "sums of a middle axis": along(1, centred),
    "broadcast row": along(0, times_a_slice),
    "broadcast column": along(-1, times_a_slice),
    "history": each(with_a_history),
    "shifted": each(shifted),
    "an element": lambda a, b, _: [wrap(x + b[0].ravel()[-1]) for x in a],
    "next leaf": next_of_its_shape,
    "shared leaf": first_of_its_shape,
    "cond": branch,
    "cond that keeps": branch_or_keep,
    "cond that fills": branch_or_fill,
    "views": each(through_views),
    "dot": each(dot),
    "product": each(product),
    "scan": loop,
    "clip": each(lambda x, y, s: cwise.clip(x, y, s)),
    "tree.clip": lambda a, _, s: cwise.tree.clip(a, -1, s, reuse="tree"),
    "tree.select": lambda a, b, s: cwise.tree.select(s > 0, a, b),
    "tree.l2_loss": lambda a, b, _: [
        wrap(x + total(cwise.tree.l2_loss(b)).astype(x.dtype)) for x in a
    ],
}
SHAPES = [(), (1,), (5,), (3, 7), (64,), (1029,), (8, 128), (3, 6001), (2500, 4), (3, 5, 8)]
