"""Launches, copies, collectives and memory, once XLA's GPU compiler has had its way."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
import training
from gpu_compiler import Optimised, h100_mesh, placed
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from test_buffers import SLICED

import jax_cwise as cwise

pytestmark = [pytest.mark.gpu_compiler, pytest.mark.usefixtures("standard_promotion")]

CLIP_ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))
apply = training.update_with(CLIP_ADAM)


def array(*shape, dtype="f4"):
    return jax.ShapeDtypeStruct(shape, dtype)


def tree(count):
    return [array(256, 64 + i) for i in range(count)]


def update(count, fused=True, **placement):
    step = cwise.fuse(apply, reuse=("params", "state")) if fused else apply
    args = tree(count), jax.eval_shape(CLIP_ADAM.init, tree(count)), tree(count)
    return Optimised(jax.jit(step, donate_argnums=(0, 1)), *placed(args, **placement))


def test_the_counts_see_what_plain_jax_launches_and_copies():
    assert update(4, fused=False).launches >= 8
    swap = Optimised(jax.jit(lambda x, y: (y, x)), *placed([array(99), array(99)]))
    assert (swap.launches, swap.copies) == (2, 2)


def test_a_fused_update_costs_the_same_for_any_number_of_leaves():
    few, many = update(6), update(40)
    assert few.kernels == many.kernels == {"fuse": 3}
    assert few.launches == many.launches == 3
    assert many.copies == 0 and many.temporary_bytes < 16_000


def test_a_clip_a_mask_and_a_schedule_take_three_launches():
    rate = optax.warmup_cosine_decay_schedule(1e-5, 3e-4, 100, 10_000)
    adamw = optax.adamw(rate, mask=lambda tree: [x.ndim > 1 for x in tree])
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), adamw)
    leaves = [*tree(6), *[array(64)] * 6]
    args = placed((leaves, jax.eval_shape(optimizer.init, leaves), leaves))
    step = cwise.jit(training.update_with(optimizer), donate_argnums=(0, 1))
    assert Optimised(step, *args).launches == 3


def test_the_casts_of_weights_are_one_launch_and_gradients_need_none():
    def step(weights, x):
        def loss(weights):
            h = x
            for w in weights:
                h = jnp.tanh(h @ w.astype(h.dtype))
            return h.astype("f4").sum()

        return [w - 0.1 * g for w, g in zip(weights, jax.grad(loss)(weights), strict=True)]

    args = [array(64, 64)] * 9, array(32, 64, dtype="bfloat16")
    report = cwise.jit(step, donate_argnums=0).explain(*args)
    # The backward pass does not read the first weight, so XLA casts that one inside its product.
    assert "kernel 1: 8 leaves; arrays in: 1, out: 1; convert_element_type\n" in report
    assert "kernel 2: 9 leaves; arrays in: 2, out: 1; convert_element_type, mul, sub" in report


@pytest.mark.parametrize(
    "f, kernels, launches",
    [
        (cwise.tree.norm, {"l2_loss": 1}, 2),
        (cwise.tree.all_finite, {"all_finite": 1}, 1),
        (lambda t: cwise.tree.clip(t, 0, 1, reuse="tree"), {"clip": 1}, 1),
        (
            lambda t: cwise.tree.clip_by_global_norm(t, 1, reuse="tree"),
            {"l2_loss": 1, "scale": 1},
            4,
        ),
    ],
)
def test_tree_ops(f, kernels, launches):
    donated = (0,) if kernels.keys() & {"clip", "scale"} else ()
    program = Optimised(jax.jit(f, donate_argnums=donated), placed(tree(40)))
    assert program.kernels == kernels and program.launches <= launches
    assert program.copies == 0 and program.temporary_bytes < 4000


def test_a_reused_carry_is_not_copied(kernels_for_small_trees):
    def run(state, dones):
        def step(state, done):
            return cwise.tree.select(done, [0.0] * len(state), state, reuse="y"), None

        return lax.scan(step, state, dones)[0]

    program = Optimised(
        jax.jit(run, donate_argnums=0), *placed((tree(20), array(9, 256, dtype=bool)))
    )
    assert program.kernels == {"select": 1}
    assert program.copies <= 2 and program.temporary_bytes < 4000  # Only the loop's counter.


def in_optaxs_order(grads, state, params):
    return apply(params, state, grads)


def in_a_step(update):
    def step(params, state, grads):
        return update(jax.tree.map(jnp.sin, lax.optimization_barrier(grads)), state, params)

    return step


def in_a_loop(update):
    return lambda params, state, grads: lax.fori_loop(
        0, 5, lambda _, carry: update(grads, *carry[::-1]), (params, state)
    )


REUSING = cwise.fuse(in_optaxs_order, reuse=("params", "state"))
DONATING = {
    "a step round it": jax.jit(in_a_step(REUSING), donate_argnums=(0, 1)),
    "a loop round it": jax.jit(in_a_loop(REUSING), donate_argnums=(0, 1)),
    "a loop inside": cwise.jit(in_a_loop(in_optaxs_order), donate_argnums=(0, 1)),
    "donation alone": jax.jit(in_a_step(cwise.fuse(in_optaxs_order)), donate_argnums=(0, 1)),
    "gradients donated too": cwise.jit(apply, donate_argnums=(0, 1, 2)),
    "jit round it": jax.jit(REUSING, donate_argnums=(1, 2)),
    "cwise.jit": cwise.jit(in_optaxs_order, donate_argnums=(1, 2)),
}


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("name", DONATING)
def test_no_leaf_is_copied_in_any_order_of_arguments(name):
    leaves = [array(256, 64)] * 8  # Of one shape, so that types cannot tell them apart.
    program = Optimised(
        DONATING[name], *placed((leaves, jax.eval_shape(CLIP_ADAM.init, leaves), leaves))
    )
    assert program.kernels["fuse"] >= 2 and program.array_copies == 0


def test_a_donated_argument_that_the_caller_still_needs_is_not_overwritten():
    adamw, leaves = optax.adamw(1e-3), [array(256, 64)] * 8

    def step(params, state, grads):
        updates, state = cwise.fuse(adamw.update)(grads, state, params)
        return optax.apply_updates(params, updates), state, 0.0

    args = placed((leaves, jax.eval_shape(adamw.init, leaves), leaves))
    program = Optimised(jax.jit(step, donate_argnums=(0, 1)), *args)
    assert program.kernels == {"fuse": 2} and program.array_copies == 0


def test_a_dead_temporary_is_overwritten():
    def f(tree):
        products = [x @ x for x in tree]
        return [y / y.max() for y in [z + x for z, x in zip(products, tree, strict=True)]]

    program = Optimised(cwise.jit(f), placed([array(512, 512)] * 4))
    assert program.kernels["fuse"] == 2 and program.array_copies == 0
    assert len(re.findall(r"{\d}: \(\d, {}\)", program.text)) == 8  # Every output, in place.


def test_a_repeated_call_runs_once_and_an_unused_one_never():
    def f(x):
        return cwise.reciprocal(x) + jnp.sin(cwise.reciprocal(x)), cwise.clip(x, 0, 1)

    assert Optimised(jax.jit(lambda x: f(x)[0]), placed(array(999))).kernels == {"reciprocal": 1}


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("name", SLICED)
def test_no_call_is_handed_a_pointer_into_an_array(kernels_for_small_trees, name):
    f, shape = SLICED[name]
    program = Optimised(jax.jit(lambda v: f(cwise, v), donate_argnums=0), placed(array(*shape)))
    assert program.kernels.total() == program.text.count('_target="jax_cwise_') > 0


def test_scopes_reach_the_profile():
    @jax.jit
    def project(x):
        with jax.named_scope("projection"):
            return x @ x.T

    def f(tree):
        with jax.named_scope("model"):
            tree = [project(x) for x in tree]
        with jax.named_scope("update"):
            return [jnp.sin(x) for x in tree]

    text = Optimised(jax.jit(cwise.fuse(f)), placed(tree(3))).text
    assert "model/jit(project)/projection/dot_general" in text
    (call,) = (line for line in text.splitlines() if "jax_cwise_fuse" in line)
    assert "/update/" in call


def by_rows(x):
    return P("data") if x.ndim else P()


def test_a_replicated_update_on_eight_gpus_sends_nothing():
    program = update(12, mesh=h100_mesh(AxisType.Explicit))
    assert program.kernels == {"fuse": 2} and not program.collectives
    assert program.copies == 0 and program.launches <= 7 and program.temporary_bytes < 16_000


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_sharded_update_on_eight_gpus_sends_no_more_than_plain_jax(kind):
    ours, plain = (update(5, fused, mesh=h100_mesh(kind), spec_of=by_rows) for fused in (1, 0))
    assert ours.collectives == plain.collectives == {"all-reduce": 1}
    assert ours.copies == 0 and ours.launches <= plain.launches
    assert ours.kernels == {"fuse": 2}


def test_a_sharded_norm_on_eight_gpus_is_a_kernel_and_an_all_reduce():
    grads = placed(tree(12), h100_mesh(AxisType.Explicit), by_rows)
    program = Optimised(jax.jit(cwise.tree.norm), grads)
    assert program.kernels == {"l2_loss": 1} and program.collectives == {"all-reduce": 1}
    assert program.launches <= 3 and program.temporary_bytes < 4000


def test_a_sharded_norm_on_auto_axes_is_a_kernel_and_an_all_reduce():
    grads = placed(tree(12), h100_mesh(AxisType.Auto), by_rows)
    for norm in cwise.tree.norm, optax.tree.norm:
        program = Optimised(cwise.jit(norm), grads)
        assert program.kernels == {"fuse": 1} and program.collectives == {"all-reduce": 1}


@pytest.mark.parametrize("loop", [False, True], ids=["step", "scan"])
@pytest.mark.parametrize("scheme", training.SCHEMES)
def test_training_on_eight_gpus_sends_no_more_than_plain_jax(scheme, loop):
    mesh = h100_mesh(AxisType.Auto)
    state, batch = jax.eval_shape(training.start)
    args = placed(state, mesh, training.SCHEMES[scheme]), placed(batch, mesh, by_rows)
    step = training.steps if loop else training.step
    ours, plain = (Optimised(jit(step, donate_argnums=0), *args) for jit in (cwise.jit, jax.jit))
    assert ours.kernels["fuse"] >= (1 if loop else 2) and ours.collectives <= plain.collectives
    assert ours.array_copies <= plain.array_copies and ours.launches < plain.launches


@pytest.mark.parametrize(
    "twice",
    [
        lambda a: (a, a),
        lambda a: (a.sum(()), jnp.copy(a)),
        lambda a: (jnp.zeros(50), jnp.zeros_like(a)),
        lambda a: (jnp.cumsum(a) + 1, jnp.cumsum(a) + 1),
        lambda a: (a, a.reshape(5, 10).ravel()),
    ],
)
def test_a_value_that_is_returned_twice_gets_buffers_of_its_own(twice):
    f = cwise.jit(lambda a, b: (b.sum(), a.sum(), *twice(a)), donate_argnums=(0, 1))
    text = Optimised(f, *placed([array(50)] * 2)).text
    assert " select(" in text
    # XLA goes wrong where the results are one value until its very last pass.
    for operands in re.findall(r" tuple\((.*?)\)", text[text.index("ENTRY") :]):
        assert len(set(operands.split(", "))) == len(operands.split(", "))


@pytest.mark.parametrize(("count", "has_kernels"), [(6, False), (12, True)])
def test_a_loop_over_a_few_leaves_is_left_to_xla(count, has_kernels, loops_stay_with_xla):
    def loss(weights, x):
        for w in weights:
            x = jax.nn.gelu(x @ w)
        return x.sum()

    def steps(weights, xs):
        def step(weights, x):
            grads = jax.grad(loss)(weights, x)
            return [w - 0.1 * g for w, g in zip(weights, grads, strict=True)], None

        return lax.scan(step, weights, xs)[0]

    args = [array(64, 64)] * count, array(9, 32, 64)
    optimised = Optimised(cwise.jit(steps, donate_argnums=0), *placed(args))
    assert bool(optimised.kernels) == has_kernels


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="XLA copies what any branch returns")
@pytest.mark.parametrize("is_a_carry", [True, False])
def test_a_branch_that_may_keep_its_operands_adds_no_copies(is_a_carry, loops_stay_with_xla):
    def steps(leaves, flags):
        def step(leaves, flag):
            own = leaves if is_a_carry else [x @ (x.T @ x) for x in leaves]
            new = lax.cond(flag, lambda own: [2 * x + 1 for x in own], lambda own: own, own)
            return [x @ (x.T @ x) for x in new], None

        return lax.scan(step, leaves, flags)[0]

    args = placed((tree(12), array(9, dtype=bool)))
    ours, plain = (Optimised(jit(steps, donate_argnums=0), *args) for jit in (cwise.jit, jax.jit))
    assert ours.copies <= plain.copies and ours.launches <= plain.launches
    assert bool(ours.kernels) == is_a_carry
