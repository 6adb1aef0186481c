"""The train command, and the documented commands of the paper's ERA5 experiment."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import sdecast
from sdecast.__main__ import main
from sdecast.commands import train
from sdecast.training import loop
from tests.cast import trees

SMALL = "--steps 1 --drift.widths [8] --posterior.widths [8] --steps-per-interval 1 --calibrate false"


def run(line):
    main(shlex.split(line))


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, model, weather):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SDECAST_DEBUG", raising=False)
    weather.to_netcdf("data.nc")
    sdecast.save(model, "model")


def test_a_flag_overrides_the_file_which_overrides_the_preset():
    Path("settings.yaml").write_text("preset: paper-small\nsteps: 9\nseed: 3\nterms: 2\ndrift:\n  blocks: 2\n")
    run(f"train --config settings.yaml --data data.nc --variables t850 --seed 4 {SMALL}")
    config = sdecast.load("runs/model").config
    assert (config.seed, config.terms, config.steps, config.correlated) == (4, 2, [1], False)
    assert config.drift == sdecast.Network((8,), 2, "gated") and config.variables == ["t850"]


def test_an_interrupted_run_is_kept_until_it_is_resumed(monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(loop.Trainer, "_check", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        run(f"train --data data.nc --out run --seed 5 {SMALL}")
    for line, message in [
        ("train --data data.nc --out run", "--resume"),
        ("evaluate run --data data.nc", "not finished"),
    ]:
        with pytest.raises(SystemExit):
            run(line)
        assert message in capsys.readouterr().err
    run("train --data data.nc --out run --resume")
    run(f"train --data data.nc --out whole --seed 5 {SMALL}")
    assert Path("run/weights.safetensors").read_bytes() == Path("whole/weights.safetensors").read_bytes()
    assert sorted(file.name for file in Path("run").iterdir()) == ["model.json", "weights.safetensors"]


def test_a_run_goes_on_from_a_model_at_another_interval(model, weather):
    run(
        "train --data data.nc --every 12h --init-from model --out more --steps 1 --learning-rate 1e-9 --calibrate false"
    )
    more = sdecast.load("more")
    assert more.interval == np.timedelta64(12, "h")
    ours, theirs = (each.forecast(weather.isel(time=0), "3h", 2, method="euler", dt="1h") for each in (more, model))
    np.testing.assert_allclose(ours.t850, theirs.t850, rtol=1e-6)


def test_the_demo_keeps_its_data_and_its_earlier_run(monkeypatch, capsys):
    monkeypatch.setattr(train, "DEMO_SIMULATION", {"trajectories": 2, "days": 25, "spinup_days": 0, "size": 8})
    monkeypatch.setattr(train, "DEMO_SCORING", {"leads": "6h", "members": 2, "max_starts": 2})
    run(f"train {SMALL}")
    first = capsys.readouterr().out
    kept = {file: file.read_bytes() for file in [train.DEMO_DATA, *Path("runs/demo").iterdir()]}
    run(f"train {SMALL} --seed 1")
    assert "Simulating" in first and "Simulating" not in capsys.readouterr().out
    assert "SDE Matching" in first and "persistence" in first
    assert kept == {file: file.read_bytes() for file in kept}
    assert Path("runs/demo-2/report.html").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--data absent.nc", "absent.nc"),
        ("--data data.nc --variables no 1e3", "'no' is missing"),
        ("--data data.nc --out model", "--overwrite"),
        ("--data data.nc --out model --resume", "has finished"),
        ("--data data.nc --resume", "needs the --out"),
        ("--data data.nc --out . --overwrite", "holds other files"),
        ("--data data.nc --out data.nc/run", "not a writable folder"),
        ("--minutes -1", "minutes is -1"),
        ("--preset paper", "paper-sqg, paper-era5"),
        ("--data data.nc --device cuda:99", "device 'cuda:99'"),
        ("--data data.nc --init-from model --drift.blocks 3", "the model to go on from has"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_no_file(line, message, capsys):
    def files():
        return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}

    before = files()
    with pytest.raises(SystemExit) as stop:
        run(f"train {line}")
    (error,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 1 and message in error
    assert files() == before and not list(Path().glob("runs/*"))


@pytest.mark.parametrize("source", ["WeatherBench 1", "WeatherBench 2"])
def test_the_documented_era5_commands_run(source, tmp_path):
    page = (Path(__file__).parents[2] / "docs/experiments.md").read_text().replace("\\\n", "")
    first, second, *shared = re.findall(r"^sdecast (.*era5.*)$", page, re.MULTILINE)
    if source == "WeatherBench 1":
        trees.weatherbench1(tmp_path, count=14).rename("5.625deg")
        run(first)
    else:
        run(re.sub(r"gs://\S+", str(trees.weatherbench2(tmp_path / "wb2.zarr", count=14)), second))
    quick = {
        "train": "--steps 2 --batch-size 2 --steps-per-interval 1 --drift.blocks 1 --posterior.blocks 1",
        "forecast": "--members 2 --leads 6h",
        "evaluate": "--members 2 --leads 6h --max-starts 2",
    }
    for line in shared:
        run(f"{line} {quick[line.split()[0]]}")
    reports = sorted(Path().glob("runs/*/scores.nc"))
    assert len(reports) == 2
    for report in reports:
        scores = xr.load_dataset(report)
        assert set(trees.VARIABLES) <= set(scores.channel.values) and np.isfinite(scores.crps).all()
