"""The torch tier: the step function runs on tensors, as it is written."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from sdekernels import CLOCK, table

from ..equations.coefficients import matvec
from ..integrate.grid import Segment
from ..integrate.problem import Problem
from ..integrate.recompute import Recomputer
from ..integrate.sources import Source
from ..integrate.tier import State
from ..schemes.equation import Step
from .marked import MarkedSteps

Noise = Sequence[Tensor]
Caller = Callable[..., Sequence[Tensor]]
Stepper = Callable[[int, State, Caller], State]
"""Takes an event's row, the state, and the way to call the SDE's functions, and returns the event's result."""

NOISE_CHUNK = 1 << 18
"""Normals drawn in one call: enough to hide the call, and few enough to stay in the cache."""


def _remembering(call: Caller, y: Tensor) -> Caller:
    """`call`, for events that all start from y at one time. They share what they evaluate there."""
    results: dict[tuple[str, int], tuple[Tensor, Sequence[Tensor]]] = {}

    def remembered(name: str, t: Tensor, state: Tensor, *v: Tensor) -> Sequence[Tensor]:
        if state is not y or v:
            return call(name, t, state, *v)
        if (name, id(t)) not in results:
            results[name, id(t)] = t, call(name, t, y)  # holding t keeps its id unique
        return results[name, id(t)][1]

    return remembered


class TorchStep:
    """A `Tier` whose time loop is in Python."""

    def __init__(self, problem: Problem, source: Source) -> None:
        self.problem, self.source = problem, source
        self._recomputed = Recomputer(problem.sde.roots())

    def looks_ahead(self, state: State) -> bool:
        return False

    def most_events(self, stretch: int, low_memory: bool) -> int:
        return stretch if low_memory else 1024

    def advance(
        self, state: State, segment: Segment, initial: bool, low_memory: bool
    ) -> tuple[State, Sequence[Tensor]]:
        run = functools.partial(self._run, segment)
        results = self._recomputed(run, *state) if low_memory else run(*state)
        following, outputs = results[: len(state)], results[len(state) :]
        return following, (state[0], *outputs) if initial else outputs

    def _run(self, segment: Segment, *state: Tensor) -> tuple[Tensor, ...]:
        """The state after a segment, followed by its outputs."""
        step = self._stepper(segment)
        if self.problem.marked:
            step = MarkedSteps(self.problem, self.source.keys, segment, step, self._columns(segment))
        call = plain = self.problem.sde.call
        outputs = []
        for row, (output, kept) in enumerate(zip(segment.slots.tolist(), segment.kept.tolist(), strict=True)):
            if not kept and call is plain:
                call = _remembering(plain, state[0])  # type: ignore[assignment]
            result = step(row, state, call)
            if output >= 0:
                outputs.append(result[0])
            if kept:
                state, call = result, plain
        return *state, *outputs

    def _noise(self, segment: Segment, most: int = NOISE_CHUNK) -> Callable[[int], Noise]:
        """Each event's noise, which is drawn for several events at a time."""
        chunk = max(1, most // max(1, len(self.problem.y0) * sum(self.problem.widths)))

        @functools.lru_cache(1)
        def draw(number: int) -> list[tuple[Tensor, ...]]:
            with torch._C._DisableFuncTorch():  # the noise is a constant, and its kernel needs real memory
                parts = self.source.draw(segment, np.arange(number * chunk, min((number + 1) * chunk, len(segment))))
            return list(zip(*self.problem.shaped(parts), strict=True))

        return lambda row: draw(row // chunk)[row % chunk]

    def _columns(self, segment: Segment) -> Callable[[str], Sequence[Tensor]]:
        """A column of the clock as 0-d tensors. They are copies: the user's functions may write to them."""
        t0 = self.problem.t0

        @functools.cache
        def column(name: str) -> Sequence[Tensor]:
            times = list(table(segment.clock[:, CLOCK.index(name)], t0.dtype, t0.device).unbind())
            if name == "t":  # events that start together get one object, by which their calls are recognised
                for row in np.flatnonzero(~segment.kept[:-1]).tolist():
                    times[row + 1] = times[row]
            return times

        return column

    def _stepper(self, segment: Segment) -> Stepper:
        problem, noise = self.problem, self._noise(segment)
        starts, ends = map(self._columns(segment), ("t", "t1"))
        lengths, roots = segment.lengths.tolist(), np.sqrt(segment.lengths).tolist()
        equation = functools.lru_cache(2)(lambda call: problem.equation.on(call, matvec))

        def stepper(row: int, state: State, call: Caller) -> State:
            step = Step((starts[row], lengths[row], roots[row], ends[row]), problem.correlated(noise(row)))
            return problem.scheme.step(equation(call), step, *state)

        return stepper
