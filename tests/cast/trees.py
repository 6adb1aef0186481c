"""Small stand-ins for the two public copies of ERA5, with their names, dimensions and folders."""

import numpy as np
import xarray as xr

VARIABLES = ["z500", "t850", "t2m", "u10", "v10"]
YEARS = (2015, 2016, 2017, 2018)
# The mean, the wave's amplitude and the unit
SCALES = {
    "z500": (54_000, 900, "m**2 s**-2"),
    "t850": (274, 4, "K"),
    "t2m": (280, 5, "K"),
    "u10": (1, 4, "m s**-1"),
    "v10": (0, 3, "m s**-1"),
}
SURFACE = {"t2m": "2m_temperature", "u10": "10m_u_component_of_wind", "v10": "10m_v_component_of_wind"}


def era5(years=YEARS, count=48, hours=1, resolution=22.5):
    """The first `count` times of each year, `hours` apart: waves that move east, with no symmetry in space.

    The land-sea mask `lsm` and the `orography` are static. A time's values depend on nothing but that time.
    """
    lat, lon = np.arange(-90 + resolution / 2, 90, resolution), np.arange(0, 360, resolution)
    starts = np.array([str(year) for year in years], "M8[h]")
    times = (starts[:, None] + hours * np.arange(count)).ravel()
    y, x, t = lat[:, None] / 90, np.deg2rad(lon), times.astype(int)[:, None, None]
    fields = {}
    for index, (name, (mean, amplitude, units)) in enumerate(SCALES.items()):
        waves = np.sin(x - t / 11 + 2 * y + index) + 0.5 * np.cos(2 * x - t / 7 - 3 * y * index)
        fields[name] = (("time", "lat", "lon"), (mean + amplitude * (waves + y)).astype("f4"), {"units": units})
    height = (2000 * np.sin(x + 2 * y + 0.3) * np.cos(y + 0.4)).clip(0).astype("f4")
    fields["orography"] = (("lat", "lon"), height, {"units": "m"})
    fields["lsm"] = (("lat", "lon"), (height > 0).astype("f4"), {"units": "(0 - 1)"})
    return xr.Dataset(fields, {"time": times.astype("M8[ns]"), "lat": lat, "lon": lon})


def weatherbench1(folder, years=YEARS, count=48, resolution=22.5):
    """Write hourly `era5` as <folder>/<resolution>deg/<variable>/<variable>_<year>_<resolution>deg.nc.

    Returns the folder that holds the variables' folders and constants/constants_<resolution>deg.nc.
    """
    data, degrees = era5(years, count, 1, resolution), f"{resolution}deg"
    root = folder / degrees
    fields = {
        "geopotential_500": data.z500.rename("z").assign_coords(level=np.int32(500)),
        "temperature_850": data.t850.rename("t").assign_coords(level=np.int32(850)),
    } | {long: data[short] for short, long in SURFACE.items()}
    for name, field in fields.items():
        (root / name).mkdir(parents=True)
        stem = f"{name}hPa" if "level" in field.coords else name
        for year in years:
            field.sel(time=str(year)).to_netcdf(root / name / f"{stem}_{year}_{degrees}.nc")
    lat2d, lon2d = xr.broadcast(data.lat, data.lon)
    (root / "constants").mkdir()
    constants = data[["orography", "lsm"]].assign(slt=3 * data.lsm, lat2d=lat2d.variable, lon2d=lon2d.variable)
    constants.to_netcdf(root / "constants" / f"constants_{degrees}.nc")
    return root


def as_weatherbench2(data):
    """`era5` with long names, three levels, and longitude before latitude."""

    def levels(field, own, step):
        stack = [field + step * (level - own) for level in (500, 700, 850)]
        return xr.concat(stack, "level").assign_coords(level=[500, 700, 850]).assign_attrs(field.attrs)

    fields = {long: data[short] for short, long in SURFACE.items()} | {
        "geopotential": levels(data.z500, 500, -110),
        "temperature": levels(data.t850, 850, 0.06),
        "mean_sea_level_pressure": (101_000 + 100 * data.u10).assign_attrs(units="Pa"),
        "land_sea_mask": data.lsm,
        "geopotential_at_surface": (9.80665 * data.orography).assign_attrs(units="m**2 s**-2"),
        "soil_type": 3 * data.lsm,
    }
    return xr.Dataset(fields).transpose("time", "level", "lon", "lat").rename(lat="latitude", lon="longitude")


def weatherbench2(store, years=YEARS, count=48, resolution=22.5):
    """Write six-hourly `era5` to a path or URL, in chunks of 100 times, and return that path or URL."""
    data = as_weatherbench2(era5(years, count, 6, resolution))
    encoding = {name: {"chunks": (100, *data[name].shape[1:])} for name in data.data_vars if "time" in data[name].dims}
    data.to_zarr(store, zarr_format=2, encoding=encoding)
    return store
