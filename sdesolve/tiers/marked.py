"""Puts stopping and jumps around a scheme's step: on tensors for the tiers that loop in Python, or as graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdekernels import MOST_JUMPS, Jump, Keys, Node, chances, concat, jump_streams, normals, slot, step_chances, table

from ..equations.coefficients import matvec
from ..integrate.grid import Segment
from ..integrate.problem import Problem
from ..integrate.tier import State
from ..noise.seeds import noise_place
from ..schemes.equation import Equation, Step
from ..schemes.marks import Chances, Marks, close_step, jump

_CHANCES_AT_ONCE = 1 << 17
_STEPS_BETWEEN_LOOKS = 16
"""How often a loop in Python looks whether every member has stopped."""


def marked_graphs(sde: Equation, s: Step, y0: Node, y1: Node) -> tuple[Node, Jump | None, Node | None]:
    """For a step from y0 to y1: the graph of the state with its marks, the jump, and whether a member is running."""

    def call(name: str, *arguments: Node) -> Sequence[Node]:
        results = sde.call(name, *arguments)
        return [results[0][0]] if name in ("stop", "rate") else results  # they come broadcast to the state

    dtype, size, narrowed = y0.dtype, y0.width, sde.on(call, sde.matvec)
    marks = Marks(*(slot("state", size + k, dtype) for k in range(len(Marks._fields))))
    u = Chances(slot("chances", 0, dtype), slot("chances", 1, dtype))
    kept = slot("kept", 0, "bool")
    y, following = close_step(narrowed, s, y0, y1, marks, u, kept)
    one_jump = None
    if sde.jumps:
        landed, after = jump(narrowed, s, y0, marks, slot("sizes", 0, dtype, size), u, kept)
        one_jump = Jump(concat([landed, *after]), marks.pending, size)
    return concat([y, *following]), one_jump, marks.running if sde.stops else None


class MarkedSteps:
    """Takes the events of one segment. `step(row, (y,), call)` is the scheme's own, and `times(name)` the clock."""

    def __init__(
        self,
        problem: Problem,
        keys: Keys,
        segment: Segment,
        step: Callable[..., State],
        times: Callable[[str], Sequence[Tensor]],
    ) -> None:
        self.problem, self.keys, self.segment, self._step, self._times = problem, keys, segment, step, times
        self._backend, self._place = noise_place(problem.y0.device, problem.backend)
        self._steps = table(segment.steps + segment.grid.counted, torch.int64, self._place)
        self._kept = torch.from_numpy(segment.kept)
        self._chunk = max(1, _CHANCES_AT_ONCE // max(1, len(problem.y0)))
        self._drawn = -1, self._kept  # the chunk of chances at hand, by its number
        self._all_stopped = False

    def __call__(self, row: int, state: State, call: Callable[..., Any]) -> State:
        y0, marks = state[0], Marks(*state[1:])
        sde = self.problem.equation.on(call, matvec)
        if sde.stops and row % _STEPS_BETWEEN_LOOKS == 0:
            self._all_stopped = not marks.running.any()
        if self._all_stopped:
            return state
        (y1,) = self._step(row, (y0,), call)
        dt, kept = float(self.segment.lengths[row]), self._kept[row]
        s = Step((self._times("t")[row], dt, dt**0.5, self._times("t1")[row]), [0.0])
        y, marks = close_step(sde, s, y0, y1, marks, self._step_chances(row), kept)
        for number in range(MOST_JUMPS if sde.jumps else 0):
            if not marks.pending.any():
                break
            y, marks = jump(sde, s, y, marks, *self._jump_noise(row, number), kept)
        return y, *marks

    def _draw(self, kernel: Callable[..., Tensor], rows: slice, stream: int, *size: int) -> Tensor:
        y0, stream = self.problem.y0, self.segment.grid.stream + stream
        with torch._C._DisableFuncTorch():  # the noise is a constant, and its kernel needs real memory
            return kernel(self._backend, self.keys, self._steps[rows], stream, len(y0), *size, y0.dtype).to(y0.device)

    def _per_member(self, drawn: Tensor) -> Chances:
        return Chances(*drawn.T.view(2, len(drawn), *[1] * (self.problem.y0.dim() - 1)))

    def _step_chances(self, row: int) -> Chances:
        number, within = divmod(row, self._chunk)
        if self._drawn[0] != number:
            rows = slice(number * self._chunk, (number + 1) * self._chunk)
            self._drawn = number, self._draw(chances, rows, step_chances(self.problem.widths[0]))
        return self._per_member(self._drawn[1][within])

    def _jump_noise(self, row: int, number: int) -> tuple[Tensor, Chances]:
        shape = self.problem.y0.shape
        size, rows = shape[1:].numel(), slice(row, row + 1)
        of_sizes, of_chances = jump_streams(number, size)
        z = self._draw(normals, rows, of_sizes, size).view(shape)
        return z, self._per_member(self._draw(chances, rows, of_chances)[0])
