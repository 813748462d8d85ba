"""The benchmark program works. Its targets are not tested: they depend on the machine."""

import json
import pathlib
import subprocess
import sys

PROGRAM = pathlib.Path(__file__).parent.parent / "benchmarks" / "run.py"


def test_filter_progress_json_and_chart(tmp_path):
    files = tmp_path / "results.json", tmp_path / "chart.png"
    command = [
        sys.executable,
        PROGRAM,
        "eager/(select|l2)",
        "--json",
        files[0],
        "--chart",
        files[1],
    ]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0 and "[2/2] eager/l2_loss/float32" in run.stdout, run.stderr
    results = json.loads(files[0].read_text())["results"]
    assert [list(result["runs"]) for result in results] == [["ours", "jnp"]] * 2
    assert files[1].read_bytes().startswith(b"\x89PNG")
