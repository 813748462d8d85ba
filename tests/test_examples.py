"""The examples check their own results."""

import pathlib
import subprocess
import sys

import pytest

EXAMPLES = pathlib.Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize(
    "name, says",
    [
        ("demo", "limit: fitted"),
        ("mixed_precision", "match plain JAX"),
        ("auto_reset", "match plain JAX"),
    ],
)
def test_example(name, says):
    run = subprocess.run([sys.executable, EXAMPLES / f"{name}.py"], capture_output=True, text=True)
    assert run.returncode == 0 and says in run.stdout, run.stdout + run.stderr
