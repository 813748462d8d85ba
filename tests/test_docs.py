"""The examples in docstrings, the README and the manual."""

import doctest
import inspect
import pathlib
import re

import jax
import jax.numpy as jnp
import pytest

import jax_cwise as cwise

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
FUNCTIONS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (cwise, cwise.tree, cwise.optax)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring(name):
    names = {"cwise": cwise, "jax": jax, "jnp": jnp}
    test = doctest.DocTestParser().get_doctest(FUNCTIONS[name].__doc__, names, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


def test_the_reference_has_every_function():
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs" / "reference.md").read_text(), re.MULTILINE)
    assert set(FUNCTIONS) - set(listed) == {"jax_cwise.inv", "jax_cwise.inv_grad"}  # Aliases.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, capsys):
    """Its Python blocks run in order, its plans have kernels, and its links lead to files."""
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {}
    for block in re.findall(r"```python[^\n]*\n(.*?)```", text, re.DOTALL):
        exec(block, names)
    if re.search(r"print\(\w+\.explain", text):
        assert re.search(r"(kernel|loop) 1: ", capsys.readouterr().out)
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", prose):
        assert (page.parent / link).exists(), link
