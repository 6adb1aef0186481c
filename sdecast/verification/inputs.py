"""Opening what `evaluate` is given: a model or a forecast file, and the data to score it against."""

from collections.abc import Sequence
from pathlib import Path

import xarray as xr

from ..data.opening import expand, open_parts
from ..data.sources import open_data
from ..model.folder import load
from ..model.model import Model
from ..storage.files import ZARR_MARKERS
from .diagnostics import TENDENCY


def open_inputs(
    name: str, data: list[str], variables: Sequence[str] | None, device: str
) -> tuple[Model | xr.Dataset, xr.Dataset]:
    path = Path(name).expanduser()
    if path.is_file() or "://" in name or any((path / marker).exists() for marker in ZARR_MARKERS):
        return open_parts(expand(name)[0])[0], open_data(data, variables)
    model = load(name, device)
    truth = open_data(data, model.layout.names)
    if "trajectory" in truth.dims and len(data) == 1 and len(expand(data[0])) == 1:
        whole = open_parts(expand(data[0])[0])[
            0
        ]  # open_data keeps only what varies in time, which a true tendency does not.
        truth = truth.assign({TENDENCY: whole[TENDENCY]} if TENDENCY in whole else {})
    return model, truth
