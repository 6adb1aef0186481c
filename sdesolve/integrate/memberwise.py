"""Solves in which each member has its own time. They run on the torch tier, and f and g get t as (members, 1, ...).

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

from sdekernels import normals

from ..equations.coefficients import matvec
from ..noise.seeds import BACKWARDS, SIDE, make_keys
from ..schemes.equation import Step
from .control import Controller, step_end
from .grid import snap_tolerance
from .problem import Problem
from .recompute import Recomputer
from .sources import Counter, Given, Source, own_seeds
from .tier import State

Noise = Callable[[np.ndarray, np.ndarray, int, int], Sequence[Tensor]]
"""Unit-variance noise, (1, members, width), from the intervals' starts and ends, the output and the step's number."""

Move = tuple[np.ndarray, np.ndarray, int, int]


def _from_counter(source: Counter, seeds: np.ndarray, sign: int) -> Noise:
    """Each interval between outputs has its own stream."""
    keys = make_keys(seeds, 1, 0, source.place)

    def noise(t: np.ndarray, end: np.ndarray, output: int, step: int) -> Sequence[Tensor]:
        steps = torch.tensor([step], device=source.place)
        stream = SIDE * output + (BACKWARDS if sign < 0 else 0)
        widths = enumerate(source.widths)
        return [normals(source.backend, keys, steps, stream + k, len(t), m, source.dtype) for k, m in widths]

    return noise


def _from_path(source: Given, sign: int) -> Noise:
    return lambda t, end, *_: source.between(t[None], end[None], sign)


def _from_tree(source: Given, times: np.ndarray) -> Noise:
    """Each member's whole solve is the tree's [0, 1]."""
    first, span = times[0], times[-1] - times[0]

    def noise(t: np.ndarray, end: np.ndarray, *_: int) -> Sequence[Tensor]:
        parts = source.between(((t - first) / span)[None], ((end - first) / span)[None], 1)
        return [*parts[:2], *(area * area.new_tensor(span)[:, None] for area in parts[2:])]

    return noise


class Memberwise:
    """`times` is (outputs, members), and rises."""

    def __init__(self, problem: Problem, source: Source) -> None:
        self.problem = problem
        outputs, members = len(problem.ts), len(problem.y0)
        self.times = np.broadcast_to(problem.sign * problem.ts.reshape(outputs, -1), (outputs, members))
        if isinstance(source, Counter):
            self.noise = _from_counter(source, own_seeds(problem), problem.sign)
        elif problem.request.bm is None:
            self.noise = _from_tree(source, self.times)
        else:
            self.noise = _from_path(source, problem.sign)
        self._equation = problem.equation.on(problem.sde.call, matvec)
        self._dt: np.ndarray = np.full(members, problem.request.dt)

    def _column(self, values: np.ndarray, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """One value for each member, in a shape that broadcasts against `like`."""
        column = torch.tensor(values, dtype=dtype or like.dtype.to_real(), device=like.device)
        return column.view(-1, *[1] * (like.dim() - 1))

    def _where(self, chosen: np.ndarray, new: State, old: State) -> State:
        return tuple(torch.where(self._column(chosen, a, torch.bool), a, b) for a, b in zip(new, old, strict=True))

    def _step(self, state: State, move: Move) -> State:
        problem, y = self.problem, state[0]
        t, end = move[:2]
        dt = np.where(end > t, end - t, 1e-12)  # a step that is thrown away must still be finite, for the gradient
        parts = problem.correlated([part[0] for part in problem.shaped(self.noise(*move))])
        start, finish = (self._column(x, y, problem.t0.dtype) for x in (t, end))
        clock = start, self._column(dt, y), self._column(np.sqrt(dt), y), finish
        step = Step(clock, parts, self._column(np.sqrt(dt), parts[0]))
        return self._where(end > t, problem.scheme.step(self._equation, step, *state), state)

    def _steps(self, moves: Sequence[Move], *state: Tensor) -> State:
        return functools.reduce(self._step, moves, state)

    def _fixed(self, output: int) -> tuple[int, Iterator[Move]]:
        """Steps of dt from the last output, and a shorter one to land on the next."""
        start, limit = self.times[output - 1 : output + 1]
        dt = self.problem.request.dt
        counts = np.maximum(np.ceil((limit - start - snap_tolerance(limit, start, dt, self.problem.precision)) / dt), 1)
        most = int(counts.max())
        bounds = (np.where(n < counts, start + n * dt, limit) for n in range(most + 1))
        return most, ((t, end, output, n) for n, (t, end) in enumerate(itertools.pairwise(bounds)))

    def _adaptive(self, output: int, state: State, controller: Controller) -> tuple[State, list[Move]]:
        t, limit = self.times[output - 1 : output + 1]
        moves: list[Move] = []
        self._dt = np.maximum(self._dt, controller.dt_min)
        while (t < limit).any():
            end: np.ndarray = step_end(t, self._dt, self.times[0], self.times[-1], limit)
            middle = (t + end) / 2
            with torch.no_grad():
                coarse = self._step(state, (t, end, output, 0))
                fine = self._steps([(t, middle, output, 0), (middle, end, output, 0)], *state)
            errors = controller.errors(state[0], coarse[0][None], fine[0][None])[0] * (t < limit)
            accepted = controller.accepts(errors, np.minimum(end - t, self._dt))
            self._dt = np.where(t < limit, controller.resized(errors, end - t, self._dt), self._dt)
            middle = np.where(accepted, middle, t)
            end = np.where(accepted, end, t)
            if torch.is_grad_enabled():
                moves += [(t, middle, output, 0), (middle, end, output, 0)]
            t, state = end, self._where(accepted, fine, state)
        return state, moves

    def outputs(self, state: State, controller: Controller | None, low_memory: bool) -> Iterator[State]:
        """The state at each output after the first. Under autograd, only accepted adaptive steps join the graph."""
        recomputed = Recomputer(self.problem.sde.roots())
        for output in range(1, len(self.times)):
            if controller is None:
                count, moves = self._fixed(output)
            else:
                reached, accepted = self._adaptive(output, state, controller)
                count, moves = len(accepted), iter(accepted)
                if not accepted:
                    state = reached
            while stretch := list(itertools.islice(moves, math.isqrt(count) + 1)):
                run = functools.partial(self._steps, stretch)
                state = recomputed(run, *state) if low_memory else run(*state)
            yield state
