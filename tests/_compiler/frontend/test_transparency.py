"""`fuse(f)` against `jax.jit(f)`, under every transformation and mode that JAX ships."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import GRAD_OPS, Bound, assert_trees_close, random
from jax import export, lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import checkify, jet, sparse

import jax_cwise as cwise

pytestmark = pytest.mark.usefixtures("standard_promotion")

TREE = [random(np.random.default_rng(size), (size, size), "f4") for size in (2, 3)]
GAIN = np.float32(1.5)
POLICIES = jax.checkpoint_policies


def smooth(tree, gain):
    return [jnp.tanh(x) * gain for x in tree]


def total(tree):
    return sum(x.sum() for x in tree)


def scalar_of(f):
    return lambda *args: total(f(*args))


def layered(tree, gain):
    return smooth([jnp.sin(checkpoint_name(x @ x, "product")) for x in tree], gain)


def with_policy(policy):
    def run(wrap):
        f = jax.checkpoint(wrap(layered), policy=policy)
        result, backward = jax.vjp(f, TREE, GAIN)
        return backward(result), sorted(np.size(x) for x in jax.tree.leaves(backward))

    return run


def own_rules(wrap):
    @jax.custom_vjp
    def inner(x):
        return x * x

    inner.defvjp(lambda x: (x * x, x), lambda x, g: (5 * g * x,))
    outer = jax.custom_vjp(wrap(smooth))
    outer.defvjp(lambda *a: (wrap(smooth)(*a), a[1]), lambda gain, g: (wrap(smooth)(g, gain), gain))
    return jax.grad(scalar_of(lambda t: outer(wrap(lambda t: list(map(inner, t)))(t), GAIN)))(TREE)


def symbolic_zeros(wrap):
    def f(x):
        return jnp.sqrt(wrap(lax.stop_gradient)(x)) + x

    return jax.jvp(f, (0.0,), (1.0,)), jax.grad(f)(0.0), jax.linearize(f, 0.0)[1](1.0)


def shared_counter(wrap):
    def loop(tree, count):
        return lax.fori_loop(0, 3, lambda _, c: (smooth(c[0], 2.0), c[1] + 1), (tree, count))

    return jax.vmap(wrap(loop), (0, None), (0, None))([x[:2] for x in TREE], jnp.int32(0))


def checked(f, errors):
    def run(wrap):
        error, result = checkify.checkify(wrap(f), errors)(TREE, GAIN)
        return error.get(), jax.tree.map(jnp.nan_to_num, result)

    return run


def with_a_check(tree, gain):
    checkify.check(gain < 0, "gain is {gain}", gain=gain)
    return smooth(tree, gain)


def message_of(run):
    """The exception's type, and its first line."""

    def raising(wrap):
        with pytest.raises(Exception) as caught:
            jax.block_until_ready(run(wrap))
        return caught.type.__name__, str(caught.value).splitlines()[0]

    return raising


def eagerly(wrap):
    with jax.disable_jit():
        return wrap(lambda x: x + 1 if x > 0 else x)(jnp.ones(()))


def debugging(mode, f, outer=lambda f: f):
    def run(wrap):
        with mode(True):
            return outer(wrap(f))(TREE, GAIN)

    return message_of(run)


def reusing_a_key(wrap):
    def f(key):
        return wrap(jax.random.normal)(key) + jax.random.normal(key)

    with jax.debug_key_reuse(True):
        return jax.jit(f)(jax.random.key(0))


def logarithms(tree, _):
    return [jnp.log(x) for x in tree]


def exported(wrap):
    shapes = [jax.ShapeDtypeStruct((n, n), "f4") for n in export.symbolic_shape("m, n")]
    allowed = [export.DisabledSafetyCheck.custom_call("jax_cwise_fuse_v1")]
    artifact = export.export(jax.jit(wrap(smooth)), disabled_checks=allowed)(shapes, GAIN)
    return jax.grad(scalar_of(artifact.call))(TREE, GAIN)


def types(wrap):
    results = wrap(lambda x, key: (x * 2, 3, jnp.ones(2) > 0, key))(
        jnp.asarray(1.0), jax.random.key(0)
    )
    return [repr(jax.typeof(x)) for x in results]


def taylor_series(wrap):
    return jet.jet(lambda x, y: wrap(smooth)([x, y], GAIN), TREE, [[x, 2 * x] for x in TREE])


# Each takes `fuse` or `jit`. These must also leave the work in kernels.
FUSED = {
    "jvp": lambda wrap: jax.jvp(wrap(smooth), (TREE, GAIN), (TREE, GAIN)),
    "grad": lambda wrap: jax.grad(scalar_of(wrap(smooth)), (0, 1))(TREE, GAIN),
    "grad inside": lambda wrap: wrap(jax.grad(scalar_of(smooth)))(TREE, GAIN),
    "hessian": lambda wrap: jax.hessian(scalar_of(wrap(smooth)), 1)(TREE, GAIN),
    "linearize": lambda wrap: jax.linearize(wrap(smooth), TREE, GAIN)[1](TREE, GAIN),
    "linear_transpose": lambda wrap: jax.linear_transpose(lambda g: wrap(smooth)(TREE, g), GAIN)(
        TREE
    ),
    "vmap": lambda wrap: jax.vmap(wrap(smooth), (1, None))([x[:, :2] for x in TREE], GAIN),
    "vmap of a loop": shared_counter,
    "scan": lambda wrap: lax.scan(lambda t, _: (wrap(smooth)(t, GAIN), None), TREE, length=3),
    "grad of a scan inside": lambda wrap: jax.grad(
        scalar_of(wrap(lambda t: lax.scan(lambda t, _: (smooth(t, GAIN), None), t, length=3)[0]))
    )(TREE),
    "while_loop inside": lambda wrap: wrap(
        lambda t: lax.while_loop(lambda t: abs(t[0]).max() > 0.2, lambda t: smooth(t, 0.5), t)
    )(TREE),
    "cond inside": lambda wrap: wrap(lambda t, g: lax.cond(g > 0, smooth, layered, t, g))(
        TREE, GAIN
    ),
    "checkpoint inside": lambda wrap: wrap(jax.grad(scalar_of(jax.checkpoint(smooth))))(TREE, GAIN),
    "checkpoint": with_policy(None),
    "saving products": with_policy(POLICIES.dots_saveable),
    "saving names": with_policy(POLICIES.save_only_these_names("product")),
    "saving everything": with_policy(POLICIES.everything_saveable),
    "custom_vjp": own_rules,
}
OTHERS = {
    "symbolic zeros": symbolic_zeros,
    "types": types,
    "export": exported,
    "float checks": checked(logarithms, checkify.float_checks),
    "float checks that pass": checked(smooth, checkify.float_checks),
    "index checks": checked(lambda t, g: t[0][g.astype(int) + 4], checkify.index_checks),
    "user checks": checked(with_a_check, checkify.user_checks),
    "jet": taylor_series,
    "sparsify": lambda wrap: sparse.sparsify(wrap(lambda m, v: (2 * m) @ v))(
        sparse.BCOO.fromdense(jnp.eye(3)), TREE[1]
    ),
    "debug_nans": debugging(jax.debug_nans, logarithms),
    "debug_nans under jit": debugging(jax.debug_nans, logarithms, jax.jit),
    "debug_infs": debugging(jax.debug_infs, lambda t, _: [jnp.divide(x, 0) for x in t]),
    "debug_key_reuse": message_of(reusing_a_key),
    "disable_jit": eagerly,
}


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        if isinstance(a, str):
            assert a == b
        else:
            assert jax.typeof(a) == jax.typeof(b)
            assert_trees_close(a, b, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", FUSED | OTHERS)
def test_as_jit(kernel_calls, name):
    run = (FUSED | OTHERS)[name]
    wrap = cwise.fuse if name == "export" else functools.partial(cwise.fuse, implementation="cuda")
    assert_same(run(wrap), run(jax.jit))
    assert name in OTHERS or "fuse" in kernel_calls


@pytest.mark.parametrize("name", ["grad", "vmap of a loop", "saving names", *OTHERS])
def test_cwise_jit_as_jit(name):
    run = (FUSED | OTHERS)[name]
    assert_same(run(cwise.jit), run(jax.jit))


@pytest.mark.parametrize("name", ["grad", "grad of a scan inside", "cond inside", "custom_vjp"])
def test_no_tracer_outlives_its_trace(kernel_calls, fuse, name):
    with jax.checking_leaks():
        actual = FUSED[name](fuse)
    assert_same(actual, FUSED[name](jax.jit))
    assert "fuse" in kernel_calls


def test_transformations_keep_the_implementation():
    f = jax.vmap(jax.grad(scalar_of(cwise.fuse(smooth, implementation="xla"))), (None, 0))
    text = str(jax.make_jaxpr(f)(TREE, jnp.ones(2)))
    assert "implementation=xla" in text and "implementation=None" not in text


@pytest.mark.parametrize("wrap", [cwise.fuse, cwise.jit])
def test_an_error_names_the_function_and_its_argument(wrap):
    def branching(state):
        return 1 if state["x"] > 0 else 2

    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"branching.*\n?.*state\['x'\]"):
        wrap(branching)({"x": jnp.ones(())})


ops = Bound(None)
OPS = {
    "reciprocal": (ops.reciprocal, lambda x: 1 / x),
    "clip": (
        lambda x: ops.clip(x * x, 0.5, 3),
        lambda x: jnp.where(x * x < 0.5, 0.5, jnp.where(x * x > 3, 3, x * x)),
    ),
    "select": (lambda x: ops.select(x > 0, x * x, x), lambda x: jnp.where(x > 0, x * x, x)),
    "l2_loss": (ops.l2_loss, lambda x: (x * x).sum() / 2),
    "tree.norm": (
        lambda x: ops.tree.norm([x, x[0]]),
        lambda x: jnp.sqrt((x * x).sum() + x[0] @ x[0]),
    ),
    "tree.clip_by_global_norm": (
        lambda x: ops.tree.clip_by_global_norm(x, 1.0)[0],
        lambda x: x / jnp.sqrt((x * x).sum()),
    ),
    **{
        name: (lambda x, name=name: getattr(ops, name)(x, x), plain)
        for name, plain in zip(
            GRAD_OPS,
            [
                lambda x: -x * x * x,
                lambda x: x / (2 * x),
                lambda x: -x * x * x * x / 2,
                lambda x: x * (1 - x * x),
                lambda x: x * x * (1 - x),
            ],
            strict=True,
        )
    },
}


@pytest.mark.parametrize("name", OPS)
def test_an_op_has_the_taylor_series_of_its_definition(name):
    x = jnp.asarray(TREE[1])
    actual, expected = (jet.jet(f, (x,), ([x, 2 * x],)) for f in OPS[name])
    assert_trees_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "f, good, bad, message",
    [
        (ops.reciprocal, 2.0, 0.0, "division by zero"),
        (lambda x: ops.tanh_grad(x, 0.0), 2.0, np.inf, "nan generated"),
        (lambda x: ops.tree.norm([x, 1.0]), 2.0, np.nan, "nan generated"),
    ],
)
def test_an_op_has_the_float_checks_of_its_definition(f, good, bad, message):
    check = checkify.checkify(f, checkify.float_checks)
    assert check(good)[0].get() is None and check(good)[1] == f(good)
    assert message in check(bad)[0].get()
