"""The benchmark program works. Its targets are not tested: they depend on the machine."""

import importlib.metadata
import json
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jax_cwise as cwise

PROGRAM = pathlib.Path(__file__).parent.parent / "benchmarks" / "run.py"


@pytest.mark.slow
def test_filter_progress_json_and_chart(tmp_path):
    file, chart = tmp_path / "results.json", tmp_path / "chart.png"
    command = [sys.executable, PROGRAM, "eager/(select|l2)", "--json", file, "--chart", chart]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "eager/l2_loss/float32: " in run.stdout and "[2/2]" in run.stdout
    results = json.loads(file.read_text())["results"]
    assert [list(result["runs"]) for result in results] == [["ours", "jnp"]] * 2
    assert chart.read_bytes().startswith(b"\x89PNG")

    page = tmp_path / "performance-of-ops.md"
    sections = ["listing ^eager/", "grid select", "listing ^tree/"]
    page.write_text("".join(f"<!-- report.py: {x} -->\nold\n<!-- end -->\n" for x in sections))
    command = [sys.executable, PROGRAM.with_name("report.py"), file, "--docs", tmp_path]
    subprocess.run(command, check=True)
    listing, grid, unmeasured, _ = page.read_text().split("<!-- end -->")
    assert "| l2_loss, float32 |" in listing and "| `select` |" in grid and "old" in unmeasured
    assert "old" not in listing + grid


def test_workers_compile_without_the_drivers_cache():
    script = (
        "import functools, os, workers\n"
        "job = functools.partial(functools.partial, os.getenv, 'CUDA_CACHE_DISABLE')\n"
        "print(dict(workers.Crew().run({'disabled': job})))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=PROGRAM.parent, text=True)
    assert "{'disabled': '1'}" in output


@pytest.mark.slow
def test_whole_programs_are_checked_and_reported(tmp_path):
    file = tmp_path / "results.json"
    command = [
        sys.executable,
        PROGRAM.with_name("whole_programs.py"),
        "nnx",
        "--tiny",
        "--seconds=0",
        "--json",
        file,
    ]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0 and "cwise.jit" in run.stdout, run.stdout + run.stderr
    stored = json.loads(file.read_text())
    figures = stored["results"]["nnx"]
    assert {"jax.jit", "cwise.jit", "fuse by hand", "packed"} <= set(figures)

    second = tmp_path / "second.json"
    second.write_text(json.dumps({**stored, "results": {"sac": figures}}))
    page = tmp_path / "tables.md"
    page.write_text("Before\n<!-- report.py: speeds -->\nstale\n<!-- end -->\nafter")
    command = [sys.executable, PROGRAM.with_name("report.py"), file, second, "--docs", tmp_path]
    subprocess.run(command, check=True)
    text = page.read_text()
    assert text.index("| `sac` |") < text.index("| `nnx` |")
    assert "stale" not in text and text.endswith("<!-- end -->\nafter")


@pytest.mark.slow
def test_the_sweep_is_drawn(tmp_path):
    file = tmp_path / "sweep.json"
    options = ["--tiny", "--seconds=0", "--json", file]
    subprocess.run([sys.executable, PROGRAM.with_name("sweep.py"), *options], check=True)
    assert len(json.loads(file.read_text())["sweep"]) == 16
    command = [sys.executable, PROGRAM.with_name("report.py"), file, "--docs", tmp_path]
    subprocess.run(command, check=True)
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_first_calls_have_a_table_of_their_own(tmp_path):
    file = tmp_path / "results.json"
    script = PROGRAM.with_name("whole_programs.py")
    command = [sys.executable, script, "^ode", "--tiny", "--first-calls", "--json", file]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0 and "| `ode` |" in run.stdout, run.stdout + run.stderr
    stored = json.loads(file.read_text())
    seconds = stored["first_calls"]["ode"]
    assert list(seconds) == ["jax.jit", "cwise.jit", "packed"] and min(seconds.values()) > 0

    second = tmp_path / "second.json"
    known = {"small-gpt": {"jax.jit": 10, "cwise.jit": 8, "packed": 8.4}}
    second.write_text(json.dumps({**stored, "first_calls": known}))
    page = tmp_path / "tables.md"
    sections = "speeds", "first_calls"
    page.write_text("".join(f"<!-- report.py: {x} -->\nold\n<!-- end -->\n" for x in sections))
    command = [sys.executable, PROGRAM.with_name("report.py"), file, second, "--docs", tmp_path]
    subprocess.run(command, check=True)
    speeds, first_calls, _ = page.read_text().split("<!-- end -->")
    assert "old" in speeds and "old" not in first_calls and "| `ode` |" in first_calls
    assert "| `small-gpt` | 10.00 | 8.00 | 8.40 | 0.80 | 1.05 |" in first_calls


@pytest.mark.slow
def test_a_second_process_is_timed():
    command = [sys.executable, PROGRAM.with_name("second_process.py"), "ensemble", "--tiny"]
    name, *seconds = subprocess.check_output(command, text=True).splitlines()[-1].split("|")[1:-1]
    assert name.strip() == "`ensemble`" and [float(x) > 0 for x in seconds] == [True, True]


@pytest.mark.slow
@pytest.mark.gpu_compiler
def test_the_growth_of_compile_time_is_timed():
    command = [sys.executable, PROGRAM.with_name("compile_growth.py"), "20"]
    _, header, _, *rows = subprocess.check_output(command, text=True).splitlines()
    seconds = {row.split("|")[1].strip(): float(row.split("|")[2]) for row in rows}
    assert "20 leaves" in header and len(seconds) == 4 and seconds["Adam, packed"] > 0


def test_packing_is_timed():
    command = [sys.executable, PROGRAM.with_name("packing.py"), "4", "--runs=1"]
    *_, row, seal = subprocess.check_output(command, text=True).splitlines()
    size, calls = row.split("|")[1:3]
    assert size.strip() == "16 B" and [float(x) > 0 for x in calls.split(":")] == [True, True]
    assert seal.startswith("The seal costs")


def test_loops_are_checked_and_reported(tmp_path):
    file, page = tmp_path / "results.json", tmp_path / "tables.md"
    options = ["^ensemble", "--tiny", "--seconds=0", "--growth", "--json", file]
    subprocess.run([sys.executable, PROGRAM.with_name("loops.py"), *options], check=True)
    page.write_text(
        "".join(f"<!-- report.py: loop_{x} -->\nold\n<!-- end -->\n" for x in ("speeds", "costs"))
    )
    subprocess.run(
        [sys.executable, PROGRAM.with_name("report.py"), file, "--docs", tmp_path], check=True
    )
    assert page.read_text().count("| `ensemble` |") == 2 and "unroll=32 |" in page.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("times_the_rows", [1, 10])
def test_every_program_with_loops_has_kernels(times_the_rows, monkeypatch, standard_promotion):
    pytest.importorskip("gymnax")
    monkeypatch.syspath_prepend(PROGRAM.parent)
    from loop_contest import PROGRAMS
    from programs.variants import Variant

    for name, entry in PROGRAMS.items():
        with jax.enable_x64(entry.needs_float64):
            function, arguments = entry.build(Variant(times_the_rows=times_the_rows))
            report = cwise.jit(function).explain_on("gpu", *arguments)
        # PPO's epochs are wide products, and NumPyro's search for a start is short.
        has_others = name.endswith("ppo-iteration") or name == "numpyro-nuts"
        assert "loop 1" in report and (has_others or "not one kernel" not in report), name


@pytest.mark.slow
def test_every_whole_program_returns_the_state_that_it_takes(monkeypatch, standard_promotion):
    monkeypatch.syspath_prepend(PROGRAM.parent)
    from programs import PROGRAMS

    for name, build in PROGRAMS.items():
        program = build(True)
        state, _ = jax.eval_shape(program.make_step(lambda f: f), program.state, program.batch)
        assert jax.tree.map(jnp.shape, state) == jax.tree.map(jnp.shape, program.state), name


@pytest.mark.llvm
def test_the_table_of_libraries_has_their_versions_and_speeds(tmp_path):
    stored, page = tmp_path / "cpu.json", tmp_path / "tables.md"
    page.write_text("<!-- report.py: libraries -->\n<!-- end -->\n")
    options = "curve-fits", "--tiny", "--seconds=0", "--json", stored
    subprocess.run([sys.executable, PROGRAM.with_name("on_a_cpu.py"), *options], check=True)
    command = [sys.executable, PROGRAM.with_name("report.py"), stored, "--docs", tmp_path]
    subprocess.run(command, check=True)
    library = f"optimistix {importlib.metadata.version('optimistix')}"
    assert re.search(rf"\| {library} \| .*`curve-fits`.* \| not timed \|", page.read_text())


@pytest.mark.slow
def test_a_guides_script_is_timed_with_and_without_kernels():
    command = [sys.executable, PROGRAM.with_name("guide_scripts.py"), "optimistix", "--runs=1"]
    name, *seconds = subprocess.check_output(command, text=True).splitlines()[-1].split("|")[1:-1]
    assert name.strip() == "`optimistix_fits.py`" and [float(x) > 0 for x in seconds] == [True] * 2


@pytest.mark.llvm
def test_programs_on_a_cpu_are_checked_and_reported():
    command = [sys.executable, PROGRAM.with_name("on_a_cpu.py"), "hidden", "--tiny", "--seconds=0"]
    *_, row = subprocess.check_output(command, text=True).splitlines()
    assert row.startswith("| `hidden-states` |") and row.count("|") == 10


@pytest.mark.slow
@pytest.mark.llvm
def test_each_program_with_a_target_on_a_cpu_has_kernels(monkeypatch, standard_promotion):
    pytest.importorskip("gymnax")
    monkeypatch.syspath_prepend(PROGRAM.parent)
    import on_a_cpu
    from programs.variants import Variant

    for name in (*on_a_cpu.TARGETS, "rollouts"):
        with jax.enable_x64(on_a_cpu.PROGRAMS[name].needs_float64):
            function, arguments = on_a_cpu.PROGRAMS[name].build(Variant(is_for_a_cpu=True))
            report = cwise.jit(function).explain(*arguments)
        assert ": one kernel" in report, name
