"""Adaptive steps with one size for all members. Each attempt is three events, on whichever tier was chosen."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..grid import Grid, Segment
from ..tiers import Tier
from ..tiers.stepwise import State
from .control import Controller, step_end

_ORDINALS, _SLOTS = np.array([1, 0, 0]), np.array([0, -1, 1])  # the whole step, as a side step, and then its halves


def _segment(grid: Grid, starts: np.ndarray, ends: np.ndarray, ordinals: np.ndarray, slots: np.ndarray) -> Segment:
    clock = np.array([starts, ends - starts, np.sqrt(ends - starts), ends]).T
    return Segment(grid, np.zeros(len(starts), np.int64), ordinals, clock, slots, int((slots >= 0).sum()))


def accepted_steps(
    tier: Callable[[], Tier], grid: Grid, controller: Controller, state: State
) -> Iterator[tuple[float, float, bool, State]]:
    """Each accepted step's middle and end, whether the end is an output, and the state there."""
    t, dt, span = grid.times[0], np.float64(max(grid.dt, controller.dt_min)), grid.times[-1] - grid.times[0]
    for limit in grid.times[1:]:
        while t < limit:
            end = step_end(t, dt, grid.times[0], span, limit)[()]
            middle = (t + end) / 2
            segment = _segment(grid, np.array([t, t, middle]), np.array([end, middle, end]), _ORDINALS, _SLOTS)
            following, (coarse, fine) = tier().advance(state, segment, False, False)
            accepted, dt = controller.judge(controller.errors(state[0], coarse, fine).max(initial=0), end - t, dt)
            if accepted:
                t, state = end, following
                yield middle, end, end == limit, state


def in_low_memory(
    tier: Tier, grid: Grid, controller: Controller, state: State
) -> Iterator[tuple[float, State, Tensor | Sequence[Tensor]]]:
    """Find the steps without a graph, and then take them again in checkpointed stretches."""
    with torch.no_grad():
        found = np.array([step[:3] for step in accepted_steps(lambda: tier, grid, controller, state)]).reshape(-1, 3)
    times = np.r_[grid.times[0], found[:, :2].ravel()]
    output = np.stack([0 * found[:, 2], found[:, 2]], 1).ravel() > 0
    stretch = math.isqrt(len(output)) + 1
    for start in range(0, len(output), stretch):
        marks, bounds = output[start : start + stretch], times[start : start + stretch + 1]
        slots = np.where(marks, np.cumsum(marks) - 1, -1)
        state, outputs = tier.advance(state, _segment(grid, bounds[:-1], bounds[1:], 0 * slots, slots), False, True)
        yield bounds[-1], state, outputs
