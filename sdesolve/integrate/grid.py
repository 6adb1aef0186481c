"""The time grid of a fixed-step solve, and its events.

Step n runs from origin + n dt, in float64. An output between grid points is a *side step* from the point before it. The
solve does not go on from its result, unless it is the last event. So no output depends on which others are asked for.
Time here always rises: it is minus the user's when that falls.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from sdekernels import CLOCK, Events, table

from ..noise.seeds import BACKWARDS, COUNTER_LIMIT

MAX_EVENTS, _MAX_SIDES = 1 << 16, 1 << 12
"""Most events, and side steps, in a segment, which bound the memory of the tables however long the solve is."""


def snap_tolerance(times: np.ndarray | float, origin: np.ndarray | float, dt: float, precision: float) -> np.ndarray:
    """How far rounding alone can have moved a time off the grid."""
    return np.minimum(4 * precision * np.maximum(np.abs(times), np.abs(origin)), 0.01 * dt)


class Grid:
    """Steps `first` up to `last`. Step n draws the noise numbered `counted` + n."""

    def __init__(
        self, ts: np.ndarray, dt: float, precision: float, origin: float | None = None, first: int = 0, counted: int = 0
    ) -> None:
        self.sign = -1 if ts[-1] < ts[0] else 1
        self.stream = BACKWARDS if self.sign < 0 else 0
        self.times = ts * self.sign
        self.origin = float(self.times[0]) if origin is None else origin
        self.dt, self.first, self.counted = dt, first, counted
        self._check_length()
        steps, on_grid = self._place_outputs(precision)
        self.last = int(steps[-1]) + 1 if len(steps) else first
        self.ends_on_grid = bool(on_grid[-1:].all())

        side = ~on_grid
        self.side_steps = steps[side]
        self.side_times = self.times[1:][side]
        self.fractions = np.clip((self.side_times - (self.origin + self.side_steps * dt)) / dt, 1e-30, 1)

        # Within a step its side steps come first. `output_events[i]` is the event that gives output i + 1.
        sides_before = np.cumsum(side) - side
        self.output_events = steps - first + sides_before
        self.side_events = self.output_events[side]
        whole_steps = self.last - first if self.ends_on_grid else self.last - first - 1
        self.events = whole_steps + len(self.side_steps)
        self.segment = functools.lru_cache(1)(functools.partial(Segment.between, self))

    def _check_length(self) -> None:
        end, dt = self.times[-1], self.dt
        if self.counted + (end - self.origin) / dt >= COUNTER_LIMIT:
            raise ValueError(f"A solve may take 2^32 steps, but dt={dt} needs {(end - self.origin) / dt:.3g}.")
        if self.origin + dt == self.origin or end + dt == end:
            raise ValueError(f"dt={dt} is too small to advance a time of {np.abs(self.times).max()} in float64.")

    def _place_outputs(self, precision: float) -> tuple[np.ndarray, np.ndarray]:
        """The step in which each output after the first falls, and whether it is that step's end."""
        outputs = self.times[1:]
        position = (outputs - self.origin) / self.dt
        nearest = np.rint(position)
        tolerance = snap_tolerance(outputs, self.origin, self.dt, precision)
        gaps = np.diff(self.times, append=np.inf)
        alone = np.minimum(gaps[:-1], gaps[1:]) > 2 * tolerance  # two outputs must not snap to one point
        on_grid = (np.abs(position - nearest) * self.dt <= tolerance) & alone & (nearest > self.first)
        step_ends = np.where(on_grid, nearest, np.ceil(position)).astype(np.int64)
        return np.maximum(step_ends - 1, self.first), on_grid

    @property
    def stretch(self) -> int:
        """Events between checkpoints: the root of their number, which takes the least memory."""
        return math.isqrt(max(self.events - 1, 0)) + 1

    def whole_step(self, step: int) -> Segment:
        """The one event of a step that the solve goes on from."""
        sides = int(np.searchsorted(self.side_steps, step, "right"))
        event = min(step - self.first + sides, self.events - 1)
        return Segment.between(self, event, event + 1)

    @functools.cached_property
    def first_event(self) -> Segment | None:
        return Segment.between(self, 0, 1) if self.events else None

    def segments(self, most_events: int, most_outputs: int) -> Iterator[Segment]:
        start = done = 0
        most_outputs = min(most_outputs, _MAX_SIDES) if len(self.side_steps) > _MAX_SIDES else most_outputs
        while start < self.events:
            stop = min(start + min(most_events, MAX_EVENTS), self.events)
            if done + most_outputs <= len(self.output_events):
                stop = min(stop, int(self.output_events[done + most_outputs - 1]) + 1)
            segment = self.segment(start, stop)
            yield segment
            start, done = stop, done + segment.outputs


@dataclass(frozen=True, eq=False)
class Segment:
    """Consecutive events. Each array has one entry for each."""

    grid: Grid
    steps: np.ndarray
    fractions: np.ndarray  # how much of its step the event covers
    kept: np.ndarray  # whether the solve goes on from its result
    slots: np.ndarray  # which of the segment's outputs it gives, or -1
    starts: np.ndarray
    lengths: np.ndarray
    ends: np.ndarray

    @classmethod
    def between(cls, grid: Grid, start: int, stop: int) -> Segment:
        events = np.arange(start, stop)
        sides_before = np.searchsorted(grid.side_events, events)
        steps = grid.first + events - sides_before
        side = np.isin(events, grid.side_events[sides_before[0] : sides_before[-1] + 1])
        kept = ~side | (events == grid.events - 1)

        fractions = np.ones(len(events))
        fractions[side] = grid.fractions[sides_before[side]]
        starts = grid.origin + steps * grid.dt
        ends = grid.origin + (steps + 1) * grid.dt
        ends[side] = grid.side_times[sides_before[side]]

        low, high = np.searchsorted(grid.output_events, [start, stop])
        slots = np.full(len(events), -1)
        slots[grid.output_events[low:high] - start] = np.arange(high - low)
        return cls(grid, steps, fractions, kept, slots, starts, fractions * grid.dt, ends)

    def __len__(self) -> int:
        return len(self.steps)

    def part(self, start: int, stop: int) -> Segment:
        """Some of its events. A proper part numbers its outputs in the order of their events."""
        if stop - start == len(self):
            return self
        gives_output = self.slots[start:stop] >= 0
        slots = np.where(gives_output, np.cumsum(gives_output) - 1, -1)
        steps, fractions, kept, *times = (
            x[start:stop] for x in (self.steps, self.fractions, self.kept, self.starts, self.lengths, self.ends)
        )
        return Segment(self.grid, steps, fractions, kept, slots, *times)

    @functools.cached_property
    def outputs(self) -> int:
        return int((self.slots >= 0).sum())

    @functools.cached_property
    def clock(self) -> np.ndarray:
        """(events, 4), with the columns of `CLOCK`."""
        columns = {"t": self.starts, "dt": self.lengths, "sqrt_dt": np.sqrt(self.lengths), "t1": self.ends}
        return np.stack([columns[name] for name in CLOCK], 1)

    @functools.cached_property
    def bounds(self) -> np.ndarray:
        """The events' starts and their ends, kept inside the times that the user gave: (2, events)."""
        return np.clip([self.starts, self.ends], self.grid.times[0], self.grid.times[-1])

    @functools.cached_property
    def sides(self) -> np.ndarray:
        return np.flatnonzero(self.fractions < 1)

    @functools.cached_property
    def _tables(self) -> dict[tuple, Events]:
        return {}

    def events(self, dtype: torch.dtype, device: torch.device, all_given: bool = False, shift: int = 0) -> Events:
        """The kernels' table. The noise of side steps, or of all events, is given. Outputs start at row `shift`."""
        key = dtype, device, all_given, shift
        if key not in self._tables:
            side = self.fractions < 1
            given = np.arange(len(self)) if all_given else np.where(side, np.cumsum(side) - 1, -1)
            outputs = np.where(self.slots >= 0, self.slots + shift, -1)
            index = np.stack([self.steps + self.grid.counted, outputs, given, self.kept], 1)
            with torch.inference_mode(False):  # the table may serve a later solve that needs gradients
                tables = table(self.clock, dtype, device), table(index, torch.int64, device)
            self._tables[key] = Events(*tables, self.grid.stream)
        return self._tables[key]


@functools.lru_cache(8)
def _remembered(times: bytes, *args: float) -> Grid:
    return Grid(np.frombuffer(times), *args)  # type: ignore[arg-type]


def grid_for(ts: np.ndarray, dt: float, precision: float) -> Grid:
    """A training loop solves on one grid again and again, and for a small solve the tables are much of the cost."""
    return _remembered(ts.tobytes(), dt, precision) if len(ts) <= MAX_EVENTS else Grid(ts, dt, precision)
