"""Finds how many stages skrock needs, at the start and as the solve goes on."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..equations.coefficients import Coefficients
from ..schemes.stabilised import MOST_STAGES, stages_for
from .grid import Segment
from .tier import Outputs, State

_MARGIN = 1.2
_FIRST_ITERATIONS, _LATER_ITERATIONS = 20, 5
_NUDGE_FROM_ZERO = 1e-3  # not tiny, since drifts such as sign(y) have their kink there
_BLIND_RETRIES = 4
"""How often the stages are doubled for a state that is no longer finite, before it counts as the SDE's own blow-up."""


def _norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x.unsqueeze(-1).flatten(1), dim=1).view(-1, *[1] * (x.dim() - 1))


def _finite(y: Tensor) -> Tensor:
    return y.isfinite().unsqueeze(-1).flatten(1).all(1)


class Stiffness:
    """Power iteration on differences of f (Sommeijer, Shampine and Verwer, 1998). Each look starts from the last."""

    def __init__(self, sde: Coefficients, t0: Tensor, y0: Tensor, dt: float, dtype: torch.dtype) -> None:
        """`dtype` is that in which f gets the state."""
        self._nudge = torch.finfo(dtype).eps ** 0.5
        self._f, self._t0, self._dt = sde.f, t0, dt
        generator = torch.Generator().manual_seed(0)
        self._random = torch.randn((1, *y0.shape[1:]), generator=generator, device="cpu").to(y0)
        self._direction = self._random
        self.stages = self._needed(t0, y0, _FIRST_ITERATIONS)
        self._check(self.stages)

    @torch.no_grad()
    def _needed(self, t: Tensor, y: Tensor, iterations: int) -> int:
        """The stages for the stiffest member that is finite."""
        if not y.numel():
            return 1
        y, dt = y.detach(), self._dt
        f = self._f(t.clone(), y).expand_as(y)
        scale = torch.maximum(_norms(y), _norms(f) * dt)
        length = torch.where(scale > 0, scale * self._nudge, _NUDGE_FROM_ZERO)
        direction = self._direction + 0.1 * self._random / _norms(self._random)  # another mode may lead by now
        direction = direction / _norms(direction)
        rates = []
        for _ in range(iterations):
            change = (self._f(t.clone(), y + length * direction) - f) / length
            rates.append(_norms(change).nan_to_num(0, 0))
            direction = torch.where(rates[-1] > 0, change / rates[-1], -direction)  # or f's domain ends on this side
        self._direction = direction
        rate = float((rates[-1].sqrt() * rates[-2].sqrt()).max())  # a pair of eigenvalues makes single ratios swing
        return stages_for(_MARGIN * rate * dt)

    def _check(self, stages: int) -> None:
        if stages > MOST_STAGES:
            raise ValueError(
                f"The drift is so stiff that skrock needs more than {MOST_STAGES} stages at dt={self._dt}. Take a "
                "smaller dt. If f is discontinuous and not stiff, give options={'stages': n}."
            )

    def advance(
        self, state: State, segment: Segment, attempt: Callable[[int], tuple[State, Outputs]]
    ) -> tuple[State, Outputs]:
        """`attempt(stages)` takes the segment from `state`. It is repeated until its stages suffice at its end."""
        t = self._t0.new_tensor(segment.ends[-1] if segment.kept[-1] else segment.starts[-1])
        stages, blind = self.stages, 0
        while True:
            following, outputs = attempt(stages)
            lost = bool((_finite(state[0]) & ~_finite(following[0])).any())
            if lost and blind < _BLIND_RETRIES and stages < MOST_STAGES:
                stages, blind = min(2 * stages, MOST_STAGES), blind + 1
                continue
            if lost:
                return following, outputs
            needed = self._needed(t, following[0], _LATER_ITERATIONS)
            if needed <= math.floor(stages * 1.05):  # within the margin, which saves a compile
                self.stages = stages
                return following, outputs
            self._check(stages + 1)
            stages = min(needed, 2 * stages, MOST_STAGES)  # an unstable end overstates the need
