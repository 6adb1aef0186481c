"""Solves in which each member has its own time. They run on the torch tier, and f and g get t of shape (members,).

All members step together from one output to the next, and those that have arrived wait. Nothing that a member does
depends on the others.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..coefficients import matvec
from ..grid import snap_tolerance
from ..problem import Problem
from ..schemes.equation import Equation, Step
from ..tiers.stepwise import State
from .control import Controller, step_end

Noise = Callable[[np.ndarray, np.ndarray, int, int], Sequence[Tensor]]
"""Unit-variance noise, (1, members, width), from the intervals' starts and ends, the output and the step's number."""

Move = tuple[np.ndarray, np.ndarray, int, int]


class Memberwise:
    """`times` is (outputs, members), and rises."""

    def __init__(self, problem: Problem, times: np.ndarray, precision: float, noise: Noise) -> None:
        self.problem, self.times, self.precision, self.noise = problem, times, precision, noise
        functions = problem.sde.functions
        self.equation = Equation(problem.form, lambda name, t, *args: functions[name](t.flatten(), *args), matvec)

    def _column(self, values: np.ndarray, like: Tensor) -> Tensor:
        dtype = torch.bool if values.dtype == bool else self.problem.t0.dtype
        return torch.tensor(values, dtype=dtype, device=like.device).view(-1, *[1] * (like.dim() - 1))

    def _where(self, chosen: np.ndarray, new: State, old: State) -> State:
        return tuple(torch.where(self._column(chosen, a), a, b) for a, b in zip(new, old, strict=True))

    def _step(self, state: State, move: Move) -> State:
        t, end = move[:2]
        dt = np.where(end > t, end - t, 1e-12)  # a step that is thrown away must still be finite, for the gradient
        normals = [part[0] for part in self.problem.shaped(self.noise(*move))]
        clock = [self._column(x, state[0]) for x in (t, dt, np.sqrt(dt), end)]
        step = Step(clock, normals, self._column(np.sqrt(dt), normals[0]))
        return self._where(end > t, self.problem.scheme.step(self.equation, step, *state), state)

    def _steps(self, moves: Sequence[Move], *state: Tensor) -> State:
        return functools.reduce(self._step, moves, state)

    def _fixed(self, output: int) -> tuple[int, Iterator[Move]]:
        """Steps of dt from the last output, and a shorter one to land on the next."""
        start, limit, dt = self.times[output - 1], self.times[output], self.problem.dt
        counts = np.maximum(np.ceil((limit - start - snap_tolerance(limit, start, dt, self.precision)) / dt), 1)
        most = int(counts.max())
        bounds = (np.where(n < counts, start + n * dt, limit) for n in range(most + 1))
        return most, ((t, end, output, n) for n, (t, end) in enumerate(itertools.pairwise(bounds)))

    def _adaptive(self, output: int, state: State, controller: Controller) -> tuple[State, list[Move]]:
        t, limit, first = self.times[output - 1], self.times[output], self.times[0]
        moves: list[Move] = []
        while (t < limit).any():
            end = step_end(t, self._dt, first, self.times[-1] - first, limit)
            middle = (t + end) / 2
            with torch.no_grad():
                coarse = self._step(state, (t, end, output, 0))
                fine = self._steps([(t, middle, output, 0), (middle, end, output, 0)], *state)
            accepted, dt = controller.judge(controller.errors(state[0], coarse[0], fine[0]), end - t, self._dt)
            self._dt = np.where(t < limit, dt, self._dt)
            middle, end = np.where(accepted, middle, t), np.where(accepted, end, t)
            moves += [(t, middle, output, 0), (middle, end, output, 0)] * torch.is_grad_enabled()
            t, state = end, self._where(accepted, fine, state)
        return state, moves

    def outputs(self, state: State, controller: Controller | None, low_memory: bool) -> Iterator[State]:
        """The state at each output after the first. Under autograd, only accepted adaptive steps join the graph."""
        self._dt = np.full(self.times.shape[1], max(self.problem.dt, controller.dt_min if controller else 0))
        for output in range(1, len(self.times)):
            if controller is None:
                count, moves = self._fixed(output)
            else:
                reached, accepted = self._adaptive(output, state, controller)
                count, moves, state = len(accepted), iter(accepted), state if accepted else reached
            while stretch := list(itertools.islice(moves, math.isqrt(count) + 1)):
                run = functools.partial(self._steps, stretch)
                state = checkpoint(run, *state, use_reentrant=False) if low_memory else run(*state)
            yield state
