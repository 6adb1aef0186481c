"""Solving a forecast batch by batch into its journal, while a second thread writes."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import xarray as xr

from ..storage.chunks import Array
from ..storage.journal import Journal
from ..storage.tiles import Box, Tiling, sizes
from .download import Download
from .request import DIMS, Request, progress_bar
from .summary import Summary
from .tally import Tallies

SLAB_BYTES = 2**21  # The leads of a batch are handed on in slabs of this size, which also makes a chunk of the store.


class Job:
    """Batches tile (trajectory, time, member), and slabs tile the leads.

    The batches of one box of starts are neighbours in number, and a span of them shares one running tally.
    """

    def __init__(self, request: Request, summary: Summary, journal: Journal, batch: Sequence[int]):
        self.request, self.summary, self.journal = request, summary, journal
        self.batches = Tiling(request.shape[:3], tuple(batch))
        state_bytes = 4 * math.prod(request.state_shape)
        self.slabs = Tiling.of(request.shape[3:], SLAB_BYTES // (math.prod(batch) * state_bytes))
        self.tallies = Tallies(request, summary)
        self._first_axis = 0 if "trajectory" in request.initial.dims else 1

    def frame(self) -> xr.Dataset:
        """The file's coordinates and attributes."""
        sample = self.request.sample
        frame = self.request.labelled(sample).drop_vars(list(sample)).assign_coords(self.summary.coordinates(sample))
        return (frame if "members" in self.summary.keep else frame.drop_vars("number")).drop_encoding()

    def arrays(self) -> dict[str, Array]:
        request, arrays = self.request, {}
        for name, output in self.summary.outputs(request.sample, request.members).items():
            field = request.sample[output.field]
            shape = dict(zip(DIMS[:2], request.shape, strict=False)) | output.extra | {DIMS[3]: request.shape[3]}
            shape |= {str(dim): length for dim, length in field.sizes.items()}
            tile = dict(zip(DIMS, self.batches.tile + self.slabs.tile, strict=True))
            dims = tuple(shape)[self._first_axis :]
            chunks = Tiling(tuple(shape[dim] for dim in dims), tuple(tile.get(dim, shape[dim]) for dim in dims))
            others = ["valid_time", *request.auxiliary_coordinates(output.field)]
            arrays[name] = Array(dims, chunks, output.attrs | {"coordinates": " ".join(others)})
        return arrays

    def tally_bytes(self, processes: int) -> int:
        """The most that the running statistics take on disk: one tally a start, and two more for each process."""
        runs, times, _, leads = self.request.shape
        starts = runs * times + 2 * processes * math.prod(self.batches.tile[:2])
        return 8 * starts * leads * self.tallies.rows * math.prod(self.request.state_shape[1:])

    def solve(self, batches: Sequence[int], done: Sequence[range], progress: bool) -> None:
        """Solve and record these rising `batches`. Each extends the span that ends before it, if `done` has one."""
        spans = {span.stop: span for span in done}
        solved = sum(math.prod(sizes(self.batches[batch])) for batch in batches)
        with _background() as hand_on, progress_bar(solved * len(self.request.leads), progress) as bar:
            for batch in batches:
                continues = batch in spans and self.batches[batch][2].start > 0
                before = spans.pop(batch) if continues else range(batch, batch)
                for slab, values in enumerate(self.request.solve(self.batches[batch], self.slabs, bar.update)):
                    members = Download(values) if "members" in self.summary.keep else None
                    tally = Download(self.tallies.of(values)) if self.tallies.rows else None
                    hand_on(self._record, batch, before, slab, members, tally)
                hand_on(self.journal.commit, batch, before)
                spans[batch + 1] = range(before.start, batch + 1)

    def write_statistics(self) -> None:
        """Join the tallies of each box of starts, once every batch is done."""
        spans = self.journal.spans()
        if sum(map(len, spans)) != len(self.batches):
            raise OSError(f"Some batches are missing from {self.journal.folder}. All processes must share that folder.")
        if not self.tallies.rows:
            return
        for _, group in itertools.groupby(spans, lambda span: span.start // self.batches.counts[2]):
            first, *others = group
            for slab, leads in enumerate(self.slabs):
                tally = self._load(first, slab)
                for span in others:
                    so_far = self._members(range(first.start, span.start))
                    tally = self.tallies.merged(tally, so_far, self._load(span, slab), self._members(span))
                for name, values, by_threshold in self.tallies.results(tally):
                    thresholds = (slice(0, values.shape[2]),) if by_threshold else ()
                    self._write(name, self.batches[first.start][:2] + thresholds + leads, values)

    def _record(self, batch: int, before: range, slab: int, members: Download | None, tally: Download | None) -> None:
        if members is not None:
            for name, field in self.request.fields(members.numpy()).items():
                self._write(str(name), self.batches[batch] + self.slabs[slab], field.values)
        if tally is not None:
            total = tally.numpy()
            if before:
                own = self._members(range(batch, batch + 1))
                total = self.tallies.merged(self._load(before, slab), self._members(before), total, own)
            np.save(self.journal.workplace(batch) / f"{slab}.npy", total)

    def _load(self, span: range, slab: int) -> np.ndarray:
        return np.load(self.journal.done(span) / f"{slab}.npy")

    def _write(self, name: str, box: Box, values: np.ndarray) -> None:
        self.journal.store.write(name, box[self._first_axis :], values[0] if self._first_axis else values)

    def _members(self, span: range) -> int:
        return self.batches[span[-1]][2].stop - self.batches[span[0]][2].start


@contextmanager
def _background() -> Iterator[Callable[..., None]]:
    """Yield a function that runs tasks in order on another thread.

    It waits if two are pending, and raises their errors. No task starts after one has failed.
    """
    pending: list[Future[None]] = []

    def run(before: Future[None] | None, task: Callable[..., None], *arguments: Any) -> None:
        if before is not None:
            before.result()
        task(*arguments)

    def hand_on(task: Callable[..., None], *arguments: Any) -> None:
        if len(pending) == 2:
            pending.pop(0).result()
        pending.append(thread.submit(run, pending[-1] if pending else None, task, *arguments))

    with ThreadPoolExecutor(1) as thread:
        yield hand_on
        for future in pending:
            future.result()
