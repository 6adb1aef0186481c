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

from sdekernels import Events, table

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
        self.stream = BACKWARDS * (self.sign < 0)
        self.times = times = ts * self.sign
        self.dt, self.first, self.counted = dt, first, counted
        self.origin = origin = float(times[0]) if origin is None else origin
        if counted + (times[-1] - origin) / dt >= COUNTER_LIMIT:
            raise ValueError(f"A solve may take 2^32 steps, but dt={dt} needs {(times[-1] - origin) / dt:.3g}.")
        if origin + dt == origin or times[-1] + dt == times[-1]:
            raise ValueError(f"dt={dt} is too small to advance a time of {np.abs(ts).max()} in float64.")
        position = (times[1:] - origin) / dt
        tolerance = snap_tolerance(times[1:], origin, dt, precision)
        gaps = np.diff(times, append=np.inf)
        nearest = np.rint(position)
        on_grid = (np.abs(position - nearest) * dt <= tolerance) & (np.minimum(gaps[:-1], gaps[1:]) > 2 * tolerance)
        on_grid &= nearest > first
        steps = np.maximum(np.where(on_grid, nearest, np.ceil(position)).astype(np.int64) - 1, first)
        self.last = int(steps[-1]) + 1 if len(steps) else first
        self.ends_on_grid = bool(on_grid[-1:].all())
        side = ~on_grid
        self.side_steps, self.side_times = steps[side], times[1:][side]
        self.fractions = np.clip((self.side_times - (origin + self.side_steps * dt)) / dt, 1e-30, 1)
        # Within a step its side steps come first. `output_events[i]` is the event that gives output i + 1.
        self.output_events = steps - first + np.cumsum(side) - side
        self.side_events = self.output_events[side]
        self.events = self.last - first + len(self.side_steps) - (not self.ends_on_grid)
        self.segment = functools.lru_cache(1)(functools.partial(Segment.between, self))

    @property
    def stretch(self) -> int:
        """Events between checkpoints: the root of their number, which takes the least memory."""
        return math.isqrt(max(self.events - 1, 0)) + 1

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
    """Consecutive events."""

    grid: Grid
    steps: np.ndarray
    fractions: np.ndarray  # how much of its step each event covers
    kept: np.ndarray  # whether the solve goes on from its result
    clock: np.ndarray
    slots: np.ndarray  # which of the segment's outputs each event gives, or -1
    outputs: int

    @classmethod
    def between(cls, grid: Grid, start: int, stop: int) -> Segment:
        events = np.arange(start, stop)
        sides_before = np.searchsorted(grid.side_events, events)
        steps = grid.first + events - sides_before
        side = np.isin(events, grid.side_events[sides_before[0] : sides_before[-1] + 1])
        fractions, kept = np.ones(len(events)), ~side | (events == grid.events - 1)
        fractions[side] = grid.fractions[sides_before[side]]
        t, dt, t1 = grid.origin + steps * grid.dt, fractions * grid.dt, grid.origin + (steps + 1) * grid.dt
        t1[side] = grid.side_times[sides_before[side]]
        low, high = np.searchsorted(grid.output_events, [start, stop])
        slots = np.full(len(events), -1)
        slots[grid.output_events[low:high] - start] = np.arange(high - low)
        return cls(grid, steps, fractions, kept, np.stack([t, dt, np.sqrt(dt), t1], 1), slots, int(high - low))

    def __len__(self) -> int:
        return len(self.steps)

    @functools.cached_property
    def bounds(self) -> np.ndarray:
        """Each event's interval, kept inside the times that the user gave."""
        return np.clip(self.clock[:, ::3], self.grid.times[0], self.grid.times[-1])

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
            outputs = self.slots + shift * (self.slots >= 0)
            index = np.stack([self.steps + self.grid.counted, outputs, given, self.kept], 1)
            with torch.inference_mode(False):  # the table may serve a later solve that needs gradients
                tables = table(np.ascontiguousarray(self.clock), dtype, device), table(index, torch.int64, device)
            self._tables[key] = Events(*tables, self.grid.stream)
        return self._tables[key]


@functools.lru_cache(8)
def _remembered(times: bytes, *args: float) -> Grid:
    return Grid(np.frombuffer(times), *args)  # type: ignore[arg-type]


def grid_for(ts: np.ndarray, dt: float, precision: float) -> Grid:
    """A training loop solves on one grid again and again, and for a small solve the tables are much of the cost."""
    return _remembered(ts.tobytes(), dt, precision) if len(ts) <= MAX_EVENTS else Grid(ts, dt, precision)
