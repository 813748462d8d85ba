"""The ops in NumPy, in extended precision, written from the manual."""

import numpy as np
from helpers import exact


def reciprocal(x):
    if x.dtype.kind == "i":
        return np.where(np.isin(x, (1, -1)), x, 0).astype(x.dtype)
    return 1 / exact(x)


def reciprocal_grad(y, dy):
    return -exact(dy) * exact(y).conj() ** 2


def sqrt_grad(y, dy):
    return exact(dy) / (2 * exact(y).conj())


def rsqrt_grad(y, dy):
    return -exact(dy) * exact(y).conj() ** 3 / 2


def tanh_grad(y, dy):
    return exact(dy) * (1 - exact(y) ** 2)


def sigmoid_grad(y, dy):
    return exact(dy) * exact(y) * (1 - exact(y))


def l2_loss(x, axis=None):
    return np.sum(exact(x) ** 2, axis) / 2


def select(cond, x, y):
    rank = max(np.ndim(x), np.ndim(y), np.ndim(cond))
    return np.where(np.reshape(cond, np.shape(cond) + (1,) * (rank - np.ndim(cond))), x, y)


def clip(x, low, high):
    """For operands of one dtype, without NaN."""
    value = np.where(high < x, high, x)
    return np.where(value < low, low, value)
