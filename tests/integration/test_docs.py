"""Run the code blocks of each manual page in JAX's default 32-bit mode, and check their output."""

import importlib
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import lbfgs_jax as lj
from tests.integration.printed_output import output_matches, run_and_check_prints

ROOT = Path(__file__).parents[2]
PAGES = {
    path.stem: text
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in (text := path.read_text(encoding="utf-8"))
}
# docs/models.md states that its networks terminate at maxiter.
MARKS = {"models": pytest.mark.filterwarnings("ignore::lbfgs_jax.ConvergenceWarning")}


@pytest.mark.parametrize("page", [pytest.param(page, marks=MARKS.get(page, ())) for page in PAGES])
def test_manual_page_prints_documented_output(page):
    code = "".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL))
    with jax.enable_x64(False):
        namespace = run_and_check_prints(code, page)
    assert "result" not in namespace or np.all(namespace["result"].success)
    if page == "models":  # The last code block trains an NNX model in place.
        assert namespace["loss"](namespace["model"]) < 0.01 * np.var(namespace["y"])


def test_stopping_page_documents_every_status():
    text = (ROOT / "docs" / "stopping.md").read_text(encoding="utf-8")
    assert [status for status in lj.Status if f"`{status.name}`" not in text] == []


@pytest.mark.parametrize("module_name", ["lbfgs_jax", "lbfgs_jax.optax", "lbfgs_jax.scipy"])
def test_api_page_documents_every_public_name(module_name):
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    documented_names = re.findall(rf"^::: {re.escape(module_name)}\.(\w+)$", text, re.MULTILINE)
    assert sorted(documented_names) == sorted(importlib.import_module(module_name).__all__)


@pytest.mark.parametrize(
    ("actual", "expected", "is_match"),
    [
        ("0.2549", "0.25", True),
        ("0.2551", "0.25", False),
        ("0.254", "0.250", False),
        ("-0.25", "0.25", False),
        ("nan", "0.25", False),
        ("1.24e-05", "1.2e-5", True),
        ("1.26e-05", "1.2e-5", False),
        ("[ 2.  -0. ]\n", "[2 0]", True),
        ("[2 0]", "[20]", False),
        ("float32", "float32.0", False),
        ("status: MAXITER", "status: CONVERGED", False),
        ("x: 1 nit: 7", "x: 1", False),
        ("a: 1 x: 2 x: 3 nit: 7", "... x: 3 ...", True),
        ("a: 1 x: 2 nit: 7", "... x: 3 ...", False),
    ],
)
def test_output_matches_compares_digits_text_and_wildcards(actual, expected, is_match):
    assert output_matches(actual, expected) == is_match


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("print(1)  # 1", "has no `# prints: <text>` comment"),
        ("print(1)  # prints: 2", "printed '1"),
        ("if False:\n    print(1)  # prints: 1", "was not executed"),
        ("x = 1  # prints: 1", "follows no print call"),
    ],
)
def test_run_and_check_prints_rejects_unverified_output(code, message):
    with pytest.raises(AssertionError, match=message):
        run_and_check_prints(code, "page")
