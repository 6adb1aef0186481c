"""Evaluates what depends on t alone for the events of a segment, and says which kernel takes which of them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sdekernels import evaluator, table

from ..integrate.grid import Segment
from ..integrate.problem import Problem
from ..integrate.sources import Source
from ..tracing.symbols import Unfusable
from ..tracing.tape import Recording
from ..tracing.timed.cases import Case, cases, without_hoisted
from ..tracing.timed.split import split
from ..tracing.trace import reads_values, trace
from ..tracing.translate import laid_out
from .fusion import Evaluation, Stored
from .launcher import NO_TABLES, Launcher, Tables, fuse

_TABLE_NUMBERS = 1 << 25
"""The most numbers in the tables of one segment."""

_FEW_EVENTS = 8
"""A course that fewer of a segment's events take does not repay a kernel of its own."""


class Piece(NamedTuple):
    """Events `start` to `stop` of a segment, with the kernel that takes them, or none if they are left to torch."""

    start: int
    stop: int
    launcher: Launcher | None
    tables: Tables


class _Timed(NamedTuple):
    """One function over a segment. Each array has a row for each event, and a column for each of `evaluations`."""

    evaluations: list[Evaluation]
    cases: list[Case]
    case: np.ndarray  # by its number
    place: np.ndarray  # among the times of that case

    @property
    def course(self) -> np.ndarray:
        """The case of each event, or -1 if it has several."""
        return np.where((self.case == self.case[:, :1]).all(1), self.case[:, 0], -1)


class Timetable:
    """`hoisted` names the functions whose calls on t alone are made in torch. Raises `Unfusable`."""

    def __init__(
        self,
        problem: Problem,
        source: Source,
        backend: str,
        recordings: Mapping[str, Recording],
        hoisted: Sequence[str],
    ) -> None:
        self.problem, self.recordings = problem, recordings
        self._launcher = functools.partial(Launcher, problem, source, backend)
        self._known = {name: [recordings[name]] for name in hoisted}
        self._snapshots = {name: problem.trials.snapshot(name) for name in hoisted}
        self.typical, *_ = fuse(problem, {**recordings, **{x: without_hoisted(recordings[x]) for x in hoisted}})
        """The kernel of the recorded courses, as long as no Python value of t reaches it."""

    def most_events(self) -> int:
        numbers = len(self.problem.y0)  # for what Python values of t may make
        for name, _ in self.typical.evaluations:
            if name in self._known:
                numbers += split(self.recordings[name].tape, self.problem.y0.dtype).numbers
        return max(1, _TABLE_NUMBERS // numbers)

    def _record_at(self, name: str, t: Tensor) -> Recording:
        arguments = t, *self.recordings[name].arguments[1:]
        return trace(functools.partial(self.problem.sde.call, name), arguments, self._snapshots[name], t.clone)

    def _timed(self, name: str, segment: Segment) -> _Timed:
        t0 = self.problem.t0
        evaluations = [x for x in self.typical.evaluations if x.name == name]
        clock = torch.from_numpy(segment.clock).to(t0.dtype)
        times = torch.stack(evaluator([x.t for x in evaluations])(lambda node: clock[:, node.attr[1]]), 1).numpy()
        distinct, index = np.unique(times, return_inverse=True)
        found = cases(
            functools.partial(self.problem.sde.call, name),
            self._known[name],
            functools.partial(self._record_at, name),
            self._snapshots[name],
            table(distinct, t0.dtype, t0.device),
        )
        case, place = np.zeros((2, len(distinct)), np.int64)
        for number, taken in enumerate(found):
            case[taken.times], place[taken.times] = number, np.arange(len(taken.times))
        index = index.reshape(times.shape)
        return _Timed(evaluations, found, case[index], place[index])

    def pieces(self, segment: Segment) -> list[Piece]:
        """The segment, cut wherever a function changes its course. Raises `Unfusable`."""
        try:
            timed = {name: self._timed(name, segment) for name in self._known}
        except Unfusable:
            raise
        except Exception as error:  # if the fault is the function's own, torch meets it at the right step
            raise Unfusable(f"evaluating it ahead of time raised {type(error).__name__}: {error}") from error
        courses = np.stack([x.course for x in timed.values()], 1)
        bounds = [0, *(np.flatnonzero((courses[1:] != courses[:-1]).any(1)) + 1).tolist(), len(segment)]
        return list(self._pieces(timed, courses, bounds))

    def _pieces(self, timed: Mapping[str, _Timed], courses: np.ndarray, bounds: list[int]) -> Iterator[Piece]:
        kernels: dict[tuple[int, ...], tuple[Launcher, list[tuple[Tensor, np.ndarray]]] | None] = {}
        for start, stop in itertools.pairwise(bounds):
            course = tuple(courses[start].tolist())
            if course not in kernels:
                rare = len(bounds) > 2 and (courses == course).all(1).sum() < _FEW_EVENTS
                chosen = {name: x.cases[n] for (name, x), n in zip(timed.items(), course, strict=True) if n >= 0}
                kernels[course] = None if rare or len(chosen) < len(timed) else self._kernel(chosen)
            if (kernel := kernels[course]) is None:
                if self._branches_on_y(timed):
                    raise Unfusable("it branches both on t and on y; use torch.where for one of them")
                yield Piece(start, stop, None, NO_TABLES)
                continue
            launcher, columns = kernel
            rows = np.zeros((stop - start, len(columns)), np.int64)
            for k, (feed, (_, row_of_time)) in enumerate(zip(launcher.fused.feeds, columns, strict=True)):
                function = timed[feed.evaluation.name]
                rows[:, k] = row_of_time[function.place[start:stop, function.evaluations.index(feed.evaluation)]]
            tensors = [tensor for tensor, _ in columns]
            yield Piece(start, stop, launcher, Tables(tensors, table(rows, torch.int64, self.problem.y0.device)))

    def _branches_on_y(self, timed: Mapping[str, _Timed]) -> bool:
        """Whether torch might take a branch that no recording shows, with side effects that later kernels miss."""
        staying = [case.recording for function in timed.values() for case in function.cases]
        staying += [recording for name, recording in self.recordings.items() if name not in timed]
        return any(map(reads_values, staying))

    def _kernel(self, chosen: Mapping[str, Case]) -> tuple[Launcher, list[tuple[Tensor, np.ndarray]]]:
        """The kernel for one case of each function. For each of its tables: the tensor, and the row of each time."""
        recordings = {**self.recordings, **{name: case.recording for name, case in chosen.items()}}
        counts = [len(x.numbers) for x in recordings.values()]
        first = dict(zip(recordings, itertools.accumulate([0, *counts]), strict=False))
        numbers = {first[name] + n: values for name, case in chosen.items() for n, values in case.numbers.items()}
        launcher = self._launcher(recordings, frozenset(numbers))
        y0 = self.problem.y0

        @functools.cache  # a function's evaluations share their tensors
        def column(name: str, stored: Stored | None, varying: tuple[int, ...]) -> tuple[Tensor, np.ndarray]:
            if stored is None:
                values = np.stack([numbers[n] for n in varying], 1)
                return table(values, y0.dtype, y0.device), np.arange(len(values))
            case, (constant, axis) = chosen[name], stored
            held = launcher.tensors[constant.number]
            found = next(x for n, x in case.tensors.items() if case.recording.tensors[n] is held)
            return laid_out(constant, axis, found.values, y0).contiguous(), found.rows

        return launcher, [column(x.evaluation.name, x.constant, x.numbers) for x in launcher.fused.feeds]
