"""The options for XLA's CUDA graphs that `jit` chooses, and the target that it calls."""

import contextlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optax
import pytest
import training
from gpu_compiler import h100_mesh, placed
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType

import jax_cwise as cwise
from jax_cwise._core import compiler_options

pytestmark = pytest.mark.usefixtures("standard_promotion")

MODE = "xla_gpu_command_buffer_scheduling_mode"
WEIGHTS = np.random.default_rng(0).standard_normal((1024, 1024), np.float32) / 32


def layer(x):
    mixed = jnp.tanh(x @ x.T @ x / 32)
    return mixed - mixed.mean(0) + jnp.cumsum(x, 1) / 1024


def in_a_scan(x, length=50):
    return lax.scan(lambda x, _: (layer(x), None), x, length=length)[0]


def in_two_scans(x):
    return lax.scan(lambda x, _: (in_a_scan(x, 5), None), x, length=5)[0]


def until_it_grows(x):
    return lax.while_loop(
        lambda s: s[1] < 9, lambda s: (layer(s[0]), s[1] + in_step(s[0])), (x, 0)
    )[0]


def in_step(x):
    return 1 + (x.max() > 1e9)


def in_a_scan_of_whiles(x):
    return lax.scan(lambda x, _: (until_it_grows(x), None), x, length=2)[0]


def by_jaxs_solver(x):
    return jax.scipy.sparse.linalg.cg(x @ x.T + jnp.eye(len(x)), x[0])[0]


def by_lineax(x):
    matrix = x @ x.T + jnp.eye(len(x))
    operator = lineax.MatrixLinearOperator(matrix, lineax.positive_semidefinite_tag)
    return lineax.linear_solve(operator, x[0], lineax.CG(1e-4, 1e-4), throw=False).value


def beside_a_foreign_call(x):
    return jax.ffi.ffi_call("theirs", jax.ShapeDtypeStruct(x.shape, x.dtype))(in_a_scan(x))


theirs_p = Primitive("theirs")
theirs_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(theirs_p, jax.ffi.ffi_lowering("theirs"))


def beside_a_foreign_primitive(x):
    return theirs_p.bind(in_a_scan(x))


def beside_jaxs_own_calls(x):
    small = jnp.linalg.solve(x[:99, :99], jnp.linalg.eigh(x[:99, :99])[1])
    return in_a_scan(x), lax.top_k(small, 3), jax.pure_callback(np.sin, x, x)


def mostly_outside(x):
    for _ in range(40):
        x = layer(x)
    return in_a_scan(x, 8)


def with_many_products_abreast(x):
    def step(x, _):
        return jnp.tanh(sum(x @ x[i] for i in range(20)) * x), None

    return lax.scan(step, x, length=50)[0]


def on_large_arrays(x):
    return lax.scan(lambda y, _: (jnp.tanh(y @ x), None), jnp.tile(x, (20, 1)), length=9)[0]


def one_kernel(x):
    return lax.fori_loop(0, 1000, lambda _, x: jnp.sin(x), x)


def chosen(jitted, *args):
    found = re.search(r"XLA's settings: concurrent graphs(, which hold)?", jitted.explain(*args))
    return found and ("with loops" if found[1] else "concurrent")


CHOICES = {
    in_a_scan: "concurrent",
    in_two_scans: "with loops",
    until_it_grows: "with loops",
    in_a_scan_of_whiles: "with loops",
    by_jaxs_solver: "with loops",
    by_lineax: "with loops",
    with_many_products_abreast: "with loops",
    on_large_arrays: None,
    layer: None,
    mostly_outside: None,
    one_kernel: None,
    beside_a_foreign_call: None,
    beside_a_foreign_primitive: None,
}


@pytest.mark.parametrize("f", CHOICES)
def test_the_choice(f):
    assert chosen(cwise.jit(f), WEIGHTS) == CHOICES[f]
    assert chosen(cwise.jit(f, implementation="xla"), WEIGHTS) is None


def test_jaxs_own_custom_calls_are_not_foreign():
    assert chosen(cwise.jit(beside_jaxs_own_calls), WEIGHTS) == "concurrent"


class TestWithoutTheGpuCompiler:
    """XLA for a CPU takes the options too, so these run on any release of JAX."""

    @pytest.fixture
    def is_given(self, tmp_path):
        def compile_and_read(f):
            lowered = jax.jit(f).lower(WEIGHTS[:4])
            compiler_options.propose(lowered.compiler_ir(), {MODE: "CONCURRENT"})
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # A foreign call has no handler.
                lowered.compile({"xla_dump_to": str(tmp_path / "dump")})
            return "CONCURRENT" in max(tmp_path.glob("dump/*.debug_options")).read_text()

        return compile_and_read

    def test_a_proposal_reaches_xla(self, is_given):
        assert is_given(lambda x: jnp.sin(x))

    def test_but_not_beside_a_foreign_kernel(self, is_given):
        assert not is_given(lambda x: theirs_p.bind(x))

    @pytest.mark.parametrize("flag", ["xla_gpu_enable_command_buffer=", "xla_dump_hlo_as_text"])
    def test_flags_may_stand_in_a_file(self, is_given, tmp_path, monkeypatch, flag):
        (tmp_path / "flags").write_text(f"--{flag}\n")
        monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "flags"))
        assert is_given(lambda x: jnp.cos(x)) == ("command_buffer" not in flag)


@pytest.mark.parametrize(("width", "expected"), [(16, None), (512, "concurrent"), (2048, None)])
def test_a_step_gets_branches_only_if_it_waits_for_many_short_products(width, expected):
    optimizer = optax.adam(1e-3)

    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x.mean()

    def step(weights, state, x):
        return training.update_with(optimizer)(weights, state, jax.grad(loss)(weights, x))

    weights = [jax.ShapeDtypeStruct((width, width), "f4")] * 40
    args = weights, jax.eval_shape(optimizer.init, weights), np.zeros((16, width), "f4")
    assert chosen(cwise.jit(step, donate_argnums=(0, 1)), *args) == expected


@pytest.mark.parametrize(("leaves", "has_a_graph"), [(8, False), (100, True)])
def test_a_few_kernels_get_a_graph_if_they_have_many_buffers(leaves, has_a_graph):
    track = cwise.jit(lambda old, new: optax.incremental_update(new, old, 0.25), donate_argnums=0)
    average = [jnp.zeros(i + 2) for i in range(leaves)]
    assert ("however short" in track.explain(average, average)) == has_a_graph
    for new in [[jnp.full(x.shape, value) for x in average] for value in (4.0, 5.0, 6.0)]:
        average = track(average, new)
    np.testing.assert_array_equal(np.concatenate(average), 3)


@pytest.mark.gpu
@pytest.mark.parametrize("f", [f for f, choice in CHOICES.items() if choice])
def test_the_choice_changes_no_bit(f):
    lowered = cwise.jit(f).lower(WEIGHTS)
    ours, plain = lowered.compile(), lowered.compile({MODE: "LHS"})
    # The graph is recorded in one call, and is given other buffers in the next.
    inputs = [jnp.asarray(WEIGHTS * scale) for scale in (1, 0.5, 2, 1)]
    for actual, x in zip([ours(x) for x in inputs], inputs, strict=True):
        np.testing.assert_array_equal(actual, plain(x))


FROM_THE_CACHE = """
import sys, jax, jax.numpy as jnp, numpy as np, jax_cwise as cwise
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))

def f(x):
    x = jax.lax.fori_loop(0, 100, lambda _, x: jnp.cos(x), x)
    return jax.lax.while_loop(lambda x: x.max() < 9, lambda x: x + jnp.tanh(x @ x).mean(), x)

x = np.eye(1024, dtype="f4")
print(np.asarray(cwise.jit(f)(x)).max(), events.count("cache_misses"), events.count("cache_hits"))
print("hold its loops" in cwise.jit(f).explain(x))
"""


@pytest.mark.gpu
def test_a_second_process_finds_the_program_in_the_persistent_cache(tmp_path):
    command = [sys.executable, "-c", FROM_THE_CACHE, tmp_path]
    (value, *first), second = (subprocess.check_output(command, text=True).split() for _ in "12")
    assert first == ["1", "0", "True"] and second == [value, "0", "1", "True"]


@pytest.fixture
def options_of(tmp_path):
    """Compiles for an H100, and gives the options that differ from XLA's defaults."""

    def compile_and_read(jitted, x=WEIGHTS, mesh=None, **options):
        jitted.lower(placed(x, mesh)).compile({"xla_dump_to": str(tmp_path), **options})
        return max(tmp_path.glob("*.debug_options")).read_text()

    return compile_and_read


@pytest.mark.gpu_compiler
class TestWhatXlaIsGiven:
    def test_the_choice(self, options_of):
        options = options_of(cwise.jit(until_it_grows), xla_gpu_enable_fast_min_max=True)
        assert all(x in options for x in ("CONCURRENT", "WHILE", "fast_min_max"))

    def test_nothing_for_another_program(self, options_of):
        cwise.jit(in_a_scan).lower(placed(WEIGHTS))
        assert "CONCURRENT" not in options_of(jax.jit(in_a_scan))

    def test_nothing_for_the_program_round_a_nested_jit(self, options_of):
        assert "CONCURRENT" not in options_of(jax.jit(lambda x: cwise.jit(in_a_scan)(x).sum()))

    def test_nothing_on_a_mesh(self, options_of):
        assert "CONCURRENT" not in options_of(cwise.jit(in_a_scan), mesh=h100_mesh(AxisType.Auto))

    def test_only_the_users_own(self, options_of):
        options = options_of(cwise.jit(until_it_grows, compiler_options={MODE: "SERIALIZE"}))
        assert "SERIALIZE" in options and "WHILE" not in options

    def test_nothing_if_a_flag_is_set(self, options_of, monkeypatch):
        monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_graph_min_graph_size=5")
        assert "CONCURRENT" not in options_of(cwise.jit(lambda x: in_a_scan(x)))

    @pytest.mark.parametrize("lacking", [{MODE: "NEW"}, {"xla_gpu_graph_of_a_new_kind": 1}])
    def test_nothing_if_it_lacks_an_option(self, options_of, monkeypatch, lacking):
        propose = compiler_options.propose
        monkeypatch.setattr(compiler_options, "propose", lambda x, own: propose(x, own | lacking))
        assert "WHILE" not in options_of(cwise.jit(lambda x: until_it_grows(x)))

    def test_nothing_if_it_would_take_much_memory(self, options_of, monkeypatch):
        monkeypatch.setattr(compiler_options, "_bytes_to_spare", lambda _: 1000)
        assert "CONCURRENT" not in options_of(cwise.jit(lambda x: in_a_scan(x)))

    def test_a_users_bad_option_is_still_an_error(self, options_of):
        with pytest.raises(jax.errors.JaxRuntimeError, match="xla_gpu_nonsense"):
            options_of(cwise.jit(in_a_scan), xla_gpu_nonsense=1)


@pytest.mark.gpu_compiler
def test_kernels_are_loaded_ahead_wherever_there_may_be_collectives():
    def targets(text):
        return set(re.findall(r"jax_cwise_\w+", text))

    jitted = cwise.jit(one_kernel, implementation="cuda")
    assert targets(jitted.lower(placed(WEIGHTS)).as_text()) == {"jax_cwise_fuse_v1_alone"}
    on_a_mesh = jitted.lower(placed(WEIGHTS, h100_mesh(AxisType.Explicit)))
    assert targets(on_a_mesh.as_text()) == {"jax_cwise_fuse_v1"}
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jax_cwise_fuse_v1")]
    exported = jax.export.export(jitted, platforms=["cuda"], disabled_checks=allowed)(WEIGHTS)
    assert targets(exported.mlir_module()) == {"jax_cwise_fuse_v1"}
