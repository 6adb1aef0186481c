"""sdecast's commands and public functions as jobs of a given size, each measured in a process of its own.

A job takes a multiple of its usual size, sets up, and returns the call to time. It runs in the folder of `fill`.
"""

import os
import re
import time
from pathlib import Path

import numpy as np
import xarray as xr

import sdecast

STATES = 500
TRAINING = "--device cpu --scheme euler --steps-per-interval 2 --horizon 1 --calibrate false --overwrite"


def waves(count, names=("z500", "t850")):
    """Noisy waves that travel east on WeatherBench's 32x64 grid, 6 h apart."""
    random = np.random.default_rng(0)
    lat, lon = (np.arange(32) - 15.5) * 5.625, np.arange(64) * 5.625
    phase = np.deg2rad(4 * (lon - 3 * np.arange(count)[:, None, None]) + 3 * lat[:, None]).astype("f4")
    noisy = [np.sin(phase + i) + 0.02 * random.standard_normal(phase.shape, "f4") for i in range(len(names))]
    return xr.Dataset(
        {name: (("time", "lat", "lon"), values) for name, values in zip(names, noisy, strict=True)},
        {"time": np.datetime64("2000-01-01", "ns") + np.arange(count) * np.timedelta64(6, "h"), "lat": lat, "lon": lon},
    )


def untrained(device, members, variables, preset=None):
    """A model of `waves` with random weights and two static fields, and some states with their context."""
    import torch  # `prepare` is measured without it.

    from sdecast.config.presets import configure
    from sdecast.data.layout import Layout
    from sdecast.data.series import Split
    from sdecast.nets.blueprint import Blueprint, chosen_for
    from sdecast.nets.build import build

    data = waves(2, variables)
    layout, interval = Layout.of(data), np.timedelta64(1, "h")
    config = chosen_for(configure(preset=preset), layout)
    dynamics = build(Blueprint(config, layout, Split(*data.time.values), interval, 1.0, ("hills", "land"))).to(device)
    torch.manual_seed(0)
    for network in dynamics.network, dynamics.posterior:
        torch.nn.init.normal_(network.unet.head.weight, std=0.01)
    return dynamics, *dynamics.started(torch.randn(members, *layout.shape), data.time.values[:1].repeat(members))


def command(line):
    from sdecast.__main__ import main  # The GPU rows need no command-line library.

    return lambda: main(line.split())


def fill(folder):
    """Write the data at both sizes, and a model."""
    os.chdir(folder)
    for n in 1, 10:
        waves(STATES * n, "ab").to_netcdf(f"data{n}.nc")
    command(f"train --data data1.nc --out model --steps 10 {TRAINING}")()


def _model_and_data(n):
    return sdecast.load("model", "cpu"), sdecast.open_data("data10.nc").isel(time=slice(STATES, STATES + n)).load()


def _forecast_in_memory(n):
    model, data = _model_and_data(1)
    return lambda: model.forecast(data, "6h,12h,24h", members=8 * n)


def _interpolate(n):
    model, data = _model_and_data(4 * n + 1)
    return lambda: model.interpolate(data, step="1h")


def _report(n):
    scores = sdecast.score(*_model_and_data(4 * n + 4), leads=f"6h..{24 * n}h/6h", members=4, max_starts=2)
    return lambda: (sdecast.score_table(scores), sdecast.write_report(scores, "report", overwrite=True))


def _save_and_load(n):
    drift = sdecast.Network((64, 64), n)
    settings = {"scheme": "euler", "steps_per_interval": 1, "horizon": 1, "calibrate": False, "matching_share": 1}
    model = sdecast.fit(
        waves(12, "ab").isel(lat=slice(8), lon=slice(8)), steps=1, drift=drift, device="cpu", **settings
    )
    return lambda: (sdecast.save(model, "saved", overwrite=True), sdecast.load("saved", "cpu"))


def _power_spectrum(n):
    model, data = _model_and_data(100 * n)
    return lambda: sdecast.power_spectrum(data["a"].values, model.layout.grid)


_FORECAST = "forecast model --data data1.nc --out forecast.nc --overwrite --device cpu"
JOBS = {
    "simulate": lambda n: command(
        f"simulate --out sqg.nc --overwrite --trajectories {4 * n} --days 2 --spinup-days 0 --device cpu"
    ),
    "prepare": lambda n: command(f"prepare data{n}.nc --out store.zarr --overwrite"),
    "train": lambda n: command(f"train --data data{n}.nc --out trained --steps {10 * n} {TRAINING}"),
    "forecast-members": lambda n: command(f"{_FORECAST} --members {100 * n} --leads 30min..6h/30min"),
    "forecast-leads": lambda n: command(f"{_FORECAST} --members 8 --leads 15min..{12 * n}h/15min"),
    "evaluate": lambda n: command(
        f"evaluate model --data data10.nc --leads 6h,12h --members 4 --max-starts {8 * n} --device cpu"
    ),
    "report": _report,
    "open_data": lambda n: lambda: sdecast.open_data(f"data{n}.nc").load(),
    "model.forecast": _forecast_in_memory,
    "model.interpolate": _interpolate,
    "save-and-load": _save_and_load,
    "power_spectrum": _power_spectrum,
}


def _peak_megabytes():
    """Not `getrusage`, whose peak a process inherits from its parent."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(name, folder):
    """Seconds and the process's peak memory so far: for a first call, a second one, and one ten times the size."""
    os.chdir(folder)
    results = []
    for n in 1, 1, 10:
        call, start = JOBS[name](n), time.perf_counter()
        call()
        results.append((time.perf_counter() - start, _peak_megabytes()))
    return results
