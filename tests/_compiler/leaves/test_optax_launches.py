"""An optimiser's launches do not grow with its leaves, once XLA's GPU compiler has had its way."""

import inspect

import jax
import optax
import pytest
from gpu_compiler import Optimised, placed
from optax._src import alias

import jax_cwise as cwise

pytestmark = [pytest.mark.gpu_compiler, pytest.mark.usefixtures("standard_promotion")]

# docs/leaves.md lists these too.
COEFFICIENT_WISE = """
    adabelief adadelta adagrad adam adamax adamaxw adamw adan amsgrad fromage lamb lars lion
    novograd optimistic_adam_v2 optimistic_gradient_descent polyak_sgd radam rmsprop rprop sgd
    sign_sgd signum yogi
""".split()  # noqa: SIM905
DEPRECATED = {"optimistic_adam"}

ADAM, CLIP = optax.adam(1e-3), optax.clip_by_global_norm(1.0)
OPTIMIZERS = {name: getattr(optax, name)(1e-3) for name in COEFFICIENT_WISE} | {
    "noisy_sgd": optax.noisy_sgd(1e-3, key=0),
    "apply_if_finite": optax.apply_if_finite(ADAM, 3),
    "MultiSteps": optax.MultiSteps(ADAM, 3),
    "MultiSteps that skips": optax.MultiSteps(ADAM, 3, should_skip_update_fn=optax.skip_not_finite),
    "dadapt_adamw": optax.contrib.dadapt_adamw(),
    "prodigy": optax.contrib.prodigy(),
    "dog": optax.contrib.dog(),
    "schedule_free_adamw": optax.contrib.schedule_free_adamw(),
}
IN_MANY_PASSES = {
    "adafactor": optax.adafactor(1e-3, min_dim_size_to_factor=4),
    "sm3": optax.sm3(1e-3),
    "lbfgs": optax.lbfgs(0.1, linesearch=None),
    "adaptive_grad_clip": optax.chain(optax.adaptive_grad_clip(0.1), ADAM),
    "centralize": optax.chain(optax.centralize(), ADAM),
}


def test_every_optimizer_is_tested_or_listed():
    functions = inspect.getmembers(alias, inspect.isfunction)
    own = {name for name, f in functions if f.__module__ == alias.__name__ and name[0] != "_"}
    assert own <= {*COEFFICIENT_WISE, *IN_MANY_PASSES, "noisy_sgd", *DEPRECATED}


def compiled(optimizer, leaves, takes_the_loss=False, seeds=()):
    def update(params, state, grads, loss):
        grads = [g / 8 for g in grads]  # Temporaries, as in a step.
        extra = {"value": loss} if takes_the_loss else {}
        updates, state = optimizer.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    tree = [jax.ShapeDtypeStruct((8, 9 + i)[i % 2 :], "f4") for i in range(leaves)]
    args = tree, jax.eval_shape(optimizer.init, tree), tree, jax.ShapeDtypeStruct((), "f4")
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*seeds, *x.shape), x.dtype), args)
    step = cwise.jit(jax.vmap(update) if seeds else update, donate_argnums=(0, 1))
    return Optimised(step, *placed(args))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sweep(every=4)
def test_launches_do_not_grow_with_the_leaves(name):
    # One launch for each leaf of either rank would be more than any of these has in all.
    program = compiled(OPTIMIZERS[name], 28, takes_the_loss=name == "polyak_sgd")
    keys = int(name == "noisy_sgd")  # XLA copies a donated one.
    assert program.launches < 14 and program.array_copies <= keys


@pytest.mark.parametrize("name", IN_MANY_PASSES)
def test_nor_do_those_of_many_passes(name):
    few, many = (compiled(IN_MANY_PASSES[name], leaves) for leaves in (16, 32))
    # XLA may start the first loop of L-BFGS before the gradients' norm, and so on copies of them.
    assert many.array_copies <= (32 if name == "lbfgs" else 0)
    assert many.launches - many.array_copies <= few.launches - few.array_copies + 1


@pytest.mark.parametrize("optimizer", [optax.lamb(1e-3), optax.chain(CLIP, ADAM)])
def test_nor_do_they_under_vmap(optimizer):
    few, many = (compiled(optimizer, leaves, seeds=(4,)) for leaves in (16, 32))
    assert many.launches <= few.launches + 1
