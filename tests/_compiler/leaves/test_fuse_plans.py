"""What becomes a kernel, as `explain` and the lowered program tell. None of this needs a GPU."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import cuda_text, double, kernels_in, planned_kernels
from jax import export, lax
from training import update_with

import jax_cwise as cwise
from jax_cwise._compiler.leaves.simplify import classify

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("standard_promotion")]


def tree(count, dtype="f4"):
    return [jax.ShapeDtypeStruct((4, 3 + i % 5), dtype) for i in range(count)]


def kernels(f, *args):
    return planned_kernels(cwise.fuse(f).explain(*args))


def optimizer_step(optimizer, count, gradients="f4"):
    apply = update_with(optimizer)
    return apply, tree(count), jax.eval_shape(optimizer.init, tree(count)), tree(count, gradients)


CLIP_ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))


@pytest.mark.parametrize("gradients", ["f4", "bfloat16"])
def test_clip_and_adam_write_nothing_but_their_results(gradients):
    assert kernels(*optimizer_step(CLIP_ADAM, 9, gradients)) == [(9, 1, 0), (9, 4, 3)]


@pytest.mark.parametrize(
    "optimizer", [CLIP_ADAM, optax.lamb(1e-3), optax.apply_if_finite(optax.lion(1e-3), 3)]
)
def test_the_program_does_not_grow_with_the_leaves(optimizer):
    def lines(count):
        apply, *args = optimizer_step(optimizer, count)
        text = cuda_text(cwise.fuse(apply, reuse=("params", "state")), *args)
        assert text.count("operand_index") >= 2 * count
        # The branch that skips a step fills each update with zeros, and each result has a barrier.
        lines = text.splitlines()
        return sum(not re.search("broadcast|constant|barrier", line) for line in lines)

    assert lines(60) == lines(20)


def test_a_cheap_intermediate_is_computed_again():
    def f(grads, scale):
        grads = [g.astype("f4") / scale for g in grads]
        norm = optax.tree.norm(grads)
        return [g / norm for g in grads]

    assert kernels(f, tree(3, "f2"), jnp.float32(2)) == [(3, 1, 0), (3, 1, 1)]


def test_what_feeds_a_partial_reduction_is_not_written_out():
    assert kernels(lambda tree: [(x * x).sum(0) for x in tree], tree(3)) == [(3, 1, 0)]


def test_a_mask_makes_two_programs_in_one_kernel():
    optimizer = optax.adamw(1e-3, mask=lambda params: [i % 3 == 0 for i in range(len(params))])
    apply, *args = optimizer_step(optimizer, 9)
    report = cwise.fuse(apply).explain(*args)
    assert sorted(planned_kernels(report)) == [(3, 4, 3), (6, 4, 3)]
    assert len(set(re.findall(r"kernel (\d+): \d+ leaves", report))) == 1


def test_leaves_are_twins_however_deep_their_gradients_lie():
    def train(params, x):
        def loss(params):
            h = x
            for w in params:
                h = jnp.tanh(h @ w)
            return h.sum()

        return [p - 0.1 * g for p, g in zip(params, jax.grad(loss)(params), strict=True)]

    assert kernels(train, [jnp.ones((3, 3))] * 5, jnp.ones((2, 3)))[-1] == (5, 2, 1)


def test_a_region_without_a_twin_goes_to_xla_with_our_ops():
    fused = cwise.fuse(lambda x: jnp.tanh(cwise.clip(2 * x + 1, -1, 1)))
    assert "custom_call" not in cuda_text(fused, *tree(1))
    assert "as it is done to one leaf only: mul" in fused.explain(*tree(1))


@pytest.mark.parametrize(
    "f, expected",
    [
        (lambda t: 2 * cwise.clip(t[0], 0, 1, implementation="cuda"), ["clip"]),
        (lambda t: 2 * cwise.clip(t[0], 0, 1, reuse="x"), ["clip"]),
        (lambda t: 2 * cwise.tree.norm(t), ["l2_loss"]),
        (lambda t: cwise.tree.norm([2 * x for x in t]), ["fuse", "fuse"]),
        (lambda t: [2 * x for x in cwise.tree.clip(t, 0, 1)], ["fuse"]),
        (lambda t: cwise.tree.select(t[0][:, 0] > 0, [2 * x for x in t], t), ["fuse", "select"]),
        (cwise.fuse(lambda t: [2 * x for x in t]), ["fuse"]),
    ],
)
def test_which_of_our_ops_keep_their_kernels(kernels_for_small_trees, f, expected):
    assert kernels_in(cuda_text(cwise.fuse(f), tree(3))) == expected


def test_explain_says_what_stays_and_why():
    def f(xs):
        jax.debug.print("step")
        return [(x.T @ x).astype("c8") * 2 + x[:1] for x in xs], [x * x[::-1] for x in xs]

    report = cwise.fuse(f).explain(tree(2))
    assert "has an effect: debug" in report and "has dtype complex64" in report
    assert "dot_general x2" in report and re.search("with what it reads: .*mul x2", report)


@pytest.mark.parametrize("platform", ["cpu", "rocm", "tpu"])
def test_other_platforms_take_the_function_as_it_is(platform):
    def lower(**options):
        return (
            jax.jit(cwise.fuse(double, **options))
            .trace(tree(3))
            .lower(lowering_platforms=(platform,))
        )

    assert lower().as_text().count("multiply") == 3 and "custom_call" not in lower().as_text()
    with pytest.raises(
        RuntimeError, match=f"fuse with implementation='cuda'.* lowered for {platform}"
    ):
        lower(implementation="cuda")


def test_xla_means_no_kernels():
    fused = cwise.fuse(lambda t: cwise.tree.norm(double(t)), implementation="xla")
    assert "custom_call" not in cuda_text(fused, tree(3))


def test_export_takes_jnp():
    exported = export.export(jax.jit(cwise.fuse(double)), platforms=["cuda"])(tree(3))
    assert "custom_call" not in exported.mlir_module()


def test_export_with_cuda_holds_ptx_for_symbolic_shapes():
    leaves = [jax.ShapeDtypeStruct(export.symbolic_shape("n, 3"), "f4")] * 2
    fused = jax.jit(cwise.fuse(lambda t: [x / x.max() for x in t], implementation="cuda"))
    allowed = [export.DisabledSafetyCheck.custom_call("jax_cwise_fuse_v1")]
    exported = export.export(fused, platforms=["cuda"], disabled_checks=allowed)(leaves)
    text = export.deserialize(exported.serialize()).mlir_module()
    assert kernels_in(text) == ["fuse"] * 2 and ".target sm_75" in text


def test_unused_results_are_not_computed():
    fused = cwise.fuse(lambda t: (double(t), [jnp.sin(x) for x in t]))
    assert re.search(r":3 = stablehlo.custom_call", cuda_text(lambda t: fused(t)[0], tree(3)))


@pytest.mark.parametrize("last", [lambda s: s * 2, lambda s: jnp.sort(jnp.stack([s, -s]))[0]])
def test_planning_a_nest_of_conds_takes_polynomial_work(last):
    def equations_visited(depth):
        def piecewise(s, level=0):
            if level == depth:
                return last(s)
            return lax.cond(s < level, lambda s: s * level, lambda s: piecewise(s, level + 1), s)

        with mock.patch.object(classify, "of", wraps=classify.of) as sort:
            cwise.jit(lambda s: piecewise(s)).explain(3.0)
        return sort.call_count

    assert 0 < equations_visited(16) < 5 * equations_visited(8)


def test_a_ladder_of_selects_is_planned():
    """It has 2**40 paths."""

    def step(tree, flag):
        for i in range(40):
            tree = [
                lax.select(flag, lax.select(flag, x, x + i), lax.select(flag, x * i, x))
                for x in tree
            ]
        return tree

    def program(tree, flag):
        return cwise.fuse(step)(tree, flag), flag

    assert kernels_in(cuda_text(program, tree(4), True, donate_argnums=0)) == ["fuse"]
