"""The layering, the docs' code and the examples."""

import ast
import re
import runpy
from pathlib import Path

import pytest

import sdesolve

ROOT = Path(__file__).parents[1]


def imports(folder):
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    assert not [name for name in imports("kernels") if name.startswith(("sdesolve", "sdecast"))]
    assert not [name for name in imports("sdesolve") if name.startswith("sdecast")]
    public = {"sdesolve", *(f"sdesolve.{name}" for name in sdesolve.__all__)}
    public |= {f"sdesolve.matching.{name}" for name in sdesolve.matching.__all__}
    assert {name for name in imports("sdecast") if name.startswith(("sdesolve", "sdekernels"))} <= public


@pytest.mark.parametrize("page", ["README.md", "docs/solving.md"])
def test_the_code_in_the_docs_runs(page):
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)), scope)
    assert scope["ys"].isfinite().all()


def test_monte_carlo_greeks_match_black_scholes(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    scores = runpy.run_path(str(ROOT / "examples/option_greeks.py"))["main"](20_000, tmp_path / "greeks.png")
    assert scores.abs().max() < 4 and (tmp_path / "greeks.png").stat().st_size > 10_000
