"""How generated source becomes code in a lowered program. None of this needs a GPU."""

import concurrent.futures
import dataclasses
import re
import resource
import subprocess
import sys
import threading
import uuid

import emulator
import jax
import jax.numpy as jnp
import meshes
import numpy as np
import pytest
from helpers import cuda_text, double, kernels_in
from jax import lax
from jax.sharding import PartitionSpec

import jax_cwise as cwise
from jax_cwise._compiler.cuda import nvrtc
from jax_cwise._core import native, routes

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("standard_promotion")]

TREE = [jax.ShapeDtypeStruct((4, 3 + i), "f4") for i in range(3)]


@pytest.fixture
def sources(monkeypatch):
    """Lists what is compiled."""
    texts, compile_source = [], nvrtc.compile_source
    monkeypatch.setattr(
        nvrtc, "compile_source", lambda *a: texts.append(a[0]) or compile_source(*a)
    )
    return texts


def test_kernels_in_and_round_a_loop_compile_at_the_same_time(monkeypatch):
    all_three, compile_source = threading.Barrier(3, timeout=60), nvrtc.compile_source

    def wait_for_the_others(*args):
        all_three.wait()
        return compile_source(*args)

    def f(tree):
        tree = lax.fori_loop(0, 5, lambda _, own: list(map(jnp.sin, own)), double(tree))
        return list(map(jnp.cos, tree))

    monkeypatch.setattr(nvrtc, "compile_source", wait_for_the_others)
    assert kernels_in(cuda_text(cwise.fuse(f, implementation="cuda"), TREE)) == ["fuse"] * 3


def test_kernels_with_one_source_compile_once(sources):
    def twice(tree):
        return double(lax.optimization_barrier(double(tree)))

    assert kernels_in(cuda_text(cwise.fuse(twice, implementation="cuda"), TREE)) == ["fuse"] * 2
    assert len(sources) == 1


def test_a_failure_to_compile_reaches_the_caller_and_leaves_no_thread(monkeypatch):
    compile_source = nvrtc.compile_source
    monkeypatch.setattr(nvrtc, "compile_source", lambda _, card: compile_source("not C++", card))
    with pytest.raises(RuntimeError, match=r"(?s)does not compile:.*not C\+\+"):
        cuda_text(cwise.fuse(lambda tree: double(tree), implementation="cuda"), TREE)
    assert not [x for x in threading.enumerate() if x.name.startswith("jax_cwise")]


@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_on_a_mesh_the_source_shown_is_the_one_for_a_shard(kernel_calls, sources, kind):
    whole = [jnp.ones(size) for size in (2048, 4096, 1 << 16)]
    tree = meshes.put(meshes.make_mesh(kind), whole, [PartitionSpec(("a", "b"))] * 3)
    totals = cwise.jit(lambda tree: [jnp.sum(x * x) for x in tree], implementation="cuda")
    totals.lower(tree)
    assert sources == [totals.generated_source(tree)] != [totals.generated_source(whole)]


def test_no_text_of_the_users_reaches_the_source(sources):
    @jax.jit
    def secret_function(secret_argument):
        with jax.named_scope("secret scope"):
            return jax.tree.map(jnp.sin, secret_argument)

    cuda_text(
        cwise.fuse(secret_function), dict(zip(("secret a", "secret b"), TREE[:2], strict=True))
    )
    assert len(sources) == 1 and "secret" not in sources[0]


@pytest.mark.parametrize("capability, target", [(80, 80), (90, 90), (None, 75)])
def test_nvrtc_gives_machine_code_for_a_known_gpu(capability, target):
    image = nvrtc.compile_source('extern "C" __global__ void nothing() {}', capability)
    assert image.capability == target and image.code.startswith(b"\x7fELF") == bool(capability)


def test_no_product_is_contracted_with_a_sum():
    source = 'extern "C" __global__ void f(float* x) { x[0] = x[1] * x[2] - x[3]; }'
    ptx = nvrtc.compile_source(source, None).code
    assert b"mul.rn" in ptx and b"fma" not in ptx


def test_each_kind_of_card_gets_its_own_machine_code(monkeypatch):
    monkeypatch.setattr(routes, "capabilities", lambda _: (80, 90))
    monkeypatch.setattr(native, "why_unavailable", lambda _: None)
    text = cuda_text(cwise.fuse(lambda tree: [3 * x for x in tree]), TREE)
    assert re.findall(r'(image\w*) = "\\7FELF', text) == ["image", "image_90"]
    assert "awaits = false" in text


def exported_double():
    allowed = jax.export.DisabledSafetyCheck.custom_call("jax_cwise_fuse_v1")
    jitted = cwise.jit(lambda tree: double(tree), implementation="cuda")
    return jax.export.export(jitted, platforms=["cuda"], disabled_checks=[allowed])(TREE)


def test_an_export_has_ptx_and_machine_code_for_this_machines_cards(monkeypatch):
    monkeypatch.setattr(native, "capability", lambda _: 90)
    images = re.findall(r'(image\w*) = "(\\7FELF|//)', exported_double().mlir_module())
    assert images == [("image", "//"), ("image_90", "\\7FELF")]


@pytest.mark.gpu
def test_an_export_runs_where_it_was_written():
    leaves = [jnp.ones(x.shape) for x in TREE]
    assert exported_double().call(leaves)[0][0, 0] == 2


def test_ptx_that_the_driver_rejects_gets_an_error_with_the_remedy(kernel_calls, monkeypatch):
    monkeypatch.setattr(native, "capability", lambda _: None)
    exported = dataclasses.replace(exported_double(), platforms=("cpu",))
    leaves = jax.device_put([np.ones(x.shape, "f4") for x in TREE], jax.devices("cpu")[0])
    with pytest.raises(Exception, match=r"newer NVRTC .* Update the driver, or export"):
        jax.block_until_ready(exported.call(leaves))


def test_nvrtc_leaves_the_stack_limit_alone():
    source = "".join(f"__global__ void f{i}(float* x) {{ *x = tanf(*x); }}" for i in range(30))
    limits = {resource.getrlimit(resource.RLIMIT_STACK)}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiling = pool.submit(nvrtc.compile_source, f"{source} // {uuid.uuid4()}", 90)
        while not compiling.done():
            limits.add(resource.getrlimit(resource.RLIMIT_STACK))
    assert compiling.result().code and len(limits) == 1


def test_the_handler_picks_its_own_cards_code(kernel_calls, monkeypatch):
    compile_source, (emulated,) = nvrtc.compile_source, emulator.CAPABILITIES

    def only_for_the_emulator(source, card):
        return compile_source(source, emulated) if card == 90 else nvrtc.Image(b"unusable", card)

    monkeypatch.setattr(routes, "capabilities", lambda _: (80, 90, 100))
    monkeypatch.setattr(native, "why_unavailable", lambda _: None)
    monkeypatch.setattr(nvrtc, "compile_source", only_for_the_emulator)
    with jax.default_device(jax.devices("cpu")[0]):
        fused = cwise.fuse(double, implementation="cuda")
        assert fused([jnp.ones(2), jnp.ones(3)])[0].tolist() == [2, 2]


WITHOUT_NVRTC = """
import sys
sys.modules["cuda.pathfinder"] = None
import jax, jax.numpy as jnp, jax_cwise as cwise

def lower(**options):
    fused = cwise.fuse(lambda tree: [2 * x for x in tree], **options)
    return jax.jit(fused).trace([jnp.ones(2)] * 2).lower(lowering_platforms=("cuda",)).as_text()

assert "custom_call" not in lower() + lower()
lower(implementation="cuda")
"""


def test_without_nvrtc_it_warns_once_or_raises():
    run = subprocess.run([sys.executable, "-c", WITHOUT_NVRTC], capture_output=True, text=True)
    assert run.stderr.count("UserWarning: jax_cwise is using its jnp lowering") == 1
    assert "implementation='cuda': fuse needs NVRTC" in run.stderr
