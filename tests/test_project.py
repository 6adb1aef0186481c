"""The layering, the docs' code and the examples."""

import ast
import re
import runpy
from pathlib import Path

import pytest

import sdecast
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


def test_the_matching_example_finds_its_process():
    scope = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/matching.md").read_text(), re.DOTALL)[1], scope)
    assert (scope["rate"].item(), scope["log_g"].exp().item()) == pytest.approx((1, 0.5), rel=0.1)


def test_the_api_page_names_everything_public():
    page = set(re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text()))
    for module in sdesolve, sdesolve.matching, sdesolve.fields, sdecast:
        assert set(module.__all__) <= page


def test_the_docs_link_to_files_and_headings_that_exist():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.is_file(), f"{page.name} links to {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], (page, anchor)


def test_monte_carlo_greeks_match_black_scholes(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    scores = runpy.run_path(str(ROOT / "examples/option_greeks.py"))["main"](20_000, tmp_path / "greeks.png")
    assert scores.abs().max() < 4 and (tmp_path / "greeks.png").stat().st_size > 10_000
