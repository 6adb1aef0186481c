"""A forecast of any size, straight to a file."""

import math
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from os import PathLike
from pathlib import Path
from typing import Any

import xarray as xr

from ..config.times import Duration
from ..model.model import Model
from ..storage import ranks
from ..storage.chunks import create_netcdf, create_zarr
from ..storage.files import check_dataset_output, check_room, move_into_place
from ..storage.tiles import Tiling
from .ensemble import batch_size
from .job import Job
from .journal import Journal
from .request import Request, digest
from .summary import Summary, Thresholds

MOST_MEMBERS, MOST_STATES = 10**7, 10**9
IDENTITY = "request_sha256"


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
        initial, leads, members, seed, method, dt, progress: As for `Model.forecast`.
        keep: Any of "members", "mean" and "spread", the unbiased standard deviation.
        above, below: Thresholds for each variable, in the units of `initial`, such as {"t2m": [300, 305]}.
            The share of the members beyond each is written.
        overwrite: Replace an earlier output, finished or not.
        resume: Go on from where the same request stopped. If it never began, begin; if it finished, do nothing.
    """
    out = Path(out).expanduser()
    request = Request.of(model, initial, leads, members, seed, model.stepping_for(method, dt))
    total = math.prod(request.shape[:3])
    if total > MOST_MEMBERS or math.prod(request.shape) > MOST_STATES:
        raise ValueError(
            f"{request} are {math.prod(request.shape):,} states. "
            f"One forecast takes at most {MOST_STATES:,} states and {MOST_MEMBERS:,} members in all."
        )
    check_dataset_output(out, overwrite or resume)
    summary = Summary.of(keep, above or {}, below or {}, request.sample, request.members)
    identity = request.identity() | {"statistics": digest([summary.keep, summary.thresholds])}
    size = min(batch_size(model.dynamics.device, model.layout.shape), math.ceil(total / ranks.count()))
    journal = Journal(out)
    job = Job(request, summary, journal, Tiling.of(request.shape[:3], size).tile)

    with ExitStack() as held:
        if (begun := ranks.on_first(lambda: _begin(job, out, identity, overwrite, resume, held))) is None:
            return
        batch, done = begun
        job = Job(request, summary, journal, batch)
        left = sorted(set(range(len(job.batches))).difference(*done))
        job.solve([left[index] for index in ranks.share(len(left))], done, progress and ranks.rank() == 0)
        ranks.gathered(None)
        ranks.on_first(lambda: _finish(job, out, identity, overwrite))


def _begin(
    job: Job, out: Path, identity: dict[str, Any], overwrite: bool, resume: bool, held: ExitStack
) -> tuple[list[int], list[range]] | None:
    """Take the journal. Return the shape of a batch and the spans that are done, or None if all was finished before."""
    journal = job.journal
    finished = resume and _identity_of(out) == digest([identity])
    if not finished:
        check_dataset_output(out, overwrite)
    held.enter_context(journal.locked())
    held.callback(_clear_if_idle, journal, ranks.count() == 1)
    if finished:
        if journal.spans() and journal.record()["identity"] == identity:
            journal.clear()
        return None
    if resume and journal.spans():
        record = journal.record()
        if others := [name for name, value in identity.items() if record["identity"].get(name) != value]:
            raise ValueError(
                f"{journal.folder} holds another forecast, which differs in its {' and '.join(others)}. "
                "Repeat that request to resume it, or pass --overwrite alone to start again."
            )
        return record["batch"], journal.spans()
    if journal.spans() and not overwrite:
        raise FileExistsError(
            f"{journal.folder} holds an unfinished forecast. Pass --resume to finish it, or --overwrite to start again."
        )

    arrays, netcdf = job.arrays(), out.suffix == ".nc"
    size = 4 * sum(math.prod(array.chunks.shape) for array in arrays.values())
    size = (2 if netcdf else 1) * size + job.tally_bytes(ranks.count())  # NetCDF is copied from the store at the end.
    repair = "Ask for fewer, or keep only statistics, as with --keep mean spread."
    check_room(out, size - sum(file.stat().st_size for file in journal.folder.rglob("*")), str(job.request), repair)
    journal.clear()
    frame = job.frame().assign_attrs({IDENTITY: digest([identity])})
    create_zarr(journal.store, frame, arrays, compress=not netcdf)
    if netcdf:  # A name or attribute that NetCDF cannot hold should fail now, and not after the work.
        create_netcdf(journal.folder / "result", frame, arrays)
    journal.begin({"identity": identity, "batch": job.batches.tile})
    return list(job.batches.tile), []


def _finish(job: Job, out: Path, identity: dict[str, Any], overwrite: bool) -> None:
    job.write_statistics()
    job.store.tidy()
    result = job.journal.store
    if out.suffix == ".nc":
        result, arrays = job.journal.folder / "result", job.arrays()
        create_netcdf(result, job.frame().assign_attrs({IDENTITY: digest([identity])}), arrays)
        job.store.copy_to_netcdf(result, arrays)
    check_dataset_output(out, overwrite)
    move_into_place(result, out)
    job.journal.clear()


def _clear_if_idle(journal: Journal, alone: bool) -> None:
    """Leave no folder that holds no work. While other processes run, they may be about to add some."""
    if not journal.spans() and (alone or not journal.store.exists()):
        journal.clear()


def _identity_of(out: Path) -> str | None:
    engine = "zarr" if out.suffix == ".zarr" else "netcdf4"
    with suppress(OSError, ValueError), xr.open_dataset(out, engine=engine, decode_cf=False) as dataset:
        return dataset.attrs.get(IDENTITY)
    return None
