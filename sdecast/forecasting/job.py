"""Solving a forecast batch by batch into its journal, while a second thread writes and tallies."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ..storage.chunks import Array
from ..storage.journal import Journal
from ..storage.tiles import Box, Tiling, sizes
from .request import DIMS, Request, progress_bar
from .summary import Summary, merge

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
        self.tallied = [str(field) for field in request.sample if summary.terms(str(field))]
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
        sample, (runs, times, _, leads) = self.request.sample, self.request.shape
        starts = runs * times + 2 * processes * math.prod(self.batches.tile[:2])
        return 8 * starts * leads * sum(self.summary.terms(field) * sample[field].size for field in self.tallied)

    def solve(self, batches: Sequence[int], done: Sequence[range], progress: bool) -> None:
        """Solve and record these rising `batches`. Each extends the span that ends before it, if `done` has one."""
        spans = {span.stop: span for span in done}
        members = sum(math.prod(sizes(self.batches[batch])) for batch in batches)
        with _background() as hand_on, progress_bar(members * len(self.request.leads), progress) as bar:
            for batch in batches:
                continues = batch in spans and self.batches[batch][2].start > 0
                before = spans.pop(batch) if continues else range(batch, batch)
                for slab, values in enumerate(self.request.solve(self.batches[batch], self.slabs, bar.update)):
                    hand_on(self._record, batch, before, slab, values)
                hand_on(self.journal.commit, batch, before)
                spans[batch + 1] = range(before.start, batch + 1)

    def write_statistics(self) -> None:
        """Join the tallies of each box of starts, once every batch is done."""
        spans = self.journal.spans()
        if sum(map(len, spans)) != len(self.batches):
            raise OSError(f"Some batches are missing from {self.journal.folder}. All processes must share that folder.")
        for _, group in itertools.groupby(spans, lambda span: span.start // self.batches.counts[2]):
            first, *others = group
            for field, (slab, leads) in itertools.product(self.tallied, enumerate(self.slabs)):
                tally = np.load(self._tally_file(self.journal.done(first), field, slab))
                for span in others:
                    part = np.load(self._tally_file(self.journal.done(span), field, slab))
                    tally = merge(tally, self._members(range(first.start, span.start)), part, self._members(span))
                for name, values in self.summary.results(field, tally, self.request.members).items():
                    thresholds = (slice(0, values.shape[2]),) if values.ndim == tally.ndim else ()
                    self._write(name, self.batches[first.start][:2] + thresholds + leads, values)

    def _record(self, batch: int, before: range, slab: int, values: np.ndarray) -> None:
        fields = self.request.fields(values)
        if "members" in self.summary.keep:
            for field, variable in fields.items():
                self._write(str(field), self.batches[batch] + self.slabs[slab], variable.values)
        for field in self.tallied:
            tally = self.summary.tally(field, fields[field].values)
            if before:
                earlier = np.load(self._tally_file(self.journal.done(before), field, slab))
                tally = merge(earlier, self._members(before), tally, values.shape[2])
            np.save(self._tally_file(self.journal.workplace(batch), field, slab), tally)

    def _write(self, name: str, box: Box, values: np.ndarray) -> None:
        self.journal.store.write(name, box[self._first_axis :], values[0] if self._first_axis else values)

    def _members(self, span: range) -> int:
        return self.batches[span[-1]][2].stop - self.batches[span[0]][2].start

    def _tally_file(self, folder: Path, field: str, slab: int) -> Path:
        return folder / f"{self.tallied.index(field)}-{slab}.npy"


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
