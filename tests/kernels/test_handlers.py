"""The FFI handlers, called directly with buffers that the lowering would never pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Bound
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_cwise._compiler.cuda import compiler, launch
from jax_cwise._compiler.leaves.codegen import generate, patterns, source
from jax_cwise._compiler.leaves.codegen.call import Leaf, Twins
from jax_cwise._compiler.leaves.codegen.program import LeafProgram, Slab
from jax_cwise._core import routes
from jax_cwise._core.native import target_name

pytestmark = pytest.mark.cuda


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


OVERLAPPING = {
    "map": lambda ops, x: ops.tanh_grad(x, x + 1),
    "choose": lambda ops, x: ops.select(x.ravel() > 0, 0, jnp.tile(x.reshape(-1, 1), 8)),
    "reduce": lambda ops, x: jax.vmap(ops.l2_loss)(x),
    "fuse": lambda ops, x: ops.fuse(lambda tree: [z * z for z in tree])([x, x + 1]),
}


@pytest.mark.parametrize("name", OVERLAPPING)
def test_a_result_that_partly_overlaps_an_operand_is_an_error(kernel_calls, name):
    import emulator

    x = jax.device_put(np.ones((64, 64), "f4"), jax.devices("cpu")[0])
    with emulator.overlapping(256), pytest.raises(Exception, match=r"result .* overlaps operand"):
        jax.block_until_ready(jax.jit(lambda x: OVERLAPPING[name](Bound("cuda"), x))(x))


def test_a_broadcast_operand_is_never_in_place(kernel_calls):
    import emulator

    x = jax.device_put(np.ones((64, 64), "f4"), jax.devices("cpu")[0])
    with emulator.overlapping(0), pytest.raises(Exception, match=r"overlaps operand PRED\[64\]"):
        jax.block_until_ready(Bound("cuda").select(x[0] > 0, x > 0, False))


def run_generated(call, shared, leaves):
    def lower(ctx, *args):
        def run(*args):
            with compiler.compiling([kernel.source], routes.targets(ctx)) as code:
                return launch.call(kernel, code, args)[0].sum() > 0

        return mlir.lower_fun(run, multiple_results=False)(ctx, *args)

    kernel, arrays = generate(call), jax.tree.leaves((shared, leaves))
    generated_p = Primitive("generated")
    generated_p.def_abstract_eval(lambda *_: jax.core.ShapedArray((), bool))
    mlir.register_lowering(generated_p, lower)
    return jax.jit(generated_p.bind)(*arrays).item()


@pytest.mark.x64
def test_generated_code_is_never_given_narrower_scalars_than_it_reads():
    call = [Twins(LeafProgram((), (np.dtype("f8"),), (), ("s0",)), [Leaf(())] * 2, per_leaf={0})]
    assert run_generated(call, [np.ones(2, "f8")], [[], []])
    with pytest.raises(Exception, match="2 elements of 8 bytes"):
        run_generated(call, [np.ones(2, "f4")], [[], []])


def test_generated_code_is_never_given_a_shorter_broadcast_or_history_than_it_reads():
    f4, row = np.dtype("f4"), np.int32(0)
    by_column = [
        Twins(LeafProgram((f4,), (), (), ("a0",)), [Leaf((3, 8), [patterns.of((3, 8), [1])])])
    ]
    assert run_generated(by_column, [], [[np.ones(8, f4)]])
    with pytest.raises(Exception, match="8 elements of 4 bytes"):
        run_generated(by_column, [], [[np.ones(3, f4)]])

    picks = LeafProgram((f4,), (row.dtype,), (), ("a0",), slabs_read=(Slab(0, "s0"),))
    history = [Twins(picks, [Leaf((8,), [None], slabs=[5])])]
    assert run_generated(history, [row], [[np.ones((5, 8), f4)]])
    with pytest.raises(Exception, match="40 elements of 4 bytes"):
        run_generated(history, [row], [[np.ones((4, 8), f4)]])


@pytest.mark.parametrize("value", [1, -1])
def test_the_emulator_notices_an_element_that_nobody_wrote(kernel_calls, monkeypatch, value):
    """It starts results with the bits of -1, which may also be their right value."""
    fill = [Twins(LeafProgram.filling(np.dtype("i4")), [Leaf((9,))])]
    with jax.default_device(jax.devices("cpu")[0]):
        assert run_generated(fill, [np.int32(value)], [[]]) == (value > 0)
        write = source.write
        monkeypatch.setattr(source, "write", lambda *a: write(*a).replace("leaf.size", "8"))
        with pytest.raises(Exception, match="fuse did not write element 8 of result 0"):
            run_generated(fill, [np.int32(value)], [[]])
