"""The fused step as a CUDA graph. The event's row is an input, so each replay has its own time and noise."""

from __future__ import annotations

from torch import Tensor

from sdekernels import CLOCK, Events

from ...integrate.grid import Segment
from ...integrate.problem import Problem
from ...integrate.sources import Source
from ...integrate.tier import State
from ..step import FusedStep
from ..torch import Caller, Stepper
from .capture import Replay, can_capture

_FEW_STEPS = 16
"""A shorter solve does not repay the two steps' worth of Python that a capture adds."""

_LARGE_STATE = 1 << 23
"""From this many numbers the GPU is the bottleneck, and a replay would only add copies."""


def allows_graphs(problem: Problem) -> bool:
    """Adaptive steps, stopping and jumps read the device between steps."""
    return not problem.request.adaptive and not problem.marked and can_capture(problem.y0.device)


def repays_replay(problem: Problem, steps: int) -> bool:
    return steps >= _FEW_STEPS and problem.y0.numel() < _LARGE_STATE and allows_graphs(problem)


class ReplayedStep(FusedStep):
    """Events that draw their own noise have one graph, and those that are given it have another."""

    def __init__(self, problem: Problem, source: Source, backend: str, gives_way: bool, steps: int) -> None:
        super().__init__(problem, source, backend, gives_way)
        self._left = steps
        self._replays = {drawn: Replay(problem.sde.roots(), problem.y0.device) for drawn in (False, True)}

    def _stepper(self, segment: Segment) -> Stepper:
        y0, noise = self.problem.y0, self._given_noise(segment)
        events, plain = segment.events(y0.dtype, y0.device), super()._stepper(segment)
        times = segment.events(self.problem.t0.dtype, y0.device).clock
        count = self.problem.scheme.states
        for replay in self._replays.values():
            replay.confirm()

        def whole(*inputs: Tensor) -> State:
            *values, clock, index, time = inputs
            place = self._place(Events(clock, index, events.stream))
            columns = dict(zip(CLOCK, time.clone().unbind(), strict=True))
            state, given = tuple(values[:count]), values[count:]
            return self._step(place, 0, columns.__getitem__, state, given, self.problem.sde.call)

        def step(row: int, state: State, call: Caller) -> State:
            self._left -= 1
            replay = self._replays[self._draws and segment.fractions[row] == 1]
            if replay.refused or state[0].requires_grad:
                return plain(row, state, call)
            inputs = *state, *noise(row), events.clock[row : row + 1], events.index[row : row + 1], times[row]
            return replay(whole, inputs, self._left)

        return step
