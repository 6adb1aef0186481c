import csv
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from matplotlib.image import imread

import sdecast
from sdecast import train
from sdecast.__main__ import COMMANDS, main
from sdecast.files import write_dataset

SMALL = "--steps 1 --drift.widths [8] --posterior.widths [8] --steps-per-interval 2"


def run(line):
    main(shlex.split(line))


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, model, weather):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SDECAST_DEBUG", raising=False)
    weather.to_netcdf("data.nc")
    sdecast.save(model, "model")


@pytest.mark.parametrize("module", ["sdecast", *(f"sdecast.{name}" for name in COMMANDS)])
def test_help_imports_no_heavy_library(module):
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", module, "-h"], capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and result.stdout.startswith("usage: sdecast")
    assert "jsonargparse" in imported and not imported & {"torch", "xarray", "pandas", "lightning"}


def test_flags_override_a_configuration_file():
    Path("settings.yaml").write_text("test_from: 2021-01-08\nseed: 3\nbatch_size: 2\ndrift:\n  blocks: 2\n")
    run(f"train --config settings.yaml --data data.nc --variables t850 --seed 4 --valid-from 2021-01-06 {SMALL}")
    model = sdecast.load("runs/model")
    assert (model.config.seed, model.config.batch_size, model.config.drift) == (4, 2, sdecast.Network((8,), 2))
    assert (model.split.valid_from, model.split.test_from) == tuple(np.array(["2021-01-06", "2021-01-08"], "M8[ns]"))
    assert model.layout.names == ["t850"]


@pytest.mark.parametrize("out", ["new/forecast.nc", "forecast.zarr"])
def test_the_forecast_file_holds_the_python_forecast(model, weather, out):
    for seed in 1, 2:
        run(f"forecast model --data data.nc --init 2021-01-02 --leads 15min,1h --seed {seed} --out {out} --overwrite")
    expected = model.forecast(weather.isel(time=[4]), "15min,1h", seed=2)
    xr.testing.assert_identical(xr.load_dataset(out), expected)


def test_evaluate_prints_and_writes_the_python_scores(model, weather, capsys):
    run("evaluate model --data data.nc --leads 6h --members 2 --out model")
    scores = sdecast.score(model, weather, "6h", members=2)
    assert sdecast.score_table(scores) in capsys.readouterr().out
    xr.testing.assert_allclose(xr.load_dataset("model/scores.nc"), scores)
    rows = list(csv.DictReader(Path("model/scores.csv").read_text().splitlines()))
    assert [float(row["crps"]) for row in rows] == pytest.approx(scores.crps.values.ravel())
    assert (rows[0]["forecast"], rows[0]["channel"], rows[0]["lead_hours"]) == ("model", "z500", "6.0")


def test_names_and_units_stay_text(weather):
    odd = weather.t850.assign_attrs(units="$\\oops{$").to_dataset(name="=1+1")
    odd.to_zarr("odd.zarr", zarr_format=2)
    run(f"train --data odd.zarr --out odd {SMALL}")
    run("evaluate odd --data odd.zarr --members 2 --out odd")
    assert Path("odd/scores.csv").read_text().splitlines()[1].startswith("model,'=1+1,$\\oops{$,")


def test_the_demo_keeps_its_data_and_its_earlier_run(monkeypatch, capsys):
    monkeypatch.setattr(train, "DEMO_SIMULATION", {"trajectories": 2, "days": 25, "spinup_days": 0, "size": 8})
    run(f"train {SMALL}")
    first = capsys.readouterr().out
    kept = {file: file.read_bytes() for file in [train.DEMO_DATA, *Path("runs/demo").iterdir()]}
    run(f"train {SMALL} --seed 1")
    assert "Simulating" in first and "Simulating" not in capsys.readouterr().out
    assert "theta[1] (K)" in first and "persistence" in first
    assert kept == {file: file.read_bytes() for file in kept}
    assert imread("runs/demo-2/forecast.png").std() > 0.1


def test_a_model_of_one_simulation_is_scored_on_a_shorter_one(capsys):
    run("simulate --out long.zarr --trajectories 1 --days 5 --spinup-days 0 --size 8")
    run("simulate --out short.nc --trajectories 3 --days 0.125 --every 1h --spinup-days 0 --size 8 --seed 1")
    run(f"train --data long.zarr --out sqg {SMALL}")
    run("evaluate sqg --data short.nc --members 2 --out scores")
    assert xr.load_dataset("scores/scores.nc").starts.values.tolist() == [9, 3]
    assert "warning: Scoring starts" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --data absent.nc", "No such file or Zarr store: absent.nc"),
        ("train --data data.nc --variables no 1e3", "'no' is missing"),
        ("train --data data.nc --out model", "--overwrite"),
        ("train --data data.nc --out . --overwrite", "holds other files"),
        ("train --data data.nc --out data.nc/run", "not a writable folder"),
        ("train --minutes -1", "minutes is -1"),
        ("train --data data.nc --device cuda:99", "device 'cuda:99'"),
        ("forecast absent --data data.nc --out f.nc", "not a model folder"),
        ("forecast model --data data.nc --out f.csv", "must end in .nc"),
        ("forecast model --data data.nc --out data.nc --overwrite", "one of the --data files"),
        ("forecast model --data data.nc --out f.nc --init 2021-01-01T05", "nearest time is 2021-01-01T06:00"),
        ("forecast model --data data.nc --out f.nc --leads 6", "with a unit"),
        ("evaluate model --data data.nc --members 999999999", "would take"),
        ("simulate --out data.nc", "already exists"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_no_file(line, message, capsys):
    def files():
        return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}

    before = files()
    with pytest.raises(SystemExit) as stop:
        run(line)
    (error,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 1 and message in error
    assert files() == before and not list(Path().glob("runs/*"))


def test_a_failed_write_leaves_the_old_file_and_no_litter(weather, monkeypatch):
    def fill_the_disk(self, path):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(xr.Dataset, "to_netcdf", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        write_dataset(weather + 1, Path("data.nc"), overwrite=True)
    xr.testing.assert_equal(xr.load_dataset("data.nc"), weather)
    assert sorted(file.name for file in Path().iterdir()) == ["data.nc", "model"]


def test_a_short_run_on_real_analyses_beats_persistence(real_data):
    data = sdecast.open_data(real_data / "gfs/gfs_z500_t850_6h_5.625deg.nc").sel(time=slice(None, "2021-04-30"))
    networks = {"drift": sdecast.Network((16,)), "posterior": sdecast.Network((8,))}
    model = sdecast.fit(data, steps=150, batch_size=2, steps_per_interval=6, **networks)
    rmse = sdecast.score(model, data, "6h", members=4, max_starts=6).rmse
    assert (rmse.sel(forecast="model") < 0.9 * rmse.sel(forecast="persistence")).all()
