"""Forecasts in other programs' arrangements, and scores of regions, anomalies and events."""

import csv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scoringrules
import xarray as xr
from matplotlib.figure import Figure
from scipy import stats
from scipy.spatial import distance

import sdecast
from sdecast.commands import evaluate, prepare, simulate
from sdecast.report.charts import Curves, Line, Scale
from sdecast.report.figures import map_of
from sdecast.report.page import _published
from sdecast.storage.claim import claimed

from .conftest import make_weather
from .samples import HOUR, curvilinear, on_calendar, projected

LEAD = "prediction_timedelta"
TRUTH = make_weather(60)
STARTS, STEPS = np.arange(40, 46), np.array([1, 4])


def ensemble(truth=TRUTH, leads=6 * HOUR * STEPS, members=4):
    """The truth plus noise, in sdecast's own arrangement."""
    later = truth.drop_vars("time").isel(time=xr.DataArray(STARTS[:, None] + STEPS, dims=("start", LEAD)))
    later = later.rename(start="time").expand_dims(number=range(members), axis=1)
    noise = np.random.default_rng(0).normal(size=later[next(iter(later))].shape).astype("f4")
    noisy = later.map(lambda field: field + noise * float(field.std()) / 2, keep_attrs=True)
    return noisy.assign_coords({"time": truth.time.values[STARTS], LEAD: leads})


def verifying(truth, name, step):
    return truth[name].isel(time=STARTS + step).drop_vars("time").astype(float)


def as_iris(forecasts):
    """One cube for each lead, along its valid times."""
    cubes = []
    for lead in forecasts[LEAD].values:
        cube = forecasts.sel({LEAD: lead}, drop=True).rename(number="realization")
        coords = {
            "forecast_reference_time": ("time", cube.time.values, {"standard_name": "forecast_reference_time"}),
            "forecast_period": ((), lead / HOUR, {"standard_name": "forecast_period", "units": "hour"}),
            "time": ("time", cube.time.values + lead, {"standard_name": "time"}),
        }
        cubes.append(cube.assign_coords(coords))
    return cubes


def one_run_a_file(forecasts):
    runs = []
    for start in forecasts.time.values:
        run = forecasts.sel(time=start, drop=True).rename({LEAD: "time"})
        reference = ((), start, {"standard_name": "forecast_reference_time"})
        runs.append(run.assign_coords(time=start + run.time.values, reftime=reference))
    return runs


def as_climpred(forecasts):
    forecasts = forecasts.rename({"time": "init", LEAD: "lead", "number": "member"})
    return [forecasts.assign_coords(lead=("lead", [6, 24], {"units": "hours"}))]


def as_earth2studio(forecasts):
    return [
        forecasts.rename({LEAD: "lead_time", "number": "ensemble"}).to_dataarray("variable").to_dataset(name="fields")
    ]


ARRANGEMENTS = {
    "iris": as_iris,
    "iris without starts": lambda forecasts: [cube.drop_vars("forecast_reference_time") for cube in as_iris(forecasts)],
    "one run a file": one_run_a_file,
    "climpred": as_climpred,
    "earth2studio": as_earth2studio,
    "by member": lambda forecasts: [forecasts.isel(number=0), forecasts.isel(number=[3, 1, 2])],
    "by variable": lambda forecasts: [forecasts[["z500"]], forecasts[["t850"]].isel(lat=slice(None, None, -1))],
}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TRUTH.to_netcdf("truth.nc")


@pytest.fixture(scope="module")
def plain():
    return sdecast.score(ensemble(), TRUTH, above={"t850": [268, 274]}, below={"z": 53_500})


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
def test_files_in_any_arrangement_get_the_same_scores(plain, arrange, capsys):
    for index, part in enumerate(arrange(ensemble())):
        part.to_netcdf(f"part{index}.nc")
    evaluate.main(["part*.nc", "--data", "truth.nc"])
    expected = sdecast.score_table(plain.drop_dims("event"))
    assert [line for line in capsys.readouterr().out.splitlines() if "h " in line] == [
        line for line in expected.splitlines() if "h " in line
    ]


def test_a_perfect_forecast_saved_by_iris_is_perfect():
    perfect = TRUTH.isel(time=STARTS + 4).expand_dims({LEAD: [24 * HOUR], "number": [0]})
    (cube,) = as_iris(perfect.assign_coords(time=TRUTH.time.values[STARTS]))
    rmse = sdecast.score(cube, TRUTH).rmse
    assert not rmse.sel(forecast="model").any() and rmse.sel(forecast="persistence").all()


@pytest.mark.parametrize(
    ("arrange", "message"),
    [
        (lambda f: [f, f.isel(time=[2])], "member 0 of 'z500' is given twice"),
        (lambda f: [f.isel(time=[0]), f.isel(time=[1], number=[0, 1])], "has 2 members, but the first has 4"),
        (lambda f: [f.isel(time=[0]), f[["z500"]].isel(time=[1])], "has no 't850'"),
        (lambda f: f.isel(time=[0, 0]), "repeat a lead"),
        (lambda f: f.where((f.time != f.time[0]) | (f.lon > 0)), "has missing values"),
    ],
)
def test_files_that_do_not_add_up_to_one_ensemble_are_refused(arrange, message):
    with pytest.raises(ValueError, match=message):
        sdecast.score(arrange(ensemble()), TRUTH)


@pytest.mark.parametrize("leads", [("lead", [1, 4], {"units": "months"}), ("lead", np.array([31, 122], "m8[D]"))])
def test_monthly_forecasts_are_scored_by_month(plain, leads):
    truth = on_calendar(TRUTH, "noleap", step="MS")
    scores = sdecast.score(ensemble(truth).rename({LEAD: "lead"}).assign_coords(lead=leads), truth)
    np.testing.assert_allclose(scores.crps[:2], plain.crps[:2])
    assert "4mo" in sdecast.score_table(scores) and "2024-05 to 2024-10" in sdecast.score_table(scores)


@pytest.mark.parametrize(("calendar", "step", "leads"), [("360_day", "6h", "6h,12h"), ("standard", "ME", "1mo,2mo")])
def test_a_masked_projected_models_file_scores_as_the_model_does(tiny, calendar, step, leads):
    data = on_calendar(projected(count=40), calendar, "0801-02-01", step)
    data.t2m.values += np.random.default_rng(0).normal(size=data.t2m.shape).astype("f4")
    data.t2m[:, 0, 0] = np.nan
    model = sdecast.fit(data, tiny, steps=1)
    expected = sdecast.score(model, data, leads, members=2)
    sdecast.write_forecast(model, data.sel(time=expected.time.values), "forecast.nc", leads, members=2)
    found = sdecast.score(xr.open_dataset("forecast.nc"), data)
    np.testing.assert_allclose(found.crps[:2], expected.crps[:2], rtol=1e-5)


def test_truth_with_its_rows_reversed_scores_the_same_on_a_curvilinear_grid():
    truth = curvilinear(count=60)
    expected = sdecast.score(ensemble(truth), truth).rmse
    xr.testing.assert_allclose(sdecast.score(ensemble(truth), truth.isel(y=slice(None, None, -1))).rmse, expected)


def weights_of(field):
    return np.cos(np.deg2rad(field.lat)).broadcast_like(field).values.ravel()


def test_the_anomaly_correlation_is_scipys_weighted_cosine(plain):
    past = TRUTH.t850.astype(float).isel(time=slice(STARTS[0]))
    for column, step in enumerate(STEPS):
        usual = past.groupby("time.hour").mean().sel(hour=TRUTH.time.dt.hour[STARTS + step].values).values
        truth = verifying(TRUTH, "t850", step) - usual
        for name, forecast in ("model", ensemble().t850.mean("number")[:, column]), ("persistence", TRUTH.t850[STARTS]):
            expected = 1 - distance.cosine((forecast.values - usual).ravel(), truth.values.ravel(), weights_of(truth))
            assert plain.acc.sel(forecast=name, channel="t850")[column] == pytest.approx(expected, abs=1e-5)


def test_brier_scores_are_scoringrules_and_reliability_counts_the_same_cells(plain):
    assert plain.event.values.tolist() == ["t850 > 268", "t850 > 274", "z500 < 53500"]
    members, truth = ensemble().z500[:, :, 1].transpose(..., "number"), verifying(TRUTH, "z500", 4)
    chance, happened, weights = (
        (members < 53_500).mean("number").values.ravel(),
        (truth < 53_500).values.ravel(),
        weights_of(truth),
    )
    event = plain.sel(event="z500 < 53500", forecast="model").isel({LEAD: 1})
    brier = scoringrules.brier_score(happened.astype(float), chance, backend="numpy")
    assert event.brier == pytest.approx(np.average(brier, weights=weights))
    # The fair Brier score is the fair CRPS of the event's indicator.
    indicators = (members < 53_500).values.reshape(-1, 4).astype(float)
    fair = scoringrules.crps_ensemble(happened.astype(float), indicators, estimator="fair", backend="numpy")
    assert event.fair_brier == pytest.approx(np.average(fair, weights=weights))
    cells = [chance == share for share in np.arange(5) / 4]
    np.testing.assert_allclose(event.bin_share, [np.average(each, weights=weights) for each in cells])
    np.testing.assert_allclose(
        event.bin_frequency, [np.average(happened[each], weights=weights[each]) for each in cells]
    )


def test_thresholds_are_in_the_units_of_the_data(plain):
    celsius = TRUTH.assign(t850=(TRUTH.t850 - 273.15).assign_attrs(units="degC"))
    scores = sdecast.score(ensemble(), celsius, above={"t850": 0.85})
    np.testing.assert_allclose(scores.brier[:, 0], plain.brier.sel(event="t850 > 274"), atol=1e-3)


@pytest.mark.parametrize("left_out", ["region", "boundary", "forecast mask", "truth mask"])
def test_cells_that_are_left_out_take_no_part_in_any_score(left_out):
    forecasts, truth, options = ensemble(), TRUTH, {}
    kept = (abs(TRUTH.lat) < 50) & (TRUTH.lon >= 0)
    if left_out == "region":
        kept, options = kept & TRUTH.lon.isin([300, 330, 0, 30]), {"region": (-45, 45, -60, 42.5)}
    elif left_out == "boundary":
        forecasts.attrs = {"boundary_cells": 1, "boundary_source": "a coarser forecast"}
    spoiled = forecasts.where(kept, np.nan if left_out == "forecast mask" else 1e5)
    scores = sdecast.score(
        spoiled, truth.where(kept) if left_out == "truth mask" else truth, above={"t850": 270}, **options
    )
    inside = {dim: kept.any(other) for dim, other in (("lat", "lon"), ("lon", "lat"))}
    expected = sdecast.score(ensemble().isel(inside), truth.isel(inside), above={"t850": 270})
    names = ["rmse", "crps", "spread_skill", "bias", "acc", "brier", "rank_histogram", "bin_share"]
    xr.testing.assert_allclose(scores[names], expected[names], rtol=1e-6)
    if "mask" not in left_out:
        np.testing.assert_allclose(scores.spectrum, expected.spectrum, rtol=1e-6)
    assert ("It came from a coarser forecast" in sdecast.score_table(scores)) == (left_out == "boundary")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"region": (75, 35, 0, 10)}, "south, north, west, east"),
        ({"region": (1, 2, 1, 2)}, "No cell of 'z500' is left"),
        ({"region": "europe"}, "four numbers"),
        ({"above": {"tp": 1}}, "'tp' is not among"),
        ({"below": {"t850": float("nan")}}, "finite numbers"),
    ],
)
def test_a_bad_region_or_threshold_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        sdecast.score(ensemble(), TRUTH, **settings)


def test_a_model_is_scored_on_the_variables_asked_for(model, weather):
    whole, part = (sdecast.score(model, weather, "6h", members=2, variables=names) for names in (None, ["temperature"]))
    xr.testing.assert_equal(part, whole.sel(channel=["t850"], field=["t850"]))


def test_a_models_own_climate_gives_an_event_the_chance_of_its_normal_distribution(model, weather):
    last = weather.isel(time=[-2, -1])
    scores = sdecast.score(model, last, members=2, below={"t850": 270})
    mean, std = (each[1].numpy() for each in model.climate())
    errors = stats.norm.cdf(270, mean, std) - (last.t850[1] < 270)
    assert scores.brier.sel(forecast="climatology").item() == pytest.approx(
        np.average(errors.values.ravel() ** 2, weights=weights_of(errors)), rel=1e-4
    )


def test_the_report_of_a_masked_region_shows_its_events_and_its_coast():
    ocean = TRUTH[["t850"]].where((TRUTH.lat < 30) | (TRUTH.lon > 100))
    ocean.to_netcdf("ocean.nc")
    ensemble(ocean).to_netcdf("forecast.nc")
    flags = ["--region", "-50", "50", "-12.5", "142.5", "--above", "t850=270", "--leads", "6h", "--out", "out"]
    evaluate.main(["forecast.nc", "--data", "ocean.nc", *flags])
    page, scores = Path("out/report.html").read_text(encoding="utf-8"), xr.load_dataset("out/scores.nc")
    assert "t850 &gt; 270" in page and "reliability, +6h" in page and "longitude -12.5 to 142.5 are scored" in page
    rows = [row for row in csv.DictReader(Path("out/scores.csv").read_text().splitlines()) if row["event"]]
    assert [float(row["brier"]) for row in rows] == scores.brier.values.ravel().tolist()

    channel, axes = scores.isel(channel=0, field=0), Figure().add_subplot()
    chart = map_of(channel, channel.example.values[0, 0], Scale(0, 1, "viridis"))
    np.testing.assert_array_equal(chart.coast, ocean.t850[0].isnull())
    chart.draw(axes)
    assert len(axes.collections) == 2  # the coast, and the region's outline


def test_a_land_sea_mask_in_the_data_gives_the_coast():
    land = (TRUTH.z500.isel(time=0, drop=True) > 54_000).astype("f4")
    scores = sdecast.score(ensemble(), TRUTH.assign(lsm=land), "6h", max_starts=1).isel(field=0)
    np.testing.assert_array_equal(map_of(scores, scores.example.values[0, 0], Scale(0, 1, "viridis")).coast, land)


@pytest.mark.parametrize(("low", "high"), [(0.8, 1.5), (0.01, 90), (-40, 50)])
def test_a_chart_holds_its_whole_intervals(low, high):
    x, axes = np.array([6.0, 12]), Figure().add_subplot()
    Curves([Line("model", x, x / 6, "blue", band=(low * x / 6, high * x / 6))], "lead", 0).draw(axes)
    bottom, top = axes.get_ylim()
    assert bottom <= min(low, 2 * low) and 2 * high <= top


def test_the_sqg_papers_figures_stand_beside_our_fair_scores(plain):
    channel = plain.isel(channel=0).assign_coords(published_as="sqg")
    np.testing.assert_array_equal(_published(channel).legend[0].y, channel.crps.sel(forecast="model")[:2])


def fails(capsys, main, *arguments):
    with pytest.raises(SystemExit):
        main(list(arguments))
    return capsys.readouterr().err


def test_no_command_replaces_its_input(capsys):
    Path("out").mkdir()
    ensemble().to_netcdf("out/scores.nc")
    TRUTH.isel(time=0, drop=True).to_zarr("static.zarr", zarr_format=2)
    assert "is an input" in fails(
        capsys, evaluate.main, "out/scores.nc", "--data", "truth.nc", "--out", "out", "--overwrite"
    )
    for flag in "--static", "--like":
        assert "is an input" in fails(
            capsys, prepare.main, "truth.nc", flag, "static.zarr", "--out", "static.zarr", "--overwrite"
        )
    assert "number" in xr.load_dataset("out/scores.nc").dims and "time" not in xr.load_dataset("static.zarr").dims


@pytest.mark.parametrize(
    ("main", "arguments"),
    [
        (prepare.main, ["truth.nc", "--out", "taken.zarr"]),
        (simulate.main, ["--out", "taken.zarr", "--size", "8", "--days", "0", "--spinup-days", "0"]),
        (evaluate.main, ["truth.nc", "--data", "truth.nc", "--out", "taken"]),
    ],
)
def test_an_output_has_one_writer(capsys, main, arguments):
    with claimed(Path(arguments[arguments.index("--out") + 1])), ThreadPoolExecutor(1) as other:
        assert "Another process is writing" in other.submit(fails, capsys, main, *arguments, "--overwrite").result()


def test_a_mistyped_file_and_a_full_disk_are_named(capsys, monkeypatch):
    assert "No such file of forecasts" in fails(capsys, evaluate.main, "forcast.nc", "--data", "truth.nc")
    ensemble().to_netcdf("forecast.nc")

    def full(*arguments, **options):
        raise RuntimeError("NetCDF: HDF error")

    monkeypatch.setattr(xr.Dataset, "to_netcdf", full)
    assert "disk may be full" in fails(capsys, evaluate.main, "forecast.nc", "--data", "truth.nc", "--out", "out")
    assert not Path("out").exists()
