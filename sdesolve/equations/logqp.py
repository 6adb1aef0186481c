"""The KL divergence between two SDEs that differ in their drift, carried as one more component of the state."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from .coefficients import Coefficients


class WithDivergence:
    """An SDE on the flattened state and the integral of |g^-1 (f - h)|^2 / 2."""

    def __init__(self, sde: Coefficients, shape: torch.Size) -> None:
        if "h" not in sde.provides:
            raise ValueError("logqp=True needs the prior drift: define h(t, y).")
        if sde.operator is not None and not hasattr(sde.operator, "inverse"):
            raise ValueError("logqp=True needs the noise_operator to have an inverse(x) method.")
        self.base, self.shape = sde, shape
        self.noise_type, self.sde_type = sde.noise_type, sde.sde_type
        self.additive = sde.additive
        diagonal = sde.noise_type == "diagonal"
        self.noise_operator = self._correlated if sde.operator is not None and diagonal else sde.operator

    def _time(self, t: Tensor) -> Tensor:
        return t.reshape(-1, *[1] * (len(self.shape) - 1)) if t.dim() else t

    def _state(self, y: Tensor) -> Tensor:
        return y[:, :-1].reshape(self.shape)

    def _correlated(self, noise: Tensor) -> Tensor:
        assert self.base.operator is not None
        return pad(self.base.operator(self._state(noise)).reshape(len(noise), -1), (0, 1))

    def _flat(self, g: Tensor) -> Tensor:
        """(members, size) for diagonal noise, or else (members, size, m)."""
        if self.base.matrix:
            return g.reshape(len(g), -1, g.shape[-1])
        flat = g.expand(self.shape).reshape(self.shape[0], -1)
        return flat if self.noise_type == "diagonal" else flat.unsqueeze(-1)

    def _padded(self, g: Tensor) -> Tensor:
        return pad(g, (0, 1) if g.dim() == 2 else (0, 0, 0, 1))

    def _rate(self, g: Tensor, gap: Tensor) -> Tensor:
        """Infinite where the drifts differ in a direction that has no noise."""
        if g.dim() == 2:
            u = gap / torch.where(g == 0, 1.0, g)
            outside = (g == 0) & (gap != 0)
        else:
            if g.shape[-1] == 1:
                square = (g * g).sum(1)
                u = (g[..., 0] * gap).sum(1, keepdim=True) / torch.where(square == 0, 1.0, square)
            else:
                u = (torch.linalg.pinv(g) @ gap.unsqueeze(-1)).squeeze(-1)
            missed = gap - (g * u.unsqueeze(1)).sum(-1)
            scale = (g * u.unsqueeze(1)).abs().sum((1, 2)).unsqueeze(1)
            outside = missed.abs() > torch.finfo(g.dtype).eps ** 0.5 * scale
        if self.base.operator is not None:
            u = self.base.operator.inverse(u.reshape(self.shape) if g.dim() == 2 else u).reshape(u.shape)
        return torch.where(outside.any(1, keepdim=True), math.inf, 0.5 * (u * u).sum(1, keepdim=True))

    def f_and_g(self, t: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        t, y = self._time(t), self._state(y)
        f, g = self.base.f_and_g(t, y)
        (h,) = self.base.call("h", t, y)
        f, h = (x.expand(self.shape).reshape(len(y), -1) for x in (f, h))
        g = self._flat(g)
        return torch.cat([f, self._rate(g, f - h)], 1), self._padded(g)

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        return self._padded(self._flat(self.base.g(self._time(t), self._state(y))))


def divergences(totals: Tensor) -> Tensor:
    """The divergence over each interval, from its running total, which falls when time does."""
    steps = totals.diff(dim=0).abs()
    return torch.where(totals[1:].isinf(), math.inf, steps)
