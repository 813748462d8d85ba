"""A fused function is still its function: in its arguments, effects, derivatives and shardings."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_bits, assert_trees_close, random
from jax import lax
from jax.sharding import PartitionSpec as P
from meshes import make_mesh

import jax_cwise as cwise


def normalise(tree, gain):
    norm = optax.tree.norm(tree)
    return [jnp.tanh(x) * gain / norm for x in tree]


@pytest.fixture
def tree(rng):
    return [random(rng, shape, "f4") for shape in ((8, 6), (8, 2), (4, 4))]


def test_signature_and_arguments_that_are_not_arrays(fuse, tree):
    def f(tree, /, mode, *, gain=1.0, **extra):
        """Docs."""
        return {mode: [x * gain if mode == "scale" else x + gain for x in tree], **extra}

    fused = fuse(reuse="tree")(f)
    assert inspect.signature(fused) == inspect.signature(f) and fused.__doc__ == "Docs."
    for args, kwargs in (("scale",), {"gain": 3}), ((), {"mode": "add", "other": tree[0]}):
        assert_trees_close(fused(tree, *args, **kwargs), f(tree, *args, **kwargs))
    for zero in 0.0, -0.0:
        assert_bits(fused(tree, "scale", gain=zero)["scale"][0], tree[0] * np.float32(zero))


def test_eager_calls_trace_once(fuse, tree):
    traces = []
    fused = fuse(lambda tree: traces.append(1) or normalise(tree, 2.0))
    assert_trees_close(fused(tree), fused(tree))
    assert len(traces) == 1


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"reuse must name some of \['tree', 'gain'\]; got 'x'"):
        cwise.fuse(normalise, reuse=("tree", "x"))
    with pytest.raises(ValueError, match="fuse: implementation must be"):
        cwise.fuse(implementation="gpu")
    with pytest.raises(TypeError, match="fuse: fn must be callable; got str"):
        cwise.fuse("tree")


@pytest.mark.parametrize("reuse", [1, -1, True, None, 0.0, ["tree", 2]], ids=repr)
def test_reuse_must_be_a_name_or_a_position(reuse):
    with pytest.raises(ValueError, match=r"reuse must name some of .*Their positions"):
        cwise.fuse(lambda tree: tree, reuse=reuse)


@pytest.mark.parametrize("reuse", [1, (1,), "b", ["b"]], ids=repr)
def test_reuse_by_name_or_position(tree, reuse):
    def f(a, b):
        return jax.tree.map(jnp.add, a, b)

    assert "in place: b[0], b[1], b[2]" in cwise.fuse(f, reuse=reuse).explain(tree, b=tree)
    assert "in place: trees[1][0]" in cwise.fuse(lambda *trees: f(*trees), reuse=1).explain(
        tree, tree
    )


def test_results_that_are_no_arrays_come_back_as_they_are(fuse, tree):
    def f(tree, flag, activation):
        return [activation(x) for x in tree], flag, activation, "text", 1.5

    for _ in range(2):
        _, flag, activation, text, number = fuse(f)(tree, True, jnp.tanh)
        assert flag is True and activation is jnp.tanh and text == "text"
        assert isinstance(number, jax.Array)


class Holder:
    value = None


@pytest.mark.parametrize(
    "change, name",
    [
        (lambda state, holder: state.update(w=state["w"] + 1), r"state\['w'\]"),
        (lambda state, holder: state["log"].append(state["w"].sum()), r"state\['log'\]\[0\]"),
        (lambda state, holder: setattr(holder, "value", state["w"]), "holder.value"),
    ],
)
def test_a_change_that_would_be_lost_raises(change, name):
    with pytest.raises(ValueError, match=f"changes {name}, and the caller would never see"):
        cwise.fuse(change)({"w": jnp.ones(3), "log": []}, Holder())


def test_a_changed_argument_may_be_returned():
    def f(state):
        state["w"] = state["w"] + state.pop("step")
        return state

    assert cwise.fuse(f)({"w": jnp.ones(()), "step": jnp.ones(())}) == {"w": 2}


def test_closed_over_arrays_and_tracers(fuse, tree):
    def f(gain, wrap):
        return sum(x.sum() for x in wrap(lambda: normalise([jnp.asarray(x) for x in tree], gain))())

    for transform in jax.jit, jax.grad:
        assert_trees_close(
            *(transform(lambda g, w=w: f(g, w))(2.0) for w in (fuse, lambda f: f)), 1e-4
        )


def test_other_dtypes_empty_leaves_and_results_that_are_arguments(fuse, tree):
    def f(tree, key):
        odd = [
            tree[0][:0],
            tree[1].astype("c8"),
            tree[2].astype("float8_e5m2"),
            tree[2].astype("i4"),
        ]
        noise = jax.random.normal(key, tree[0].shape)
        return [x + x for x in odd + odd], [x * 2 for x in (*tree, noise)], tree, 1.5, None

    actual, expected = fuse(f)(tree, jax.random.key(0)), jax.jit(f)(tree, jax.random.key(0))
    jax.tree.map(assert_bits, actual, expected)


def test_functions_that_newer_jax_expands_late(fuse, tree):
    def f(tree):
        scaled = [jnp.ldexp(x, 2) + jnp.searchsorted(jnp.arange(3.0), x) for x in tree]
        return normalise(scaled, jnp.einsum("ij,ij", tree[0], tree[0]))

    assert_trees_close(fuse(f)(tree), f(tree))


def test_effects_keep_their_order(fuse, tree):
    seen = []

    def f(tree):
        for i in range(4):
            jax.debug.callback(
                lambda _, i=i: seen.append(i), tree[0].sum() if i % 2 else 0, ordered=True
            )
            tree = normalise(tree, 1.0) if i == 1 else tree
        return tree

    assert_trees_close(fuse(f)(tree), normalise(tree, 1.0))
    jax.effects_barrier()
    assert seen == [0, 1, 2, 3]


def test_refs_run_unfused(fuse, tree):
    def f(tree):
        total = jax.new_ref(jnp.float32(0))
        total[...] += tree[0].sum()
        return normalise(tree, total[...])

    assert_trees_close(fuse(f)(tree), f(tree), 1e-4)


def test_a_ref_as_an_argument_inside_jit_and_then_outside():
    def add(total, x):
        total[...] += x
        return x

    total = jax.new_ref(jnp.zeros(3))
    with jax.checking_leaks():
        jax.jit(cwise.fuse(add))(total, jnp.ones(3))
    cwise.fuse(add)(total, jnp.ones(3))
    cwise.jit(add)(total, jnp.ones(3))
    assert total[...].tolist() == [3, 3, 3]


def test_custom_derivative_rules_are_kept(fuse, tree):
    forward, reverse = jax.custom_jvp(lambda x: x * x), jax.custom_vjp(lambda x: x * x)
    forward.defjvp(lambda x, t: (x[0] * x[0], 3 * t[0]))
    reverse.defvjp(lambda x: (x * x, None), lambda _, g: (5 * g,))
    fused = fuse(
        lambda tree: [forward(x) + reverse(x) + jax.checkpoint(jnp.abs)(0 * x) for x in tree]
    )
    assert_trees_close(fused(tree), [2 * x * x for x in tree])
    for f in fused, jax.jit(fused):
        gradient = jax.grad(lambda tree, f=f: sum(x.sum() for x in f(tree)))(tree)
        assert_trees_close(gradient, [np.full(x.shape, 8.0) for x in tree])


def test_a_rule_may_use_an_argument_that_its_function_ignores(fuse):
    straight_through = jax.custom_jvp(lambda soft, hard: hard)
    straight_through.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
    assert jax.grad(fuse(straight_through))(jnp.float32(0.3), jnp.float32(1)) == 1


def test_vmap_couples_no_leaves_and_keeps_its_axis_name(fuse):
    f = fuse(lambda a, b: (2 * a - lax.pmean(a, "i"), 2 * b))
    a, b = jax.vmap(f, (0, None), (0, None), axis_name="i")(jnp.arange(3.0), jnp.ones(2))
    assert a.tolist() == [-1, 1, 3] and b.tolist() == [2, 2]


def test_inside_shard_map(kernel_calls, tree):
    def f(tree, shared):
        norm = jnp.sqrt(lax.psum(optax.tree.norm(tree) ** 2, "a") + optax.tree.norm(shared) ** 2)
        return [x / norm + x.max() * shared[0].sum() for x in tree], [x / norm for x in shared]

    def mapped(f):
        specs = dict(in_specs=(P("a"), P()), out_specs=(P("a"), P()))
        return jax.jit(jax.shard_map(f, mesh=make_mesh("auto"), **specs))

    assert_trees_close(mapped(cwise.fuse(f))(tree, tree), mapped(f)(tree, tree), 1e-4, 1e-5)
    assert "fuse" in kernel_calls


def sharded_inside(tree):
    mapped = jax.shard_map(lambda x: lax.psum(x, "a"), in_specs=P("a"), out_specs=P())
    return normalise([mapped(jax.reshard(x, P("a"))) for x in tree], 2.0)


def with_unreduced_gradients(tree):
    reduced = [jax.reshard(x, P(reduced={"a"})) for x in tree]
    grads = jax.grad(lambda tree: sum((x * x).sum() for x in tree))(reduced)
    return [2 * jax.reshard(g, P()) for g in grads]


@pytest.mark.parametrize("f", [sharded_inside, with_unreduced_gradients])
def test_collectives_inside(kernel_calls, tree, f):
    with jax.set_mesh(make_mesh("explicit")):
        tree = jax.device_put(tree, P())
        assert_trees_close(cwise.fuse(f)(tree), jax.jit(f)(tree))
    assert "fuse" in kernel_calls


def test_gradients_of_integers_inside(fuse, tree):
    def loss(params):
        return params["steps"].sum() * optax.tree.norm(params["w"])

    f, params = jax.grad(loss, allow_int=True), {"steps": jnp.arange(3), "w": tree}
    assert_trees_close(fuse(f)(params)["w"], f(params)["w"])
    assert fuse(f)(params)["steps"].dtype == jax.dtypes.float0
    assert_trees_close(jax.grad(fuse(loss), allow_int=True)(params)["w"], f(params)["w"])
