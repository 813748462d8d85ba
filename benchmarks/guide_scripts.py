"""Times the guides' scripts from start to end, with and without this package's kernels."""

import argparse
import json
import pathlib
import re
import subprocess
import sys
import time
from collections.abc import Mapping

import pages
import selection
import workers
from contenders import OURS, PLAIN

GUIDES = pathlib.Path(__file__).parent.parent / "docs" / "guides"
SCRIPTS = {
    name: script
    for page in sorted(GUIDES.glob("*.md"))
    for name, script in re.findall(r'(?s)```python title="(\w+\.py)"\n(.*?)```', page.read_text())
}
_PREAMBLES = {
    PLAIN: "import jax, jax_cwise; jax_cwise.jit, jax_cwise.fuse = jax.jit, lambda f: f\n",
    OURS: "",
}


def _seconds(script: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-P", "-c", script], check=True, capture_output=True)
    return time.perf_counter() - start


def table(results: Mapping[str, Mapping[str, float]]) -> str:
    rows = ([f"`{name}`", *(f"{x:.1f}" for x in own.values())] for name, own in results.items())
    return pages.table(["Script", f"{PLAIN}, s", f"{OURS}, s"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--runs", type=int, default=2, help="the best of this many counts")
    parser.add_argument("--json", type=pathlib.Path, help="write every figure to this file")
    given = parser.parse_args()

    results = {
        name: {
            label: min(_seconds(preamble + SCRIPTS[name]) for _ in range(given.runs))
            for label, preamble in _PREAMBLES.items()
        }
        for name in selection.matching(given.filter, SCRIPTS, parser)
    }
    print(table(results))
    if given.json:
        given.json.write_text(json.dumps({"scripts": results, **workers.setting()}))


if __name__ == "__main__":
    main()
