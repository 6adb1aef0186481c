"""What keeps members like weather: the envelope, the spectral term, and stages that never undo each other."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

import sdecast
from sdecast.data.series import Series
from sdecast.nets.given import Context
from sdecast.training import loop
from sdecast.training.calibration import Forecasts, calibrate
from sdecast.training.period import Period
from sdecast.training.validation import Validation, overall
from sdecast.verification.spectra import power_spectrum
from tests.cast.conftest import TINY

QUICK = {"steps_per_interval": 1, "validation_starts": 2}


def test_a_drift_that_amplifies_everything_cannot_leave_the_data_far_behind(weather):
    def year_of(envelope):
        model = sdecast.fit(weather, TINY, transport=True, envelope=envelope, steps=1, **QUICK)
        with torch.no_grad():
            model.dynamics.transport.relaxation.fill_(3)  # Anomalies grow by 30% an interval,
            model.dynamics.network.unet.head.bias.fill_(0.2)  # and the means by a fifth of the typical change.
        return model.forecast(weather.isel(time=0), "10d..60d", members=2)

    with pytest.raises(FloatingPointError, match="diverged"):
        year_of(False)
    forecast, areas = year_of(True), np.cos(np.deg2rad(weather.lat))
    for name in "z500", "t850":
        ours, true = (data[name].weighted(areas).mean(["lat", "lon"]) for data in (forecast, weather))
        assert abs(ours - true.mean()).max() < 3 * true.std()
        assert forecast[name].std(["lat", "lon"]).max() < 1.5 * weather[name].std(["lat", "lon"]).max()


def test_the_envelope_leaves_the_drift_alone_at_a_start_beyond_the_record(weather):
    model = sdecast.fit(weather, TINY, envelope=True, **QUICK)
    wild = 2 * weather.isel(time=[0]) - weather.mean("time") + 0.01 * weather.mean()
    fields, times = torch.from_numpy(model.layout.read(wild.assign_coords(time=weather.time[:1]))[0, 0]), weather.time
    with_it = model.dynamics.tendency(fields, times.values[:1])
    model.dynamics.envelope = None
    torch.testing.assert_close(with_it, model.dynamics.tendency(fields, times.values[:1]), rtol=0, atol=0)


def test_the_spectral_term_brings_the_members_short_waves_closer_to_the_truths(weather):
    def excess(weight):
        settings = {"matching_share": 0, "envelope": False, "learning_rate": 0.05, "warm_up": 2} | QUICK
        model = sdecast.fit(weather, TINY, steps=25, spectral_weight=weight, **settings)
        members = model.forecast(weather.isel(time=-2), "6h", members=8).z500.values.reshape(-1, 6, 12)
        ours, true = (power_spectrum(fields, model.layout.grid).mean(0) for fields in (members, weather.z500.values))
        return np.log(ours / true)[4:].mean()

    assert abs(excess(1.0)) < excess(0) / 2


def test_of_two_models_with_one_crps_the_one_with_truer_spectra_is_chosen():
    scores = {"crps": np.ones((2, 1)), "rmse": np.ones((2, 1))}
    true, speckled = (scores | {"spectral_error": np.full((2, 1), error)} for error in (0.1, 2))
    assert overall(true, 0.1) < overall(speckled, 0.1)
    assert overall(true, 0) == overall(speckled, 0)


def test_a_stage_that_wrecks_the_model_is_undone_and_goes_on_more_slowly(model, weather, monkeypatch, capsys):
    starts, run_stage = [], loop.Trainer._run_stage

    def noting(trainer, *arguments):
        starts.append(overall(trainer.validate(model.stepping), model.config.spectral_weight))
        run_stage(trainer, *arguments)

    monkeypatch.setattr(loop.Trainer, "_run_stage", noting)
    settings = {"steps": [2, 7, 1], "matching_share": 0.5, "horizon": 2, "learning_rate": 1.0, "warm_up": 1}
    sdecast.fit(weather, TINY, init_from=model, validation_starts=2, progress=True, **settings)
    assert starts == sorted(starts, reverse=True)
    assert "starts again at a lower learning rate" in capsys.readouterr().out


def test_the_stage_after_matching_keeps_its_rate_through_a_setback(weather, monkeypatch, capsys):
    monkeypatch.setattr(loop, "SETBACK", -np.inf)  # Every trial fails.
    settings = {"steps": [2, 5, 5], "matching_share": 0.5, "horizon": 2, "warm_up": 1, "validation_starts": 2}
    sdecast.fit(weather, TINY, progress=True, **settings)
    assert "CRPS over 6h made validation far worse" not in capsys.readouterr().out


def test_the_sde_for_a_bridge_has_the_same_noise_and_an_operator_of_determinant_one(model):
    dynamics, cells = model.dynamics, torch.eye(72).view(72, 1, 6, 12).expand(-1, 2, -1, -1)
    dynamics.noise.spectrum.data = torch.linspace(1, -1, 18).view(9, 2)
    context = Context(torch.zeros(1, 2))
    plain, balanced = (dynamics.sde(context, for_bridge) for for_bridge in (False, True))
    noises = (sde.g(torch.tensor(1.0), cells[:1]) * sde.noise_operator(cells) for sde in (plain, balanced))
    torch.testing.assert_close(*noises)
    matrices = balanced.noise_operator(cells).flatten(2).transpose(0, 1)
    assert matrices.slogdet().logabsdet.abs().max() < 1e-3


def test_calibration_holds_a_model_that_is_trained_for_its_spectra_to_them(model, weather):
    def speckle(weight):
        dynamics = copy.deepcopy(model.dynamics)
        dynamics.blueprint = replace(dynamics.blueprint, config=replace(model.config, spectral_weight=weight))
        dynamics.noise.tilt -= 0.5
        validate = Validation(dynamics, Period(Series.open(weather, model.layout, weather.time.values)), 8, 1)
        assert calibrate(dynamics, model.stepping, Forecasts(validate, validate)).shape == (1, 2)
        return np.abs(validate(model.stepping)["speckle"])

    assert (speckle(0.1) < 0.9 * speckle(0)).all()
