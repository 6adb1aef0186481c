"""Reads the members' marks after each segment: who stopped and when, and whose jump rate was wrong."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from sdekernels import table

from ..schemes import marks as marking
from ..schemes.marks import Marks
from .bias import BiasGuard
from .grid import Segment
from .problem import Problem
from .tier import Advance, Outputs, State

Advancer = Callable[[State, Segment, bool], tuple[State, Outputs]]
"""A tier's `advance`, without its last argument."""

_FAULTS = {
    marking.NEGATIVE_RATE: "was negative. If the state can overshoot, clamp the rate at 0",
    marking.NAN_RATE: "was NaN at a finite state",
    marking.TOO_MANY_JUMPS: f"gave more than {marking.MOST_EXPECTED_JUMPS:,} jumps in one step. Take a smaller dt",
}


def marked_advances(
    problem: Problem, advance: Advancer, state: State, segments: Iterator[Segment], initial: bool, most_outputs: int
) -> Iterator[Advance]:
    """A solve with stopping or jumps. Once every member has stopped, the outputs that are left take no steps."""
    grid, guard, stops = problem.grid, BiasGuard(problem.request), problem.equation.stops
    when = torch.full((len(problem.y0),), math.inf, dtype=problem.t0.dtype, device=problem.y0.device)
    left = len(grid.times) - 1
    for segment in segments:
        state, outputs = advance(state, segment, initial)
        if problem.equation.jumps:
            _check_rates(problem, Marks(*state[1:]), segment)
        if stops:
            state, when = _noted(state, when, segment)
        witness = Marks(*state[1:]).witness
        if stops and len(segment.sides) and segment.outputs:
            outputs, witness = _with_stopped_states(advance, state, when, segment, outputs)
        guard.watch(witness)
        initial, left = False, left - segment.outputs
        yield Advance(segment.ends[-1], state, guard.guarded(outputs), guard.guarded(when))
        if stops and left and when.isfinite().all():
            break
    for count in np.diff([*range(0, left, most_outputs), left]).tolist():
        outputs = state[0].repeat(count, *[1] * state[0].dim())
        left -= count
        yield Advance(grid.times[-1 - left], state, guard.guarded(outputs), guard.guarded(when))


def stopped_at_start(problem: Problem) -> Tensor:
    """`when`, for a solve that takes no step."""
    (c,) = problem.sde.call("stop", problem.t0, problem.y0)
    return torch.where(c.reshape(-1) <= 0, problem.t0, math.inf).expand(len(problem.y0))


def _check_rates(problem: Problem, marks: Marks, segment: Segment) -> None:
    faults = marks.fault.flatten()
    if faults.any():
        fault = int(faults.min())
        members = problem.request.listed(faults == fault)
        raise ValueError(f"In {members}, before t={segment.ends[-1] * problem.sign:g}, the jump rate {_FAULTS[fault]}.")


def _noted(state: State, when: Tensor, segment: Segment) -> tuple[State, Tensor]:
    """Adds the times of those who stopped in a segment. The count of steps starts afresh, so that it stays exact."""
    marks = Marks(*state[1:])
    steps, kept = marks.steps.flatten(), segment.kept
    if kept.any():
        clock = table(np.stack([segment.starts[kept], segment.lengths[kept]]), when.dtype, when.device)
        whole = steps.detach().nan_to_num().long().clamp_(0, clock.shape[1] - 1)
        starts, lengths = clock[:, whole]
        just_stopped = (marks.stopped.flatten() > 0) & when.isinf()
        when = torch.where(just_stopped, starts + (steps - whole) * lengths, when)
    return (state[0], *marks._replace(steps=torch.zeros_like(marks.steps))), when


def _with_stopped_states(
    advance: Advancer, state: State, when: Tensor, segment: Segment, outputs: Outputs
) -> tuple[Tensor, Tensor]:
    """A side step stops nobody. Those whom its whole step stops before it get their stopped state as its output.

    Also returns the witness of that whole step, which is taken ahead of its turn if the segment ends before it.
    """
    if not segment.kept[-1]:
        whole = segment.grid.whole_step(int(segment.steps[-1]))
        state, when = _noted(advance(state, whole, False)[0], when, whole)
    outputs = outputs if isinstance(outputs, Tensor) else torch.stack(list(outputs))
    times = np.r_[[-math.inf] * (len(outputs) - segment.outputs), segment.ends[segment.slots >= 0]]
    stopped = when <= table(times, when.dtype, when.device)[:, None]
    stopped = stopped.view(*stopped.shape, *[1] * (outputs.dim() - 2))
    return torch.where(stopped, state[0], outputs), Marks(*state[1:]).witness
