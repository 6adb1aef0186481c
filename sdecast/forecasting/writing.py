"""A forecast of any size, straight to a file."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path

import xarray as xr

from ..config.times import Duration
from ..model.model import Model
from ..storage import ranks
from ..storage.claim import protect_inputs
from ..storage.files import check_dataset_output
from ..storage.journal import Journal
from ..storage.tiles import Tiling
from .ensemble import batch_size
from .job import Job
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
    protect_inputs([out], [initial])
    summary = Summary.of(keep, above or {}, below or {}, request.sample, request.members)
    identity = request.identity() | {"statistics": digest([summary.keep, summary.thresholds])}
    size = min(batch_size(model.dynamics.device, model.layout.shape), math.ceil(total / ranks.count()))
    journal = Journal(out, identity)
    job = Job(request, summary, journal, Tiling.of(request.shape[:3], size).tile)
    frame = job.frame().assign_attrs({IDENTITY: digest([identity])})

    with ranks.held_by_first(journal.opened(shared=ranks.count() > 1)):
        begun = ranks.on_first(lambda: _begin(job, frame, overwrite, resume))
        if begun is None:
            return
        batch, done, left = begun
        job = Job(request, summary, journal, batch)
        job.solve([left[index] for index in ranks.share(len(left))], done, progress and ranks.rank() == 0)
        ranks.gathered(None)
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
