"""An output has one writer, and never replaces an input."""

import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import xarray as xr

import sdecast
from sdecast.__main__ import main
from sdecast.storage.claim import claimed
from sdecast.training import loop

QUICK = "--steps 1 --drift.widths 4 --posterior.widths 4 --steps-per-interval 1 --calibrate false"
WRITERS = {
    "run": f"train --data data.nc {QUICK}",
    "f.nc": "forecast model --data data.nc --leads 1h --members 1",
    "store.zarr": "prepare data.nc",
    "report": "evaluate model --data data.nc --leads 6h --members 2",
    "sqg.nc": "simulate --size 8 --days 1 --spinup-days 0",
}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, model, weather):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SDECAST_DEBUG", raising=False)
    weather.to_netcdf("data.nc")
    sdecast.save(model, "model")


def files():
    return {file: file.is_file() and file.read_bytes() for file in Path().rglob("*")}


def refusal_elsewhere(line, capsys):
    """The message of a command that fails in another thread, which is as much a stranger as another process."""
    with ThreadPoolExecutor(1) as thread, pytest.raises(SystemExit):
        thread.submit(main, shlex.split(line)).result()
    return capsys.readouterr().err


@pytest.mark.parametrize("out", WRITERS)
def test_no_command_writes_an_output_that_another_holds(out, capsys):
    before = files()
    with claimed(Path(out).absolute()):
        message = refusal_elsewhere(f"{WRITERS[out]} --out model/../{out} --overwrite", capsys)
    assert "Another process is writing" in message and files() == before


def test_a_second_run_is_kept_out_for_as_long_as_the_first_trains(monkeypatch, capsys):
    check, messages = loop.Trainer._check, []

    def intrude(trainer, stage):
        monkeypatch.setattr(loop.Trainer, "_check", check)
        messages.append(refusal_elsewhere(f"{WRITERS['run']} --out run --seed 2 --overwrite", capsys))
        check(trainer, stage)

    monkeypatch.setattr(loop.Trainer, "_check", intrude)
    main(shlex.split(f"{WRITERS['run']} --out run --seed 1"))
    assert "Another process is writing run" in messages[0] and sdecast.load("run").config.seed == 1


def test_a_killed_process_frees_its_output(model):
    program = """
import sys, pathlib
from sdecast.storage.claim import claimed
with claimed(pathlib.Path("run")):
    print(flush=True)
    sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(FileExistsError, match="Another process"):
            sdecast.save(model, "run")
        holder.kill()
    sdecast.save(model, "run")
    assert sorted(os.listdir("run")) == ["model.json", "weights.safetensors"]


@pytest.mark.parametrize(
    "line",
    [
        f"train --data data.nc --init-from model --out model {QUICK}",
        "train --data data.nc --init-from alias --out model --steps 1",
        "forecast model --data link.nc --out data.nc",
        "forecast model --data data.nc --out link.nc",
        "forecast model --data 'd*.nc' --out data.nc",
        "forecast model --data data.zarr --out data.zarr/f.zarr",
        "forecast model --data data.zarr --boundary data.nc --out data.nc",
    ],
)
def test_no_command_changes_its_input_under_any_name(line, weather, capsys):
    weather.to_zarr("data.zarr", zarr_format=2)
    Path("link.nc").symlink_to("data.nc")
    Path("alias").symlink_to("model")
    before = files()
    with pytest.raises(SystemExit):
        main(shlex.split(f"{line} --overwrite"))
    assert "which is an input" in capsys.readouterr().err and files() == before


@pytest.mark.parametrize("opener", [xr.open_dataset, sdecast.open_data])
def test_a_forecast_does_not_replace_the_file_behind_its_dataset(model, opener):
    with pytest.raises(ValueError, match="which is an input"):
        sdecast.write_forecast(model, opener("data.nc").isel(time=[0]), "data.nc", "1h", overwrite=True)


def test_a_refused_run_keeps_the_checkpoint_that_it_was_to_replace(weather, tiny):
    sdecast.fit(weather, tiny, checkpoints="run")
    before = files()
    with pytest.raises(SystemExit):
        main(shlex.split("train --data data.nc --out run --overwrite --test-from 1999-01-01"))
    assert files() == before
