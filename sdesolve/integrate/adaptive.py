"""Adaptive steps with one size for all members.

An attempt is three events: the whole step, as a side step, and then its halves. The size is held for a block of
attempts, or until one fails, so that a fused trajectory can try the whole block in one launch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..tiers import Tier
from ..tiers.step import State
from .control import Controller, step_end
from .grid import Grid, Segment

_BLOCK = 8


def _segment(grid: Grid, starts: np.ndarray, ends: np.ndarray, kept: np.ndarray, slots: np.ndarray) -> Segment:
    clock = np.array([starts, ends - starts, np.sqrt(ends - starts), ends]).T
    steps, fractions = np.zeros(len(starts), np.int64), np.ones(len(starts))
    return Segment(grid, steps, fractions, kept, clock, slots, int((slots >= 0).sum()))


def _attempts(tier: Tier, grid: Grid, bounds: np.ndarray, state: State) -> tuple[State, Tensor, Tensor]:
    """The state after some consecutive steps, and each one's result as a whole step and as two halves."""
    count, t, end = len(bounds) - 1, bounds[:-1], bounds[1:]
    middle, number = (t + end) / 2, np.arange(count)
    starts, ends, slots = (
        np.array(events).T.ravel()
        for events in ((t, t, middle), (end, middle, end), (number, np.full(count, -1), number + count))
    )
    segment = _segment(grid, starts, ends, np.tile([False, True, True], count), slots)
    state, outputs = tier.advance(state, segment, False, False)
    outputs = outputs if isinstance(outputs, Tensor) else torch.stack(list(outputs))
    return state, outputs[:count], outputs[count:]


def _accepted(
    tier: Callable[[], Tier], grid: Grid, controller: Controller, state: State
) -> Iterator[tuple[np.ndarray, bool, State]]:
    """Runs of accepted steps: their bounds, whether the last is an output, and the state there."""
    t, dt, first = grid.times[0], np.float64(max(grid.dt, controller.dt_min)), grid.times[0]
    for limit in grid.times[1:]:
        while t < limit:
            ends = step_end(t, dt, first, grid.times[-1] - first, limit)
            block = np.unique(np.minimum(t + (ends - t) * np.arange(_BLOCK + 1), limit) if ends < limit else [t, limit])
            # A step after a failed one is thrown away, which is only harmless if no gradient passes through it.
            stride = _BLOCK if tier().looks_ahead(state) else 1
            worst = 0.0
            for start in range(0, len(block) - 1, stride):
                bounds = block[start : start + stride + 1]
                following, coarse, fine = _attempts(tier(), grid, bounds, state)
                errors = controller.errors(state[0], coarse, fine).max(1, initial=0)
                good = np.append(controller.accepts(errors, np.minimum(np.diff(bounds), dt)), False).argmin()
                worst = max(worst, errors[: good + 1].max())
                if good:
                    t, state = bounds[good], following if good == len(errors) else (fine[good - 1],)
                    yield bounds[: good + 1], t == limit, state
                if good < len(errors):
                    break
            dt = controller.resized(worst, block[1] - block[0], dt)


def adaptive_steps(
    tier: Callable[[], Tier], grid: Grid, controller: Controller, state: State
) -> Iterator[tuple[float, State, Tensor | Sequence[Tensor]]]:
    """The time reached, the state there and the outputs on the way. `tier` is asked afresh for each attempt."""
    for bounds, output, reached in _accepted(tier, grid, controller, state):
        yield bounds[-1], reached, reached[: int(output)]


def in_low_memory(
    tier: Callable[[], Tier], grid: Grid, controller: Controller, state: State
) -> Iterator[tuple[float, State, Tensor | Sequence[Tensor]]]:
    """Find the steps without a graph, and then take them again in checkpointed stretches."""
    with torch.no_grad():
        runs = [run[:2] for run in _accepted(tier, grid, controller, state)]
    ends = np.concatenate([grid.times[:1], *(bounds[1:] for bounds, _ in runs)])
    times = np.r_[np.array([ends[:-1], (ends[:-1] + ends[1:]) / 2]).T.ravel(), ends[-1]]
    output = np.isin(times[1:], grid.times)
    stretch = math.isqrt(len(output)) + 1
    for start in range(0, len(output), stretch):
        marks, bounds = output[start : start + stretch], times[start : start + stretch + 1]
        slots = np.where(marks, np.cumsum(marks) - 1, -1)
        segment = _segment(grid, bounds[:-1], bounds[1:], np.ones_like(marks), slots)
        state, outputs = tier().advance(state, segment, False, True)
        yield bounds[-1], state, outputs
