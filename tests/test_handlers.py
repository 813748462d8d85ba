"""The FFI handlers, called directly with buffers that the lowering would never pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cwise._core.native import target_name

pytestmark = pytest.mark.gpu


def parse(buffers):
    """Shapes and dtypes from text like 'f4:2,3 bool:'."""
    pairs = (buffer.split(":") for buffer in buffers.split())
    return [(tuple(int(n) for n in shape.split(",") if n), dtype) for dtype, shape in pairs]


def call(op, operands, results):
    types = [jax.ShapeDtypeStruct(*result) for result in parse(results)]
    attributes = {} if op in ("l2_loss", "dot") else {"shared": np.int64(0)}
    arrays = [np.ones(shape, jnp.dtype(dtype)) for shape, dtype in parse(operands)]
    return jax.block_until_ready(jax.ffi.ffi_call(target_name(op), types)(*arrays, **attributes))


@pytest.mark.parametrize(
    "op, operands, results, message",
    [
        ("reciprocal", "f4:4", "f4:8", r"\(F32\[4\]\) do not broadcast to F32\[8\]"),
        ("reciprocal", "f4:8", "f4:4", "do not broadcast"),
        ("reciprocal", "f4:", "f4:8", "do not broadcast"),
        ("reciprocal", "f4:0", "f4:8", "do not broadcast"),
        ("reciprocal", "f4:4,2", "f4:4", "do not broadcast"),
        ("reciprocal", "f4:4", "f2:4", "no kernel for the dtypes"),
        ("reciprocal", "u1:4", "u1:4", "no kernel for the dtypes"),
        ("reciprocal", "f4:4 f4:4", "f4:4", "takes 1 operands here, got 2"),
        ("reciprocal", "f4:4 f4:4", "f4:4 f4:5", "do not broadcast"),
        ("tanh_grad", "f4:4", "f4:4", "takes 2 operands here, got 1"),
        ("clip", "f4:2,3,4 f4:2,1,4 f4:", "f4:2,3,4", "broadcasts over an inner axis"),
        ("select", "u1:4 f4:4 f4:4", "f4:4", "no kernel for the dtypes"),
        ("select", "bool:4 f4:4 i4:4", "f4:4", "no kernel for the dtypes"),
        ("select", "bool:3 f4:4,3 f4:4,3", "f4:4,3", "do not broadcast"),
        ("select", "bool:4 int4:4 int4:4", "int4:4", "smaller than a byte"),
        ("l2_loss", "f4:4", "f4:", "results and then scratch"),
        ("l2_loss", "f4:4,2", "f4:3 f4:0", "does not have the leading axes"),
        ("l2_loss", "f4:1000000", "f4: f4:3", "needs scratch for"),
        ("l2_loss", "i4:4", "f4: f4:0", "no kernel that sums"),
        ("l2_loss", "f4:4", "f4: f2:0", "no kernel that sums"),
        ("l2_loss", "f4:4", "i4: f4:0", "cannot write a sum"),
        ("dot", "f4:4 f4:5", "f4: f4:0", "differ in shape or dtype"),
        ("dot", "f4:4", "f4: f4:0", "takes 2 operands here, got 1"),
    ],
)
def test_mismatched_buffers_are_an_error(op, operands, results, message):
    with pytest.raises(Exception, match=f"INVALID_ARGUMENT.*jax_cwise {op}: .*{message}"):
        call(op, operands, results)
    assert call("reciprocal", "f4:2", "f4:2")[0].tolist() == [1, 1]


def test_a_rejected_call_touches_nothing():
    """The first leaf is sound and in place; the second is not sound."""
    x = jnp.full(1000, 2.0)
    witness = jax.dlpack.from_dlpack(x, copy=False)
    assert witness.unsafe_buffer_pointer() == x.unsafe_buffer_pointer()
    results = [jax.ShapeDtypeStruct((n,), "f4") for n in (1000, 5)]
    bad = jax.ffi.ffi_call(target_name("reciprocal"), results, input_output_aliases={0: 0})

    with pytest.raises(Exception, match="do not broadcast"):
        f = jax.jit(lambda x: bad(x, jnp.ones(4), shared=np.int64(0)), donate_argnums=0)
        jax.block_until_ready(f(witness))
    assert (x == 2).all()
