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
from torch.utils.checkpoint import checkpoint

from sdekernels import normals

from ..noise.seeds import BACKWARDS, SIDE, make_keys
from ..schemes.equation import Step
from ..tiers.step import State
from .control import Controller, step_end
from .grid import snap_tolerance
from .problem import Problem
from .sources import Counter, Given

Noise = Callable[[np.ndarray, np.ndarray, int, int], Sequence[Tensor]]
"""Unit-variance noise, (1, members, width), from the intervals' starts and ends, the output and the step's number."""

Move = tuple[np.ndarray, np.ndarray, int, int]


def from_counter(source: Counter, seeds: np.ndarray, sign: int) -> Noise:
    """Each interval between outputs has its own stream."""
    keys = make_keys(seeds, 1, 0, source.place)

    def noise(t: np.ndarray, end: np.ndarray, output: int, step: int) -> Sequence[Tensor]:
        steps, stream = torch.tensor([step], device=source.place), SIDE * output + BACKWARDS * (sign < 0)
        widths = enumerate(source.widths)
        return [normals(source.backend, keys, steps, stream + k, len(t), m, source.dtype) for k, m in widths]

    return noise


def from_path(source: Given, sign: int) -> Noise:
    return lambda t, end, *_: source.between(t[None], end[None], sign)


def from_tree(source: Given, times: np.ndarray) -> Noise:
    """Each member's whole solve is the tree's [0, 1]."""
    first, span = times[0], times[-1] - times[0]

    def noise(t: np.ndarray, end: np.ndarray, *_: int) -> Sequence[Tensor]:
        parts = source.between(((t - first) / span)[None], ((end - first) / span)[None], 1)
        return [*parts[:2], *(area * area.new_tensor(span)[:, None] for area in parts[2:])]

    return noise


class Memberwise:
    """`times` is (outputs, members), and rises."""

    def __init__(self, problem: Problem, times: np.ndarray, precision: float, noise: Noise) -> None:
        self.problem, self.times, self.precision, self.noise = problem, times, precision, noise
        self._dt: np.ndarray = np.full(times.shape[1], problem.dt)

    def _column(self, values: np.ndarray, like: Tensor) -> Tensor:
        dtype = torch.bool if values.dtype == bool else self.problem.t0.dtype
        return torch.tensor(values, dtype=dtype, device=like.device).view(-1, *[1] * (like.dim() - 1))

    def _where(self, chosen: np.ndarray, new: State, old: State) -> State:
        return tuple(torch.where(self._column(chosen, a), a, b) for a, b in zip(new, old, strict=True))

    def _step(self, state: State, move: Move) -> State:
        t, end = move[:2]
        dt = np.where(end > t, end - t, 1e-12)  # a step that is thrown away must still be finite, for the gradient
        parts = self.problem.correlated([part[0] for part in self.problem.shaped(self.noise(*move))])
        clock = [self._column(x, state[0]) for x in (t, dt, np.sqrt(dt), end)]
        step = Step(clock, parts, self._column(np.sqrt(dt), parts[0]))
        return self._where(end > t, self.problem.scheme.step(self.problem.equation, step, *state), state)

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
        self._dt = np.maximum(self._dt, controller.dt_min)
        while (t < limit).any():
            end = step_end(t, self._dt, first, self.times[-1] - first, limit)
            middle = (t + end) / 2
            with torch.no_grad():
                coarse = self._step(state, (t, end, output, 0))
                fine = self._steps([(t, middle, output, 0), (middle, end, output, 0)], *state)
            errors = controller.errors(state[0], coarse[0][None], fine[0][None])[0] * (t < limit)
            accepted = controller.accepts(errors, np.minimum(end - t, self._dt))
            self._dt = np.where(t < limit, controller.resized(errors, end - t, self._dt), self._dt)
            middle, end = np.where(accepted, middle, t), np.where(accepted, end, t)
            moves += [(t, middle, output, 0), (middle, end, output, 0)] * torch.is_grad_enabled()
            t, state = end, self._where(accepted, fine, state)
        return state, moves

    def outputs(self, state: State, controller: Controller | None, low_memory: bool) -> Iterator[State]:
        """The state at each output after the first. Under autograd, only accepted adaptive steps join the graph."""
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
