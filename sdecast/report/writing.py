"""The files that keep a result."""

from os import PathLike
from pathlib import Path

import xarray as xr

from ..storage.claim import claimed
from ..storage.files import check_output, netcdf_errors, new_files
from .tables import write_csv

FILES = NETCDF, TABLE, PICTURE, PAGE = "scores.nc", "scores.csv", "forecast.png", "report.html"


def check_report_output(folder: Path, overwrite: bool) -> None:
    """Any folder will do, the model's own included, as long as no earlier report is lost unasked."""
    for name in FILES:
        check_output(folder / name, overwrite)


def write_report(
    scores: xr.Dataset, folder: str | PathLike[str], overwrite: bool = False, name: str = "forecasts"
) -> None:
    """Write the result of `sdecast.score` into `folder`: NetCDF, CSV, a picture, and a page headed with `name`."""
    from .page import render  # Matplotlib takes a while to load, and a run that only prints has no need of it.
    from .picture import draw

    folder = Path(folder).expanduser()
    with claimed(folder):
        check_report_output(folder, overwrite)
        with new_files(folder) as staging:
            with netcdf_errors(folder / NETCDF):
                scores.to_netcdf(staging / NETCDF)
            write_csv(scores, staging / TABLE)
            draw(scores, staging / PICTURE)
            (staging / PAGE).write_text(render(scores, name), encoding="utf-8", errors="replace")
