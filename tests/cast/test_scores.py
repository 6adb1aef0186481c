"""The formulas of verification, against oracles and closed forms."""

import numpy as np
import pytest
import scoringrules
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

from sdecast import power_spectrum
from sdecast.data.grid import Grid
from sdecast.verification.intervals import blocks_of, with_intervals
from sdecast.verification.metrics import ensemble_terms, fair_crps, finalise, gaussian_crps, rank_shares

HOUR = np.timedelta64(1, "h")


def plane(rows, columns, periodic=True):
    return Grid(tuple(range(rows)), tuple(range(columns)), False, (periodic, periodic))


def globe(rows, columns):
    return Grid(tuple(np.linspace(-80, 80, rows)), tuple(np.arange(columns) * 360 / columns), True, (False, True))


@pytest.mark.parametrize("count", [2, 3, 24])
def test_fair_crps_agrees_with_scoringrules(count):
    random = np.random.default_rng(count)
    members, truth = 54_000 + random.normal(size=(count, 5, 7)).round(1), 54_000 + random.normal(size=(5, 7))
    expected = scoringrules.crps_ensemble(truth, np.moveaxis(members, 0, -1), estimator="fair", backend="numpy")
    np.testing.assert_allclose(fair_crps(torch.tensor(members), torch.tensor(truth)), expected, atol=1e-9)


def test_gaussian_crps_agrees_with_scoringrules_and_with_no_spread_is_the_absolute_error():
    mean, std, truth = np.random.default_rng(0).uniform(0.1, 3, (3, 50))
    expected = scoringrules.crps_normal(truth, mean, std, backend="numpy")
    np.testing.assert_allclose(gaussian_crps(*map(torch.tensor, (mean, std, truth))), expected, atol=1e-12)
    np.testing.assert_allclose(gaussian_crps(*map(torch.tensor, (mean, 0 * std, truth))), abs(truth - mean))


@pytest.mark.parametrize("count", [2, 8])
def test_a_calibrated_ensemble_has_the_closed_form_scores(count):
    truth, *members = torch.randn(count + 1, 1, 500, 500, generator=torch.Generator().manual_seed(0))
    scores = finalise(ensemble_terms(torch.stack(members), truth, torch.ones(1)))
    expected = {"rmse": (1 + 1 / count) ** 0.5, "crps": np.pi**-0.5, "spread_skill": 1}
    assert {name: scores[name].item() for name in expected} == pytest.approx(expected, rel=0.008)
    assert abs(scores["bias"].item()) < 0.008


def test_ranks_are_weighted_by_area_and_ties_are_shared():
    members = torch.tensor([1.0, 2, 2]).view(3, 1, 1, 1).expand(3, 1, 3, 1)
    truth, weights = torch.tensor([0.0, 2, 5]).view(1, 3, 1), torch.tensor([[0.6], [0.9], [1.5]])
    np.testing.assert_allclose(rank_shares(members, truth, weights)[:, 0], [0.2, 0.1, 0.1, 0.6], rtol=1e-6)


def test_intervals_cover_the_true_score_when_neighbouring_starts_are_correlated():
    """Sixty days of six-hourly errors with a memory of a day, 2,000 times over."""
    count, memory = 240, np.exp(-6 / 24)
    noise = np.random.default_rng(0).normal(size=(count + 50, 2000))
    errors = signal.lfilter([(1 - memory**2) ** 0.5], [1, -memory], noise, axis=0)[50:]
    terms = np.stack([errors**2, abs(errors), np.ones_like(errors), errors], 1)

    def coverage(blocks):
        sums = np.stack([terms[blocks == block].sum(0) for block in np.unique(blocks)])
        found = with_intervals(sums, np.bincount(blocks), finalise)
        true = {"rmse": 1, "crps": (2 / np.pi) ** 0.5, "spread_skill": 1, "bias": 0}
        return [((found[f"{name}_low"] < x) & (x < found[f"{name}_high"])).mean() for name, x in true.items()]

    times = np.datetime64("2021-01-01", "ns") + 6 * HOUR * np.arange(count)
    assert all(0.9 < share < 0.97 for share in coverage(blocks_of(np.zeros(count), times, 24 * HOUR)))
    assert max(coverage(np.arange(count))) < 0.75  # as if every start were independent


def test_trajectories_are_blocks_and_one_block_has_no_interval():
    times = np.full(5, np.datetime64("2000-01-01", "ns"))
    assert blocks_of(np.arange(5), times, HOUR).tolist() == [0, 1, 2, 3, 4]
    assert not blocks_of(np.zeros(5), times + HOUR * np.arange(5), 6 * HOUR).any()
    found = with_intervals(np.ones((1, 4, 1)), np.array([1]), finalise)
    assert found["rmse"] == 1 and np.isnan(found["rmse_low"]) and np.isnan(found["bias_high"])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(2, 9), st.integers(2, 9), st.sampled_from([plane, globe]))
def test_powers_add_up_to_the_mean_square(rows, columns, make):
    grid, fields = make(rows, columns), np.random.default_rng(0).normal(1, 1, (3, rows, columns))
    np.testing.assert_allclose(power_spectrum(fields, grid).sum(-1), (fields**2 * grid.weights()).mean((1, 2)))


def test_a_wave_has_its_power_at_its_wavenumber():
    y, x = np.mgrid[:16, :32]
    wave = 2 * np.cos(2 * np.pi * (3 * x / 32 - 2 * y / 16))  # Two waves along the short side are four along the long.
    assert power_spectrum(wave, plane(16, 32))[5] == pytest.approx(2)
    assert power_spectrum(wave, globe(16, 32))[3] == pytest.approx(2)
    regional = power_spectrum(wave + x / 8, plane(16, 32, periodic=False))
    assert regional.argmax() == 3 and regional[8:].max() < 1e-5  # Untapered, the slope would leave 0.008 there.
