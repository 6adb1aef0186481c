"""Opening what `evaluate` is given: a model or files of forecasts, and the data to score them against."""

import glob
from collections.abc import Sequence
from pathlib import Path

import xarray as xr

from ..data.opening import File, find_files, open_parts
from ..data.sources import open_data
from ..model.folder import DESCRIPTION, PACKAGED, load
from ..model.model import Model
from .diagnostics import TENDENCY


def forecast_files(names: Sequence[str]) -> list[File]:
    """The files of forecasts that `names` stand for. There are none if they name a model."""
    name, path = names[0], Path(names[0]).expanduser()
    is_model = (
        (path / DESCRIPTION).exists() or any(path.glob("*.safetensors")) or (PACKAGED / name / DESCRIPTION).exists()
    )
    if len(names) == 1 and is_model and not path.is_file():
        return []
    if len(names) == 1 and "://" not in name and not path.exists() and not glob.glob(str(path), recursive=True):
        raise FileNotFoundError(f"No such file of forecasts, model folder or packaged model: {name}")
    return find_files(names)


def open_inputs(
    names: Sequence[str], data: list[str], variables: Sequence[str] | None, device: str
) -> tuple[Model | list[xr.Dataset], xr.Dataset]:
    if files := forecast_files(names):
        forecasts = []
        for file in files:
            for part in open_parts(file):
                part.encoding["source"] = str(file)
                forecasts.append(part)
        return forecasts, open_data(data, variables)
    model = load(names[0], device)
    truth = open_data(data, model.inputs)
    if "trajectory" in truth.dims and len(files := find_files(data)) == 1:
        whole = open_parts(files[0])[0]  # open_data keeps only what varies in time, which a true tendency does not.
        truth = truth.assign({TENDENCY: whole[TENDENCY]} if TENDENCY in whole else {})
    return model, truth
