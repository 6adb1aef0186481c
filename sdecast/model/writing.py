"""A model's forecast of any size, straight to a file."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path

import xarray as xr

from ..config.times import Duration
from ..forecasting.request import Places, Request
from ..forecasting.summary import Summary, Thresholds
from ..forecasting.writing import write
from ..storage.claim import protect_inputs
from ..storage.files import check_dataset_output
from .model import Model


def write_forecast(
    model: Model,
    initial: xr.Dataset,
    out: str | PathLike[str],
    leads: Duration | Iterable[Duration],
    members: int = 24,
    seed: int = 0,
    *,
    method: str | None = None,
    dt: Duration | None = None,
    forcing: xr.Dataset | None = None,
    boundary: xr.Dataset | None = None,
    places: Places | None = None,
    past: xr.Dataset | None = None,
    keep: str | Iterable[str] = "members",
    above: Thresholds | None = None,
    below: Thresholds | None = None,
    overwrite: bool = False,
    resume: bool = False,
    progress: bool = False,
) -> None:
    """Write what `model.forecast` would return, or statistics of it, in a fixed amount of memory.

    The work grows in the folder OUT.partial, and `out` appears only when it is whole. If torch.distributed is
    initialised, every process must make this call, and they share the work.

    Args:
        out: A name that ends in .nc or .zarr.
        initial, leads, members, seed, method, dt, forcing, boundary, places, past, progress: As for `Model.forecast`.
        keep: Any of "members", "mean" and "spread", the unbiased standard deviation.
        above, below: Thresholds for each variable, in the units of `initial`, such as {"t2m": [300, 305]}.
            The share of the members beyond each is written.
        overwrite: Replace an earlier output, finished or not.
        resume: Go on from where the same request stopped. If it never began, begin; if it finished, do nothing.
    """
    out = Path(out).expanduser()
    check_dataset_output(out, overwrite or resume)
    protect_inputs([out], [initial, forcing, boundary, past])
    stepping = model.stepping_for(method, dt)
    request = Request(model.dynamics, initial, leads, members, seed, stepping, forcing, boundary, places, past)
    summary = Summary.of(keep, above or {}, below or {}, request.sample, request.members)
    write(request, summary, out, overwrite, resume, progress)
