"""Which trees get a kernel when the choice is ours, and in how many calls."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gpu_compiler import Optimised, placed
from helpers import Bound, cuda_text, kernels_in
from jax import lax

import jax_cwise as cwise

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("standard_promotion")]


def tree(count, *shape):
    return [jax.ShapeDtypeStruct(shape, "f4")] * count


OPS = {
    "norm": lambda ops, t: ops.tree.norm(t),
    "norms": lambda ops, t: ops.tree.norm(t, per_leaf=True),
    "grad l2_loss": lambda ops, t: jax.grad(ops.tree.l2_loss)(t),
    "all_finite": lambda ops, t: ops.tree.all_finite(t),
    "clip": lambda ops, t: ops.tree.clip(t, 0, 1),
    "clip_by_global_norm": lambda ops, t: ops.tree.clip_by_global_norm(t, 1.0, reuse="tree"),
    "select": lambda ops, t: ops.tree.select(t[0].sum() > 0, t, [-x for x in t]),
}


@pytest.mark.parametrize("name", OPS)
def test_a_tree_needs_many_leaves_or_many_bytes(name):
    def has_kernels(leaves, implementation=None):
        return bool(kernels_in(cuda_text(lambda t: OPS[name](Bound(implementation), t), leaves)))

    assert not has_kernels(tree(1, 99)) and not has_kernels(tree(11, 99))
    assert has_kernels(tree(12, 99)) and has_kernels(tree(2, 2048, 2048))
    assert has_kernels(tree(1, 99), "cuda")


def test_an_op_on_one_array_always_takes_its_kernel():
    assert kernels_in(cuda_text(cwise.l2_loss, *tree(1, 3))) == ["l2_loss"]
    assert kernels_in(cuda_text(lambda x: cwise.select(x[:, 0] > 0, x, 0), *tree(1, 3, 2)))


def test_rows_are_reset_by_a_kernel_only_in_a_large_state():
    def kernels(rows):
        state, done = tree(40, rows, 64), jax.ShapeDtypeStruct((rows,), bool)
        reset = functools.partial(cwise.tree.select, reuse="y")
        return kernels_in(cuda_text(reset, done, tree(40, 64), state))

    assert (kernels(64), kernels(16384)) == ([], ["select"])


def test_a_forced_fuse_resets_the_rows_of_a_small_state_too():
    reset = cwise.fuse(cwise.tree.select, implementation="cuda")
    done, state = jax.ShapeDtypeStruct((8,), bool), tree(3, 8, 5)
    assert kernels_in(cuda_text(reset, done, state, state)) == ["fuse"]


def test_inside_jit_a_small_tree_joins_the_generated_kernels():
    assert kernels_in(cuda_text(cwise.jit(cwise.tree.norm), tree(8, 99))) == ["fuse"] * 2


def auto_reset(select):
    def step(state, keys):
        state = [x + jnp.sin(y) for x, y in zip(state, state[::-1], strict=True)]
        fresh = [jax.random.uniform(keys, x.shape) for x in state]
        return select(state[0][:, 0] > 1, fresh, state), None

    return lambda state: lax.scan(step, state, jax.random.split(jax.random.key(0), 5))[0]


def solver(norm):
    def solve(state):
        return lax.while_loop(lambda t: norm(t) > 1e-3, lambda t: [jnp.sin(x) for x in t], state)

    return jax.vmap(solve)


def where(done, x, y):
    return jax.tree.map(functools.partial(jnp.where, done[:, None]), x, y)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    "program, ours, plain",
    [(auto_reset, cwise.tree.select, where), (solver, cwise.tree.norm, optax.tree.norm)],
)
def test_a_small_simulation_launches_no_more_than_in_plain_jax(program, ours, plain):
    state = placed([jax.ShapeDtypeStruct((64, 5), "f4")] * 4)
    ours, plain = (Optimised(jax.jit(program(op)), state) for op in (ours, plain))
    assert not ours.kernels and ours.launches <= plain.launches


def test_a_call_has_at_most_500_leaves_unless_it_has_one_result():
    leaves = tree(1001, 3)
    assert kernels_in(cuda_text(lambda t: cwise.tree.clip(t, 0, 1), leaves)) == ["clip"] * 3
    assert kernels_in(cuda_text(cwise.fuse(lambda t: [2 * x for x in t]), leaves)) == ["fuse"] * 3
    assert kernels_in(cuda_text(cwise.tree.norm, leaves)) == ["l2_loss"]


@pytest.mark.cuda
def test_leaves_keep_their_order_across_calls():
    leaves = [np.full(4, i, "f4") for i in range(501)]
    norms = Bound("cuda").tree.norm(leaves, per_leaf=True)
    assert [x.item() for x in norms] == list(range(0, 1002, 2))
