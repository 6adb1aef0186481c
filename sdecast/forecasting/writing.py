"""Beginning, resuming and finishing a forecast's file, on one process or several."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import xarray as xr

from ..storage import ranks
from ..storage.files import check_dataset_output
from ..storage.journal import Journal
from ..storage.tiles import Tiling
from .job import Job
from .request import Request, digest
from .summary import Summary

MOST_MEMBERS, MOST_STATES = 10**7, 10**9
IDENTITY = "request_sha256"


def write(request: Request, summary: Summary, out: Path, overwrite: bool, resume: bool, progress: bool) -> None:
    if math.prod(request.shape[:3]) > MOST_MEMBERS or math.prod(request.shape) > MOST_STATES:
        raise ValueError(
            f"{request} are {math.prod(request.shape):,} states. "
            f"One forecast takes at most {MOST_STATES:,} states and {MOST_MEMBERS:,} members in all."
        )
    identity = request.identity() | {"statistics": digest([summary.keep, summary.thresholds])}
    journal = Journal(out, identity)
    job = Job(request, summary, journal, request.batches(ranks.count()).tile)
    frame = job.frame().assign_attrs({IDENTITY: digest([identity])})

    with ranks.held_by_first(journal.opened(shared=ranks.count() > 1)):
        begun = ranks.on_first(lambda: _begin(job, frame, overwrite, resume))
        if begun is None:
            return
        batch, done, left = begun
        job = Job(request, summary, journal, batch)
        job.solve([left[index] for index in ranks.share(len(left))], done, progress and ranks.rank() == 0)
        ranks.gathered(None)  # All have finished.
        ranks.on_first(job.write_statistics)
        ranks.on_first(lambda: journal.finish(frame, job.arrays(), overwrite))


def _begin(
    job: Job, frame: xr.Dataset, overwrite: bool, resume: bool
) -> tuple[Sequence[int], list[range], list[int]] | None:
    """The shape of a batch, the spans that are done and the batches left. None if all was finished before."""
    journal, out = job.journal, job.journal.out
    if resume and _identity_of(out) == frame.attrs[IDENTITY]:
        if not journal.differences():
            journal.clear()
        return None
    check_dataset_output(out, overwrite)
    plan = journal.resumed(resume, overwrite)
    if plan is None:
        plan, arrays = {"batch": job.batches.tile}, job.arrays()
        repair = "Ask for fewer, or keep only statistics, as with --keep mean spread."
        journal.check_room(arrays, str(job.request), repair, extra=job.tally_bytes(ranks.count()))
        journal.begin(frame, arrays, plan, compress=out.suffix == ".zarr")
    batches = Tiling(job.batches.shape, tuple(plan["batch"]))
    return batches.tile, journal.spans(), journal.left(len(batches))


def _identity_of(out: Path) -> str | None:
    engine = "zarr" if out.suffix == ".zarr" else "netcdf4"
    with suppress(OSError, ValueError), xr.open_dataset(out, engine=engine, decode_cf=False) as dataset:
        return dataset.attrs.get(IDENTITY)
    return None
