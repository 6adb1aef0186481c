"""Writes the files beside it from generated data. Run it with version 0.1 of sdecast, and with no other."""

import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import xarray as xr

import sdecast

HERE = Path(__file__).parent
SMALL = {"drift": {"widths": (4,)}, "posterior": {"widths": (4,)}, "device": "cpu", "horizon": 2, "warm_up": 1}
SMALL |= {"scheme": "rk4", "steps_per_interval": 1}
FORECAST = {"leads": "6h,12h", "members": 2, "seed": 3}


def generated():
    """Drifting waves on a small globe, one of them rain, over a hill."""
    random = np.random.default_rng(0)
    lat, lon = np.linspace(-67.5, 67.5, 4), np.arange(8) * 45.0
    phase = np.deg2rad(lon - 20 * np.arange(30)[:, None, None] + 40 * np.arange(4)[:, None])
    temperature = 270 + lat[:, None] / 9 + 4 * np.cos(phase) + random.normal(0, 0.2, phase.shape)
    rain = (np.sin(phase) + random.normal(0, 0.2, phase.shape)).clip(0) / 1000
    dims = ("time", "lat", "lon")
    fields = {
        "t850": (dims, temperature.astype("f4"), {"units": "K"}),
        "tp": (dims, rain.astype("f4"), {"units": "m", "long_name": "Total precipitation"}),
        "orography": (dims[1:], random.uniform(0, 900, (4, 8)).astype("f4")),
    }
    times = np.datetime64("2021-01-01", "ns") + np.arange(30) * np.timedelta64(6, "h")
    return xr.Dataset(fields, {"time": times, "lat": lat, "lon": lon})


def main():
    from sdecast.training import loop

    data = sdecast.prepare_data(generated(), HERE / "store.zarr")
    save = loop.Trainer.save

    def keep_one(trainer):
        save(trainer)
        if (trainer.at.stage, trainer.at.step) == (1, 1):
            (HERE / "unfinished").mkdir()
            shutil.copy(HERE / "globe/checkpoint.safetensors", HERE / "unfinished")

    with mock.patch.object(loop, "CHECKPOINT_SECONDS", -1), mock.patch.object(loop.Trainer, "save", keep_one):
        globe = sdecast.fit(data, steps=[4, 3, 2], optimiser="matrix", checkpoints=HERE / "globe", **SMALL)
    (HERE / "globe/checkpoint.safetensors").unlink()
    region = data.isel(lon=slice(5))
    models = {
        "globe": (globe, data),
        "region": (sdecast.fit(region, steps=4, matching_share=1, noise="cell", **SMALL), region),
        "flow": (sdecast.fit(data, steps=4, method="flow", **SMALL), data),
    }
    expected = {}
    for name, (model, own) in models.items():
        sdecast.save(model, HERE / name)
        expected[name] = model.forecast(own.isel(time=[-1]), **FORECAST).to_dataarray().values
    expected["between"] = models["region"][0].interpolate(region, "2021-01-02T02").to_dataarray().values
    initial = sdecast.simulate_sqg(1, 1, spinup_days=0).isel(time=[0])
    y, x = np.meshgrid(*[np.arange(64) * np.pi / 32] * 2, indexing="ij")
    initial.theta.values[:] = 8 * np.cos(y) + 3 * np.sin(3 * x + 2 * y)
    shutil.copytree(Path(sdecast.__file__).parent / "models" / "sqg", HERE / "sqg")
    expected["sqg"] = sdecast.load("sqg", "cpu").forecast(initial, "1h", members=1).theta.values[..., ::8, ::8]
    np.savez(HERE / "expected.npz", **expected)


if __name__ == "__main__":
    main()
