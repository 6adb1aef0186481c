"""Antithetic pairs, and the code of docs/boundaries.md and of its examples."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from scipy import stats

import sdesolve
from tests.support import assert_close, device_of, needs_triton

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "torch", "method": "srk"},
        {"tier": "step"},
        {"tier": "trajectory"},
        pytest.param({"tier": "trajectory", "backend": "triton"}, marks=needs_triton),
    ],
    ids=str,
)
def test_antithetic_members_have_opposite_paths_in_any_shard(options):
    """The SDE is odd, so opposite noise gives opposite states, through side steps and jumps too."""
    sde = sdesolve.SDE(lambda t, y: -y, lambda t, y: 1 + t, additive=True, jumps=sdesolve.Jumps(4.0, lambda t, y, z: z))
    y0 = torch.zeros(9, 3, dtype=torch.float64, device=device_of(options.get("backend")))
    options = {"ts": [0, 0.13, 0.5], "dt": 0.1, "seed": 3, "method": "euler"} | options
    ys = sdesolve.sdeint(sde, y0, antithetic=True, **options)
    assert_close(ys[:, 1::2], -ys[:, :-1:2])
    assert_close(ys[:, ::2], sdesolve.sdeint(sde, y0, **options | {"backend": "torch", "tier": None})[:, ::2])
    assert_close(sdesolve.sdeint(sde, y0[3:], antithetic=True, first_member=3, **options), ys[:, 3:])


def test_the_recipes_find_the_price_of_a_call():
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/boundaries.md").read_text(), re.DOTALL)), scope)
    forward, d1 = 100 * torch.e**0.03, 0.03 / 0.25 + 0.25 / 2
    exact = forward * stats.norm.cdf(d1) - 100 * stats.norm.cdf(d1 - 0.25)
    assert float(scope["pairs"].mean()) == pytest.approx(exact, abs=0.5)
    assert float(scope["by_sobol"]) == pytest.approx(exact, abs=0.04)  # plain sampling has a standard error of 0.28
    assert float(scope["by_levels"]) == pytest.approx(exact, abs=0.1)


def test_the_barrier_example_meets_its_closed_forms(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    misses = runpy.run_path(str(ROOT / "examples/barrier_option.py"))["main"](30_000, tmp_path / "plot.png")
    assert misses.abs().max() < 4 and (tmp_path / "plot.png").stat().st_size > 10_000


def test_the_escape_example_meets_the_exact_rate_and_nears_kramers(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    over_exact, over_kramers = runpy.run_path(str(ROOT / "examples/escape_rate.py"))["main"](500, tmp_path / "plot.png")
    assert (over_exact - 1).abs().max() < 4 / 500**0.5
    assert float(over_kramers[-1]) == pytest.approx(1, abs=0.25)
