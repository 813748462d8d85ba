"""JAX code in the kernels' place, so that the GPU's routes can run on any device."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

from jax_cwise._core import native, routes, sharding
from jax_cwise._core.elementwise import Elementwise
from jax_cwise._core.reduction import Reduction
from jax_cwise._fuse import kernel, nvrtc


def interpret(call, arrays, scalars):
    """What `kernel.launch` returns."""
    program, leaves = call.program, []
    operands = [*scalars, *(x for column in arrays for x in column)]
    varying = tuple(frozenset().union(*map(sharding.varying, operands)))
    for leaf in range(call.leaves):
        shape, passed = arrays[0][leaf].shape if arrays else (), iter(scalars)
        env = {f"a{k}": column[leaf] for k, column in enumerate(arrays)}
        for k, dtype in enumerate(program.scalars):
            x = call.constants[k] if k in call.constants else next(passed)
            assert x.dtype == dtype and x.shape in ((), (call.leaves,))
            env[f"s{k}"] = jnp.broadcast_to(x[leaf] if x.ndim else x, shape)
        for name, x in env.items():
            if missing := tuple(axis for axis in varying if axis not in sharding.varying(x)):
                env[name] = lax.pcast(x, missing, to="varying")
        for k, step in enumerate(program.steps):
            env[f"v{k}"] = step.primitive.bind(*map(env.get, step.operands), **dict(step.params))
        leaves.append(env)

    def total(name, x):
        return getattr(lax, name)(x, range(x.ndim))

    outputs = [env[name] for name in program.outputs for env in leaves]
    inputs = [x for column in arrays for x in column]
    assert all(inputs[i].shape == outputs[o].shape for i, o in call.aliases.items())
    return outputs + [
        jnp.stack([total(t.primitive.name, env[t.operand]) for env in leaves])
        for t in program.totals
    ]


@contextlib.contextmanager
def installed():
    calls, choose = [], routes.choose

    def with_kernel(self, operands, **params):
        calls.append(self.name)
        return self.with_jnp(operands, **params)

    def launch(call, _, arrays, scalars):
        calls.append("fuse")
        return interpret(call, arrays, scalars)

    def choose_as_on_a_gpu(name, ctx, implementation, *_, **options):
        return choose(name, ctx, implementation, True, **options)

    jax.clear_caches()
    with (
        mock.patch.object(routes, "choose", choose_as_on_a_gpu),
        mock.patch.object(native, "why_unavailable", lambda _: None),
        mock.patch.object(nvrtc, "why_unavailable", lambda: None),
        mock.patch.object(Elementwise, "with_kernel", with_kernel),
        mock.patch.object(Reduction, "with_kernel", with_kernel),
        mock.patch.object(kernel, "launch", launch),
    ):
        yield calls
    jax.clear_caches()
