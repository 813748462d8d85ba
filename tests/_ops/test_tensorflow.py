"""TensorFlow's recorded results: see data/README.md."""

import pathlib

import jax
import numpy as np
import pytest
from helpers import assert_close

FUNCTIONS = {
    "Reciprocal": "reciprocal",
    "Inv": "inv",
    "ReciprocalGrad": "reciprocal_grad",
    "InvGrad": "inv_grad",
    "SqrtGrad": "sqrt_grad",
    "RsqrtGrad": "rsqrt_grad",
    "TanhGrad": "tanh_grad",
    "SigmoidGrad": "sigmoid_grad",
    "L2Loss": "l2_loss",
    "Select": "select",
    "ClipByValue": "clip",
}

CASES = {}
with np.load(pathlib.Path(__file__).parents[1] / "data" / "tf_cases.npz") as recorded:
    for key, array in recorded.items():
        case, field = key.rsplit("/", 1)
        CASES.setdefault(case, {})[field] = array


def test_every_case_is_there():
    assert len(CASES) == 296


@pytest.mark.x64
@pytest.mark.parametrize("case", CASES)
@pytest.mark.sweep(every=5)
def test_matches_tensorflow(ops, case):
    op, fields = case.split("/")[0], CASES[case]
    function = getattr(ops, FUNCTIONS[op])
    inputs = [fields[name] for name in ("in0", "in1", "in2") if name in fields]

    result = function(*inputs)
    assert result.dtype == fields["out"].dtype
    if op in ("Select", "ClipByValue") or result.dtype.kind == "i":
        np.testing.assert_array_equal(result, fields["out"], strict=True)
    else:
        assert_close(result, fields["out"], eps=8)

    for k in range(len(inputs)):
        if f"grad{k}" in fields:
            gradient = jax.grad(lambda *args: function(*args).sum(), k)(*inputs)
            # dy * (1 - 2y) cancels near y = 1/2.
            scale = abs(inputs[1]) if (op, k) == ("SigmoidGrad", 0) else 0
            eps = np.finfo(gradient.dtype).eps
            expected = fields[f"grad{k}"]
            assert gradient.shape == expected.shape
            assert np.isclose(gradient, expected, 8 * eps, 8 * eps * scale, equal_nan=True).all()
