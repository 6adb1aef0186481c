"""Small datasets on the grids and calendars that providers use, and GRIB messages."""

import numpy as np
import pyproj
import xarray as xr

from sdecast.data.conventions import as_data
from sdecast.data.layout import Layout

HOUR = np.timedelta64(1, "h")
ROTATED = {
    "grid_mapping_name": "rotated_latitude_longitude",
    "grid_north_pole_latitude": 39.25,
    "grid_north_pole_longitude": -162.0,
}
LAMBERT = {
    "grid_mapping_name": "lambert_conformal_conic",
    "standard_parallel": [30.0, 60.0],
    "longitude_of_central_meridian": -3.0,
    "latitude_of_projection_origin": 54.0,
    "earth_radius": 6_371_000.0,
}


def tensor(data, variables=None, like=None):
    """The states of the first run, (time, channel, y, x), in the layout of `like` or else their own."""
    data = as_data(data)
    return Layout.of(data if like is None else like, variables).read(data)[0, 0]


def smooth(latitude, longitude):
    return 280 + latitude / 3 + 5 * np.sin(np.deg2rad(4 * longitude))


def projected(mapping=LAMBERT, shape=(7, 9), step=100e3, count=12, with_latlon=False):
    """`smooth`, warming by 1 K a step, on a grid that a grid_mapping places."""
    rotated = mapping is ROTATED
    y, x = ((np.arange(length) - length // 3) * (step / 111e3 if rotated else step) for length in shape)
    crs = pyproj.CRS.from_cf(mapping)
    longitude, latitude = pyproj.Transformer.from_crs(crs, crs.source_crs, always_xy=True).transform(*np.meshgrid(x, y))
    dims = ("rlat", "rlon") if rotated else ("y", "x")
    names = ("grid_latitude", "grid_longitude") if rotated else ("projection_y_coordinate", "projection_x_coordinate")
    coords = {
        dim: (dim, values, {"standard_name": name, "units": "degrees" if rotated else "m"})
        for dim, values, name in zip(dims, (y, x), names, strict=True)
    }
    coords["time"] = np.datetime64("2021-01-01", "ns") + 6 * HOUR * np.arange(count)
    if with_latlon:
        coords["lat"] = dims, latitude, {"units": "degrees_north"}
        coords["lon"] = dims, longitude, {"units": "degrees_east"}
    values = (smooth(latitude, longitude) + np.arange(count)[:, None, None]).astype("f4")
    fields = {"t2m": (("time", *dims), values, {"units": "K", "grid_mapping": "crs"}), "crs": ((), 0, mapping)}
    return xr.Dataset(fields, coords)


def curvilinear(**settings):
    """The same with nothing but 2-D latitude and longitude, as cfgrib gives it."""
    data = projected(with_latlon=True, **settings).drop_vars(["crs", "y", "x"])
    del data.t2m.attrs["grid_mapping"]
    return data


def on_calendar(data, calendar, start="2021-01-01", step="6h"):
    return data.assign_coords(time=xr.date_range(start, periods=data.sizes["time"], freq=step, calendar=calendar))


def write_grib(path, messages):
    """GRIB 2 on the grid of the fixture `weather`. A message is its keys, and its values with latitude rising."""
    import eccodes

    grid = {"Ni": 12, "Nj": 6, "iDirectionIncrementInDegrees": 30, "jDirectionIncrementInDegrees": 30}
    for end, latitude, longitude in ("First", 75, 0), ("Last", -75, 330):
        grid |= {f"latitudeOf{end}GridPointInDegrees": latitude, f"longitudeOf{end}GridPointInDegrees": longitude}
    with open(path, "wb") as stream:
        for keys, values in messages:
            message = eccodes.codes_grib_new_from_samples(f"regular_ll_{'pl' if 'level' in keys else 'sfc'}_grib2")
            for key, value in (grid | {"dataDate": 20210102, "dataTime": 0, "bitsPerValue": 24} | keys).items():
                eccodes.codes_set(message, key, value)
            eccodes.codes_set_values(message, np.broadcast_to(values, (6, 12))[::-1].ravel().astype(float))
            eccodes.codes_write(message, stream)
            eccodes.codes_release(message)
    return path
