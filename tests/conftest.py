import functools
import importlib.util
import os

import hypothesis
import jax
import numpy as np
import pytest

# Test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 8)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--require-kernels", action="store_true", help="fail if the kernels are not compiled"
    )
    parser.addoption(
        "--require-gpu", action="store_true", help="fail if the kernels cannot run on a GPU"
    )


def pytest_runtest_setup(item):
    needs_gpu = item.get_closest_marker("gpu")
    require_gpu = item.config.getoption("--require-gpu")
    needs_kernels = needs_gpu or item.get_closest_marker("kernels")
    if needs_kernels and not importlib.util.find_spec("jax_cwise._kernels"):
        required = require_gpu or item.config.getoption("--require-kernels")
        (pytest.fail if required else pytest.skip)("the kernels are not compiled")
    if needs_gpu and jax.default_backend() != "gpu":
        (pytest.fail if require_gpu else pytest.skip)("JAX sees no GPU")


@pytest.fixture(params=["xla", pytest.param("cuda", marks=pytest.mark.gpu)])
def implementation(request):
    return request.param


@pytest.fixture
def ops(implementation):
    """The package's functions, bound to each implementation in turn."""
    from helpers import Bound

    return Bound(implementation)


@pytest.fixture
def kernel_calls():
    """Lowers as for a GPU, with stand-ins for the kernels. Lists the calls made to them."""
    import stand_ins

    with stand_ins.installed() as calls:
        yield calls


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def fuse(request):
    """`fuse`, made to rewrite its function: for real kernels, and for their stand-ins."""
    import jax_cwise

    if request.param == "stand-in":
        request.getfixturevalue("kernel_calls")
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield functools.partial(jax_cwise.fuse, implementation="cuda")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def strict_jax(request):
    """No implicit promotion, and 64-bit dtypes only in the tests that ask for them."""
    params = getattr(getattr(request.node, "callspec", None), "params", {})
    x64 = params.get("dtype") in ("float64", "complex128", "int64", "uint64")
    with (
        jax.enable_x64(x64 or bool(request.node.get_closest_marker("x64"))),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        yield
