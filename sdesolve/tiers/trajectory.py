"""The fused trajectory: the step function, traced through the user's f and g, inside one kernel's time loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from sdekernels import DTYPES, CheckFailed

from ..integrate.grid import Segment
from ..integrate.problem import Problem
from ..integrate.sources import Source
from ..integrate.tier import Outputs, State, Tier
from ..tracing.graphs import graphs_of
from ..tracing.symbols import Unfusable
from ..tracing.tape import Recording
from ..tracing.timed.cases import without_hoisted
from ..tracing.timed.split import split
from .launcher import NO_TABLES, Launcher
from .timetable import Piece, Timetable

MAX_STATE = 4096
"""The most numbers in a member's state that are compiled into one kernel."""

_SEGMENT_WORK = 1 << 36
"""Operations in one launch: a few seconds, after which Ctrl-C and the progress bar get their turn."""

_GIVEN_NOISE = 1 << 22
"""Numbers that a Brownian object is asked for at a time."""

_MANY_THREAD_STEPS = 1 << 26
"""Members times steps from which a GPU is better off reading a function of t than computing it in every thread."""


def plain_obstacles(problem: Problem) -> list[str]:
    """What keeps a solve from being one kernel, whatever its functions do."""
    obstacles = []
    if (size := problem.y0.numel() // len(problem.y0)) > MAX_STATE:
        obstacles.append(f"a member has {size} numbers, and at most {MAX_STATE} stay in the cache")
    if problem.sde.operator is not None:
        obstacles.append("it has a noise_operator; put the operator into a matrix g")
    return obstacles


def function_obstacles(problem: Problem, recordings: Mapping[str, Recording]) -> tuple[str, ...]:
    """What a kernel could not do of all that the functions do with y."""
    staying = {name: without_hoisted(recording) for name, recording in recordings.items()}
    try:
        graphs_of(staying, DTYPES[problem.y0.dtype], problem.sde.matrix)
    except Unfusable as reasons:
        return reasons.args
    return ()


class FusedTrajectory:
    """A `Tier`. Raises `Unfusable` unless kernels can do exactly what the torch step does.

    `stepwise` makes the tier that takes over where they cannot after all: at a failed check or an unrecorded branch.
    """

    def __init__(
        self,
        problem: Problem,
        source: Source,
        backend: str,
        recordings: Mapping[str, Recording],
        stepwise: Callable[[], Tier],
    ) -> None:
        self.problem, self.source, self.backend = problem, source, backend
        self._stepwise = stepwise
        self._successor: Tier | None = None
        self._timetable: Timetable | None = None
        self.launcher: Launcher | None = None
        """The one kernel of a solve that needs no tables."""
        splits = {name: split(recording.tape, problem.y0.dtype) for name, recording in recordings.items()}
        movable = [name for name, parted in splits.items() if parted.hoisted]
        many = backend == "triton" and len(problem.y0) * problem.grid.events >= _MANY_THREAD_STEPS
        hoisted = movable if many else [name for name in movable if splits[name].pays]
        try:
            self._prepare(recordings, hoisted)
        except Unfusable:
            if hoisted == movable:
                raise
            self._prepare(recordings, movable)

    def _prepare(self, recordings: Mapping[str, Recording], hoisted: list[str]) -> None:
        problem = self.problem
        if hoisted:
            self._timetable = Timetable(problem, self.source, self.backend, recordings, hoisted)
            self.trajectory = self._timetable.typical.trajectory
        else:
            launcher = Launcher(problem, self.source, self.backend, recordings)
            launcher.check(problem.grid.first_event)
            self.launcher, self.trajectory = launcher, launcher.trajectory

    def look_ahead(self) -> None:
        """Raises `Unfusable` now if the first segment would give way for what its functions do at later times."""
        if self._timetable is not None:
            grid = self.problem.grid
            for segment in grid.segments(self.most_events(grid.stretch, False), len(grid.times)):
                self._checked_pieces(self._timetable, segment)
                break

    def looks_ahead(self, state: State) -> bool:
        if self._successor is not None or len(state) > 1:
            return False
        return not (self.launcher.needs_gradient(state[0]) if self.launcher else torch.is_grad_enabled())

    def most_events(self, stretch: int, low_memory: bool) -> int:
        members = len(self.problem.y0)
        most = _SEGMENT_WORK * (1 if self.backend == "numba" else 256) // (members * self.trajectory.work)
        if self.source.mode == "given":
            most = min(most, _GIVEN_NOISE // (members * sum(self.problem.widths)))
        if self._timetable is not None:
            most = min(most, self._timetable.most_events())
        return max(1, most // stretch) * stretch

    def advance(self, state: State, segment: Segment, initial: bool, low_memory: bool) -> tuple[State, Outputs]:
        if self._successor is None:
            try:
                if self._timetable is not None:
                    pieces = self._checked_pieces(self._timetable, segment)
                    return self._in_pieces(pieces, self._stepwise, state, segment, initial, low_memory)
                assert self.launcher is not None
                return self.launcher.launch(state, segment, initial)
            except (CheckFailed, Unfusable):
                # What torch does there may have side effects, after which no recording can be relied on.
                self._successor = self._stepwise()
        successor = self._successor
        whole = [Piece(0, len(segment), None, NO_TABLES)]
        return self._in_pieces(whole, lambda: successor, state, segment, initial, low_memory)

    @staticmethod
    def _checked_pieces(timetable: Timetable, segment: Segment) -> list[Piece]:
        pieces = timetable.pieces(segment)
        for start, stop, launcher, tables in pieces:
            if launcher is not None:
                launcher.check(segment.part(start, stop), tables)
        return pieces

    def _in_pieces(
        self,
        pieces: list[Piece],
        stepwise: Callable[[], Tier],
        state: State,
        segment: Segment,
        initial: bool,
        low_memory: bool,
    ) -> tuple[State, Tensor]:
        first = state[0]
        outputs = []
        for start, stop, launcher, tables in pieces:
            if launcher is not None and len(pieces) == 1:
                return launcher.launch(state, segment, initial, tables)
            if launcher is not None:
                state, found = launcher.launch(state, segment.part(start, stop), False, tables)
                outputs.append(found)
                continue
            tier = stepwise()
            most = tier.most_events(segment.grid.stretch, low_memory)
            for begin in range(start, stop, most):
                state, some = tier.advance(state, segment.part(begin, min(begin + most, stop)), False, low_memory)
                outputs += [y[None] for y in some]
        ys = torch.cat([first[None][:0], *outputs])
        order = np.argsort(segment.slots[segment.slots >= 0])  # a part numbers its outputs as it reaches them
        if (np.diff(order) < 0).any():
            ys = ys[order.tolist()]
        return state, torch.cat([first[None], ys]) if initial else ys
