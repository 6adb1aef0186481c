"""Adaptive steps with one size for all members.

An attempt is three events: the whole step, as a side step, and then its halves. The size is held for a block of
attempts, or until one fails, so that a fused trajectory can try the whole block in one launch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from .control import Controller, landing, step_end
from .grid import Grid, Segment
from .tier import Advance, State, Tier

_BLOCK = 8


def _segment(grid: Grid, starts: np.ndarray, ends: np.ndarray, kept: np.ndarray, slots: np.ndarray) -> Segment:
    lengths = np.maximum(ends - starts, 1e-30)  # half a step between outputs that float64 only just tells apart
    return Segment(grid, np.zeros(len(starts), np.int64), np.ones(len(starts)), kept, slots, starts, lengths, ends)


def _in_turn(*columns: np.ndarray) -> np.ndarray:
    """The first entry of each, then the second of each, and so on."""
    return np.stack(columns, 1).ravel()


def _attempts(tier: Tier, grid: Grid, bounds: np.ndarray, state: State) -> tuple[State, Tensor, Tensor]:
    """The state after some consecutive steps, and each one's result as a whole step and as two halves."""
    t, end = bounds[:-1], bounds[1:]
    middle = (t + end) / 2
    count = len(t)
    slots = _in_turn(np.arange(count), np.full(count, -1), np.arange(count) + count)
    kept = np.tile([False, True, True], count)
    segment = _segment(grid, _in_turn(t, t, middle), _in_turn(end, middle, end), kept, slots)
    state, outputs = tier.advance(state, segment, False, False)
    outputs = outputs if isinstance(outputs, Tensor) else torch.stack(list(outputs))
    return state, outputs[:count], outputs[count:]


def _accepted(
    tier: Callable[[], Tier], grid: Grid, controller: Controller, state: State
) -> Iterator[tuple[np.ndarray, bool, State]]:
    """Runs of accepted steps: their bounds, whether the last is an output, and the state there."""
    first, last = grid.times[[0, -1]]
    t, dt = first, np.float64(max(grid.dt, controller.dt_min))
    for limit in grid.times[1:]:
        while t < limit:
            size = step_end(t, dt, first, last, limit) - t
            block = np.unique([t, *landing(t + size * np.arange(1, _BLOCK + 1), first, last, limit)])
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
                    t = bounds[good]
                    state = following if good == len(errors) else (fine[good - 1],)
                    yield bounds[: good + 1], t == limit, state
                if good < len(errors):
                    break
            dt = controller.resized(worst, block[1] - block[0], dt)


def adaptive_steps(tier: Callable[[], Tier], grid: Grid, controller: Controller, state: State) -> Iterator[Advance]:
    """`tier` is asked afresh for each attempt."""
    for bounds, output, reached in _accepted(tier, grid, controller, state):
        yield Advance(bounds[-1], reached, reached[:1] if output else ())


def in_low_memory(tier: Callable[[], Tier], grid: Grid, controller: Controller, state: State) -> Iterator[Advance]:
    """Find the steps without a graph, and then take them again in checkpointed stretches."""
    with torch.no_grad():
        runs = [run[:2] for run in _accepted(tier, grid, controller, state)]
    ends = np.concatenate([grid.times[:1], *(bounds[1:] for bounds, _ in runs)])
    times = np.append(_in_turn(ends[:-1], (ends[:-1] + ends[1:]) / 2), ends[-1])
    output = _in_turn(np.zeros(len(ends) - 1, bool), np.isin(ends[1:], grid.times))
    stretch = math.isqrt(len(output)) + 1
    for start in range(0, len(output), stretch):
        marks, bounds = output[start : start + stretch], times[start : start + stretch + 1]
        slots = np.where(marks, np.cumsum(marks) - 1, -1)
        segment = _segment(grid, bounds[:-1], bounds[1:], np.ones_like(marks), slots)
        state, outputs = tier().advance(state, segment, False, True)
        yield Advance(bounds[-1], state, outputs)
