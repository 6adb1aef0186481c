"""The evaluate command and the files that it writes."""

import base64
import csv
import itertools
import os
import socket
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import xarray as xr

import sdecast
from sdecast.commands import evaluate
from sdecast.data.layout import Layout
from sdecast.verification.inputs import open_inputs
from sdecast.verification.published import TABLES, published_tables

from .test_evaluation import HOUR, REFERENCE, plane_model


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags |= {tag, *(name for name, _ in attrs)}
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_report_is_self_contained_and_holds_every_diagnostic(capsys):
    sdecast.save(plane_model(), "model")
    REFERENCE.to_netcdf("reference.nc")
    evaluate.main(["model", "--data", "reference.nc", "--leads", "6h", "--members", "2", "--out", "out"])
    assert "against the true tendency" in capsys.readouterr().out
    scores = sdecast.score(plane_model(), REFERENCE, "6h", members=2)
    xr.testing.assert_allclose(xr.load_dataset("out/scores.nc"), scores)
    rows = list(csv.DictReader(Path("out/scores.csv").read_text().splitlines()))
    for name in "crps", "bias_low", "andrae_rmse_high":
        assert [float(row[name]) for row in rows] == pytest.approx(scores[name].values.ravel())

    page = Page("out/report.html")
    headings = {"Scores", "Rank histograms", "Spectra", "One forecast", "Plume", "Learned drift", "Learned diffusion"}
    assert headings | {"States in between", "theta (K)", "theta[1] (K)"} <= set(page.text)
    assert all(link.startswith(("#", "data:image/")) for link in page.links)
    charts = [base64.b64decode(link.split(",")[1]) for link in page.links if link.startswith("data:image/svg")]
    assert charts and all(ElementTree.fromstring(chart).tag.endswith("svg") for chart in charts)


def test_names_from_files_stay_text(weather):
    name, unit = "=<script>alert(1)</script>{{7*7}}", '@$\\oops{$" onerror="x'
    data = weather.t850.assign_attrs(units=unit).to_dataset(name=name)
    scores = sdecast.score(data.isel(time=[20]).expand_dims(step=[6 * HOUR]), data)
    scores.to_netcdf("kept.nc")
    sdecast.write_report(xr.load_dataset("kept.nc"), "out", name="<b>mine")
    page = Page("out/report.html")
    assert f"{name} ({unit})" in page.text and not page.tags & {"script", "onerror", "b"}
    row = next(csv.DictReader(Path("out/scores.csv").read_text().splitlines()))
    assert (row["channel"], row["unit"]) == (f"'{name}", f"'{unit}")
    assert sorted(os.listdir("out")) == ["forecast.png", "report.html", "scores.csv", "scores.nc"]
    with pytest.raises(FileExistsError):
        sdecast.write_report(scores, "out")


def weatherbench_store():
    lat, lon = (np.arange(32) - 15.5) * 5.625, np.arange(64) * 5.625
    values = np.random.default_rng(0).normal(size=(3, 2, 64, 32)).astype("f4")
    dims, times = ("time", "level", "longitude", "latitude"), np.datetime64("2020", "ns") + 6 * HOUR * np.arange(3)
    return xr.Dataset(
        {
            "geopotential": (dims, 5e4 + values, {"units": "m**2 s**-2"}),
            "temperature": (dims, 270 + values, {"units": "K"}),
        },
        {"time": times, "level": [500, 850], "latitude": lat, "longitude": lon},
    )


def test_published_scores_appear_only_for_their_grid_variable_and_unit():
    data = weatherbench_store()
    assert published_tables(Layout.of(data)) == ["z500", "", "", "t850"]
    assert not any(published_tables(Layout.of(data.isel(longitude=slice(None, None, 2)))))
    assert not any(published_tables(Layout.of(data.assign_coords(latitude=data.latitude / 2))))
    assert published_tables(Layout.of(data.geopotential.sel(level=500).assign_attrs(units="dam2").to_dataset())) == [""]


def test_a_weatherbench_store_of_forecasts_is_scored_beside_the_published_models():
    data = weatherbench_store()
    data.to_zarr("era5.zarr", zarr_format=2)
    data.isel(time=[0]).expand_dims(prediction_timedelta=[6 * HOUR]).to_zarr("theirs.zarr", zarr_format=2)
    evaluate.main(
        ["theirs.zarr", "--data", "era5.zarr", "--variables", "z500", "--place", "-34", "151", "--out", "out"]
    )
    rmse = xr.load_dataset("out/scores.nc").rmse.sel(channel="z500")
    assert rmse[0] == rmse[1] > 1
    text = " ".join(Page("out/report.html").text)
    assert "ARCI-24-1h, as published" in text and "The periods differ" in text and "Rank histograms" not in text


def test_a_grib_ensemble_is_scored(weather):
    eccodes = pytest.importorskip("eccodes")
    grid = {"Ni": 12, "Nj": 6, "iDirectionIncrementInDegrees": 30, "jDirectionIncrementInDegrees": 30}
    for end, lat, lon in ("First", 75, 0), ("Last", -75, 330):
        grid |= {f"latitudeOf{end}GridPointInDegrees": lat, f"longitudeOf{end}GridPointInDegrees": lon}
    keys = grid | {"productDefinitionTemplateNumber": 1, "shortName": "t", "level": 850, "bitsPerValue": 24}
    with open("ensemble.grib", "wb") as stream:
        for step, number in itertools.product((6, 12), (0, 1)):
            message = eccodes.codes_grib_new_from_samples("regular_ll_pl_grib2")
            for key, value in (keys | {"dataDate": 20210102, "dataTime": 0, "step": step, "number": number}).items():
                eccodes.codes_set(message, key, value)
            eccodes.codes_set_values(message, weather.t850.values[4 + step // 6, ::-1].ravel() + step + 2.0 * number)
            eccodes.codes_write(message, stream)
            eccodes.codes_release(message)
    weather.to_netcdf("data.nc")
    scores = sdecast.score(*open_inputs(["ensemble.grib"], ["data.nc"], None, "cpu")).sel(forecast="model")
    np.testing.assert_allclose([scores.bias[0], scores.crps[0]], [[7, 13], [6, 12]], rtol=1e-4)


def test_the_quoted_figures_are_the_published_ones(real_data):
    rows = csv.DictReader((real_data / "published_era5_scores.csv").read_text().splitlines())
    source = {(row["variable"], row["model"], int(row["lead_hours"])): (row["rmse"], row["crps"]) for row in rows}
    for variable in set(TABLES) - {"sqg"}:
        for model, leads in TABLES[variable].items():
            for lead, quoted in leads.items():
                assert quoted == tuple(float(f"{float(x):.3g}") if x else None for x in source[variable, model, lead])


def test_two_processes_give_the_scores_of_one():
    sdecast.save(plane_model(), "model")
    REFERENCE.to_netcdf("reference.nc")
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "sdecast.evaluate", "model", "--data", "reference.nc", "--device", "cpu"]
    command += ["--leads", "6h", "--members", "2", "--out", "out"]
    processes = [
        subprocess.Popen(command, env=os.environ | group | {"RANK": str(rank)}, stdout=subprocess.PIPE, text=True)
        for rank in range(2)
    ]
    try:
        printed = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert "persistence" in printed[0] and not printed[1]
    expected = sdecast.score(plane_model(), REFERENCE, "6h", members=2)
    xr.testing.assert_allclose(xr.load_dataset("out/scores.nc"), expected, rtol=1e-4, atol=1e-5)
