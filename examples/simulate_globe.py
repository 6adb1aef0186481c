"""Simulate the atmosphere that the packaged model "globe" is trained on.

jcm runs SPEEDY's physics on a spectral core, at T31 with 8 levels, real orography and climatological seas. It needs
JAX and Python 3.14, so give it an environment of its own:

    python3.14 -m venv jcm && jcm/bin/pip install jcm==3.1.0
    jcm/bin/python examples/simulate_globe.py --out simulated

That writes `static.nc`, and a file in `states/` for every 120 days, as it goes. A file takes a core 1 to 2 minutes.
"""

import argparse
import itertools
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import numpy as np
import xarray as xr
from jcm.forcing import ForcingData
from jcm.model import Model
from jcm.physics.speedy.speedy_coords import get_speedy_coords
from jcm.terrain import TerrainData

CLIMATE = files("jcm") / "data/bc/t30/clim"
START = "1999-11-02"  # so that the saved states begin with the year 2000
SPINUP_DAYS, RUN_DAYS, FILE_DAYS = 60, 10, 120
GRAVITY, GAS_CONSTANT, LAPSE_RATE = 9.81, 287.0, 0.0065
EXPONENT = GAS_CONSTANT * LAPSE_RATE / GRAVITY  # temperature goes as this power of pressure
UNITS = {"z500": "m**2 s**-2", "t850": "K", "t2m": "K", "u10": "m s**-1", "v10": "m s**-1", "msl": "Pa"}


def at_pressure(field: np.ndarray, pressure: np.ndarray, target: float) -> np.ndarray:
    """`field` interpolated in log pressure. Both are (time, level, lon, lat), with the lowest level first."""
    above = (pressure > target).sum(1, keepdims=True).clip(1, pressure.shape[1] - 1)
    lower, upper = (np.take_along_axis(field, level, 1) for level in (above - 1, above))
    high, low = (np.take_along_axis(pressure, level, 1) for level in (above - 1, above))
    share = np.log(high / target) / np.log(high / low)
    return (lower + share * (upper - lower))[:, 0]


def weather(run: xr.Dataset) -> xr.Dataset:
    """The six variables of one run. Below the ground, the air warms at the standard lapse rate."""
    if run.pressure_full[0, 0, 0, 0] < run.pressure_full[0, -1, 0, 0]:
        run = run.isel(level=slice(None, None, -1))
    pressure, temperature, geopotential = (
        run[name].values for name in ("pressure_full", "temperature", "geopotential")
    )
    lowest_pressure, lowest_temperature = pressure[:, 0], temperature[:, 0]
    underground = lowest_temperature * (85_000 / lowest_pressure) ** EXPONENT
    at_sea_level = lowest_temperature + LAPSE_RATE * geopotential[:, 0] / GRAVITY
    fields = {
        "z500": at_pressure(geopotential, pressure, 50_000),
        "t850": np.where(lowest_pressure < 85_000, underground, at_pressure(temperature, pressure, 85_000)),
        "t2m": run["surface_flux.t0"].values,
        "u10": run["surface_flux.u0"].values,
        "v10": run["surface_flux.v0"].values,
        "msl": lowest_pressure * (at_sea_level / lowest_temperature) ** (1 / EXPONENT),
    }
    return xr.Dataset(
        {name: (("time", "lon", "lat"), field.astype("f4"), {"units": UNITS[name]}) for name, field in fields.items()},
        {name: run[name].values for name in ("time", "lon", "lat")},
    )


def runs(model: Model, hours: int) -> Iterator[xr.Dataset]:
    """One unbroken simulation, `RUN_DAYS` at a time."""
    forcing = ForcingData.from_file(CLIMATE / "forcing.nc", model.coords)
    settings = {"forcing": forcing, "save_interval": hours / 24, "total_time": RUN_DAYS}
    model.run(**settings)
    for _ in range(SPINUP_DAYS // RUN_DAYS - 1):
        model.resume(**settings)
    while True:
        yield weather(model.resume(**settings).to_xarray())


def write(data: xr.Dataset, path: Path) -> None:
    partial = path.with_suffix(".partial")
    data.transpose(..., "lat", "lon").assign_attrs(source="Simulated by jcm (SPEEDY, T31)").to_netcdf(partial)
    partial.rename(path)
    print(f"Wrote {path}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="A new folder.")
    parser.add_argument("--files", type=int, default=31, help=f"How many files of {FILE_DAYS} days to write.")
    parser.add_argument("--hours", type=int, default=6, choices=[1, 2, 3, 6, 12, 24], help="Between saved states.")
    options = parser.parse_args()
    (options.out / "states").mkdir(parents=True)

    coords = get_speedy_coords()
    terrain = TerrainData.from_file(CLIMATE / "terrain.nc", coords)
    stream = runs(Model(coords=coords, terrain=terrain, start_time=START), options.hours)
    for index in range(options.files):
        data = xr.concat(itertools.islice(stream, FILE_DAYS // RUN_DAYS), "time")
        write(data, options.out / "states" / f"{index:03}.nc")
        if index == 0:
            static = {
                "orography": (("lon", "lat"), np.asarray(terrain.orog), {"units": "m"}),
                "lsm": (("lon", "lat"), np.asarray(terrain.fmask)),
            }
            write(xr.Dataset(static, {"lon": data.lon, "lat": data.lat}), options.out / "static.nc")


if __name__ == "__main__":
    main()
