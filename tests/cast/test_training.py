import subprocess
import sys

import numpy as np
import pytest
import torch
import xarray as xr

import sdecast
from sdecast.training.budget import Budget
from sdecast.training.muon import Muon
from sdecast.training.validation import Validation


def same_weights(first, second):
    ours, theirs = first.dynamics.state_dict(), second.dynamics.state_dict()
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


def test_training_learns_the_motion_of_a_wave(model, weather):
    rmse = sdecast.score(model, weather, "6h").rmse
    assert (rmse.sel(forecast="model") < 0.4 * rmse.sel(forecast="persistence")).all()


def test_training_recovers_an_ornstein_uhlenbeck_field_in_physical_units(tiny):
    decay, std, random = 0.7, 50.0, np.random.default_rng(0)
    values = [random.normal(0, std, (8, 4, 4))]
    for _ in range(299):
        values.append(decay * values[-1] + random.normal(0, std * (1 - decay**2) ** 0.5, (8, 4, 4)))
    times = np.datetime64("2020-01-01", "ns") + np.arange(300) * np.timedelta64(3, "h")
    data = xr.Dataset({"p": (("time", "trajectory", "y", "x"), 1000 + np.array(values))}, {"time": times})
    network = sdecast.Network((4,))
    model = sdecast.fit(data, tiny, steps=400, batch_size=64, learning_rate=0.02, drift=network, posterior=network)

    initial = data.isel(time=-1)
    members = model.forecast(initial, "3h", members=64).p.squeeze() - 1000
    slope = (members.mean("number") * (initial.p - 1000)).sum() / ((initial.p - 1000) ** 2).sum()
    assert slope.item() == pytest.approx(decay, rel=0.1)
    assert members.var("number", ddof=1).mean().item() ** 0.5 == pytest.approx(std * (1 - decay**2) ** 0.5, rel=0.1)


def test_a_seed_fixes_the_weights_and_leaves_torchs_generator_alone(weather, tiny):
    state = torch.get_rng_state()
    first, again, other = (sdecast.fit(weather, tiny, steps=2, seed=seed) for seed in (1, 1, 2))
    assert same_weights(first, again) and not same_weights(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_only_the_training_period_shapes_weights_and_normalisation(weather, tiny):
    dates = {"valid_from": "2021-01-07", "test_from": "2021-01-09", "steps": 1}
    changed = weather.copy(deep=True)
    changed.z500[24:] += 500
    changed.z500[32:] = np.nan
    first, second = (sdecast.fit(data, tiny, **dates) for data in (weather, changed))
    assert same_weights(first, second)
    change = weather.z500[:24].astype(float).diff("time") ** 2
    expected = change.weighted(np.cos(np.deg2rad(weather.lat))).mean() ** 0.5
    assert second.dynamics.normaliser.scale[0].item() == pytest.approx(expected.item(), rel=1e-6)


def test_the_weights_with_the_best_validation_score_are_kept(weather, tiny, monkeypatch):
    scores, seen = iter([3.0, 1.0, None, 2.0]), []

    def validate(self):
        seen.append(self.model.dynamics.noise.detach().clone())
        if (score := next(scores)) is None:
            raise FloatingPointError
        return score, {"z500": score, "t850": score}

    monkeypatch.setattr(Validation, "__call__", validate)
    model = sdecast.fit(weather, tiny, steps=4)
    assert [torch.equal(model.dynamics.noise, noise) for noise in seen] == [False, True, False, False]
    assert model.history[2]["validation_crps"] is None


@pytest.mark.parametrize("slowdown", [0.2, 1, 5])
def test_the_schedule_ends_on_time_when_the_machine_changes_speed(slowdown):
    now, rates = 0.0, []
    budget = Budget(minutes=1, steps=None, clock=lambda: now)
    with budget.validating():
        now += 4
    while budget.used(len(rates)) < 1:
        rates.append(budget.rate(len(rates)))
        now += 0.05 * (slowdown if now > 20 else 1)
    assert 54 < now <= 56
    assert max(rates) == 1 and 0 < rates[-1] < 0.01


def test_minutes_end_a_run_before_its_steps(weather, tiny):
    assert [record["step"] for record in sdecast.fit(weather, tiny, steps=10**6, minutes=1e-9).history] == [1]


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_muon_follows_torchs_on_matrices(shape):
    torch.manual_seed(0)
    ours, theirs = torch.zeros(*shape, 1, 1), torch.zeros(shape)
    optimisers = Muon([ours], 0.1), torch.optim.Muon([theirs], 0.1, weight_decay=0.01, momentum=0.9)
    for gradient in torch.randn(3, *shape):
        ours.grad, theirs.grad = gradient[..., None, None].clone(), gradient.clone()
        for optimiser in optimisers:
            optimiser.step()
    assert (ours.squeeze() - theirs).norm() < 0.03 * theirs.norm()  # torch orthogonalises in bfloat16


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"variables": "z500,q700"}, ValueError, "'q700' is missing.*z500, t850"),
        ({"minutes": 0}, ValueError, "minutes is 0"),
        ({"minutes": float("nan")}, ValueError, "minutes is nan"),
        ({"steps": 2.5}, ValueError, "steps is 2.5"),
        ({"test_from": "May"}, ValueError, "test_from is 'May'"),
        ({"test_from": "2020-01-01"}, ValueError, "Only 0 of the data's 40 times"),
        ({"valid_from": "2020-01-01"}, ValueError, "two or more times before valid_from"),
        ({"valid_from": "2021-01-09", "test_from": "2021-01-08"}, ValueError, "must be earlier"),
        ({"valid_from": "2021-01-09", "test_from": "2021-01-09T06"}, ValueError, "validation period holds 1"),
        ({"batch_size": 65_536, "drift": sdecast.Network((1024,), 16)}, MemoryError, "batch of 65,536"),
        ({"learning_rate": 1e6}, FloatingPointError, "diverged"),
        ({"stepz": 1}, TypeError, "stepz"),
    ],
)
def test_bad_settings_are_refused_by_name(weather, tiny, settings, error, message):
    with pytest.raises(error, match=message):
        sdecast.fit(weather, tiny, **settings)


def test_a_constant_variable_is_refused(weather, tiny):
    with pytest.raises(ValueError, match="'t850' never changes"):
        sdecast.fit(weather.assign(t850=0 * weather.t850), tiny)


def test_datasets_in_memory_need_no_file_or_command_line_library():
    program = """
import sys
sys.modules.update(dict.fromkeys(["netCDF4", "zarr", "dask", "jsonargparse", "docstring_parser"]))
import sdecast
data = sdecast.simulate_sqg(trajectories=1, days=2, spinup_days=0, size=8)
model = sdecast.fit(data, steps=1)
sdecast.score(model, data, "6h", members=2)
print(model.forecast(data.isel(time=-1), "1h", members=2).theta.shape)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.strip() == "(1, 1, 2, 1, 2, 8, 8)", result.stderr
