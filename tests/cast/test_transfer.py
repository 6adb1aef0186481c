"""Going on from a model with other variables, static fields or resolution."""

import functools

import numpy as np
import pytest
import torch
import xarray as xr

import sdecast
from sdecast.model.folder import PACKAGED
from sdecast.nets.given import Context
from sdecast.training.origin import inherited
from tests.cast.conftest import make_weather

QUICK = {"calibrate": False, "scheme": "rk4", "steps_per_interval": 1, "validation_starts": 1, "horizon": 1}
UNMOVED = QUICK | {"steps": 1, "learning_rate": 1e-12}


def three():
    data = make_weather()
    hill = np.cos(np.deg2rad(data.lat)) * np.sin(np.deg2rad(data.lon))
    return data.assign(v10=(data.t850.roll(lon=3) - 270).assign_attrs(units="m s-1"), orography=hill)


@functools.cache
def source():
    """Its weights are random, so that each one matters."""
    small = {"drift": {"widths": (8,)}, "posterior": {"widths": (8,)}, "pairs": 4, "memory": 2}
    model = sdecast.fit(three(), subsets=["z500", "t850,v10"], steps=[2, 2], **small, **QUICK)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.dynamics.parameters():
            parameter.add_(0.05 * torch.randn(parameter.shape, generator=generator))
    return model


def coefficients(model, data, hidden=None):
    """The drift and the diffusion, in physical units, an hour after a start with a past."""
    dynamics = model.dynamics
    fields = torch.from_numpy(model.layout.read(data.isel(time=[9, 8, 7]))[0])
    z, context = dynamics.started(fields[:, 0], data.time.values[[9]], past=fields[:, 1:])
    sde = dynamics.sde(Context(**vars(context) | {"hidden": hidden}))
    return [(each(torch.tensor(1.0), z) * dynamics.normaliser.scale)[0].detach() for each in (sde.f, sde.g)]


def test_a_subset_starts_as_the_source_with_the_other_variables_hidden():
    ours = sdecast.fit(three()[["v10", "t850"]], init_from=source(), memory=2, **UNMOVED)
    theirs = coefficients(source(), three(), hidden=torch.tensor([[1.0, 0, 0]]))
    for own, other in zip(coefficients(ours, three()), theirs, strict=True):
        torch.testing.assert_close(own, other[[2, 1]], rtol=1e-3, atol=1e-4)


def test_new_variables_and_static_fields_at_first_change_nothing_whatever_the_names_and_units():
    data = three()
    height = (data.z500 / 9.80665).assign_attrs(units="m").expand_dims(level=[500.0])
    height.level.attrs["units"] = "hPa"
    other = xr.Dataset({"new": data.t850.roll(lat=1), "gh": height, "t850": data.t850, "v10": data.v10})
    other["lake"] = data.orography**2
    ours = sdecast.fit(other, init_from=source(), memory=2, **UNMOVED)
    assert ours.layout.names == ["new", "gh", "t850", "v10"] and list(ours.static_fields()) == ["orography", "lake"]
    drift, expected = coefficients(ours, other)[0], coefficients(source(), data)[0]
    assert drift[0].abs().max() < 1e-6
    torch.testing.assert_close(drift[1:] * torch.tensor([9.80665, 1, 1])[:, None, None], expected, rtol=1e-3, atol=2e-3)


def test_a_model_goes_on_at_another_global_resolution_and_is_saved_whole(model, weather, tmp_path):
    finer = weather.interp(lat=np.linspace(-80, 80, 9), lon=np.arange(18) * 20.0, kwargs={"fill_value": "extrapolate"})
    ours = sdecast.fit(finer, init_from=model, variables=["t850"], **UNMOVED)
    sdecast.save(ours, tmp_path / "finer")
    forecasts = (each.forecast(finer.isel(time=0), "6h", 2) for each in (ours, sdecast.load(tmp_path / "finer", "cpu")))
    xr.testing.assert_identical(*forecasts)
    assert ours.layout.shape == (1, 9, 18)


def test_the_sources_training_period_stays_out_of_the_test_period_of_a_subset(model, weather):
    ours = sdecast.fit(weather, init_from=model, variables=["t850"], test_from="2021-01-05", **UNMOVED)
    assert sdecast.score(ours, weather, "6h", members=2).time.min() == model.split.test_from


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda data: data.rename(t850="other")[["other"]], {}, "none of these is among the variables"),
        (lambda data: data.isel(lon=slice(6)), {}, "only global grids may differ"),
        (lambda data: data, {"drift": {"widths": (4,)}}, "the model to go on from has"),
        (lambda data: data, {"subsets": ["z500,w"]}, "subsets names 'w'"),
    ],
)
def test_what_cannot_be_carried_over_is_refused(change, settings, message):
    with pytest.raises(ValueError, match=message):
        sdecast.fit(change(three()), inherited(source()), init_from=source(), **settings, **UNMOVED)


def test_the_packaged_globe_forecasts_and_hides_no_real_dates_from_a_model_that_goes_on_from_it(weather):
    globe = sdecast.load("globe", "cpu")
    assert globe.layout.names == ["z500", "t850", "t2m", "u10", "v10", "msl"]
    assert sum(file.stat().st_size for file in (PACKAGED / "globe").iterdir()) <= 5_000_000
    grid, (means, deviations) = globe.layout.grid, globe.climate()
    fields = {name: (("lat", "lon"), mean.numpy()) for name, mean in zip(globe.layout.names, means, strict=True)}
    climate = xr.Dataset(fields, {"lat": list(grid.y), "lon": list(grid.x), "time": weather.time.values[0]})
    change = globe.forecast(climate, "6h", members=1).z500 - climate.z500
    assert 0 < change.std() < deviations[0].mean().item() / 2

    in_its_years = weather.assign_coords(time=weather.time - np.timedelta64(20 * 365, "D"))
    ours = sdecast.fit(in_its_years, init_from=globe, **UNMOVED)
    assert ours.layout.names == ["z500", "t850"] and list(ours.static_fields()) == ["orography", "lsm"]
    assert sdecast.score(ours, in_its_years, "6h", members=2).time.min() == ours.split.test_from
