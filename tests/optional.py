"""Flax NNX, which often cannot be imported on the newest JAX. A test that uses it then skips."""

import pytest


class _Missing:
    Module = object  # So that test modules can still define their classes.

    def __getattr__(self, name):
        if name.startswith("_") or name == "pytestmark":
            raise AttributeError(name)
        pytest.skip("Flax NNX cannot be imported on this JAX")


try:
    from flax import nnx
except ImportError:
    nnx = _Missing()
