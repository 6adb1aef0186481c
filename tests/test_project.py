"""The layering, the docs' code and the examples."""

import ast
import collections
import graphlib
import re
import runpy
from pathlib import Path

import pytest

import sdecast
import sdekernels
import sdesolve

ROOT = Path(__file__).parents[1]
SOURCES = {"sdekernels": ROOT / "kernels/sdekernels", "sdesolve": ROOT / "sdesolve", "sdecast": ROOT / "sdecast"}
MODULES = {
    ".".join([package, *file.relative_to(folder).with_suffix("").parts]): file
    for package, folder in SOURCES.items()
    for file in folder.rglob("*.py")
}


def imported_names(module):
    """All that a module imports, wherever it does so, by absolute name."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = module.split(".")[: -node.level] if node.level else []
            yield from (".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names)


def imported_modules(module):
    for name in imported_names(module):
        parent = name.rpartition(".")[0]
        found = [x for x in (name, f"{name}.__init__", parent, f"{parent}.__init__") if x in MODULES]
        yield from found[:1]


def names_from(package, other):
    modules = [module for module in MODULES if module.startswith(f"{package}.")]
    return {name for module in modules for name in imported_names(module) if name.partition(".")[0] == other}


def test_packages_import_one_way_and_only_public_names():
    assert not names_from("sdekernels", "sdesolve") | names_from("sdekernels", "sdecast")
    assert not names_from("sdesolve", "sdecast") | names_from("sdecast", "sdekernels")
    assert names_from("sdesolve", "sdekernels") <= {"sdekernels", *(f"sdekernels.{x}" for x in sdekernels.__all__)}
    public = {"sdesolve", *(f"sdesolve.{name}" for name in sdesolve.__all__)}
    public |= {f"sdesolve.matching.{name}" for name in sdesolve.matching.__all__}
    assert names_from("sdecast", "sdesolve") <= public


@pytest.mark.parametrize("depth", [2, None], ids=["folders", "modules"])
def test_there_is_no_cycle_of_imports(depth):
    graph = collections.defaultdict(set)
    for module in MODULES:
        for other in imported_modules(module):
            source, target = (".".join(name.split(".")[:depth]) for name in (module, other))
            graph[source] |= {target} - {source}
    assert len(graph) > 20
    graphlib.TopologicalSorter(graph).prepare()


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
