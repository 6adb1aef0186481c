"""The same process, stated in the other calculus."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from .coefficients import Coefficients
from .derivatives import along, probe_dependence
from .sde import BaseSDE


class Converted(BaseSDE):
    """An SDE whose drift is shifted by half the derivative of each of g's columns along itself."""

    def __init__(self, sde: Any, sde_type: str) -> None:
        self._sde = Coefficients(sde, None, torch.float32, backwards=False)
        super().__init__(sde.noise_type, sde_type)
        self.base, self.additive, self.noise_operator = sde, self._sde.additive, self._sde.operator
        if self.noise_operator is not None and not self.additive:
            raise ValueError("An SDE with a noise_operator can only change calculus if it declares additive=True.")
        self._half = 0.5 if sde_type == "ito" else -0.5
        self._elementwise: bool | None = None
        if "h" in self._sde.provides:
            self.h = self._h

    def near(self, t: Tensor, y: Tensor) -> Converted:
        """A copy for one solve, which has looked once at how a diagonal g depends on the state."""
        bound = copy.copy(self)
        bound._elementwise = self._is_elementwise(t, y)
        if "h" in vars(bound):
            bound.h = bound._h
        return bound

    def _is_elementwise(self, t: Tensor, y: Tensor) -> bool:
        if self._elementwise is not None or self.noise_type != "diagonal":
            return bool(self._elementwise)
        return probe_dependence(self._sde.g, t, y) != "coupled"

    def _shift(self, t: Tensor, y: Tensor) -> Tensor | float:
        if self.additive:
            return 0.0
        function = self._sde.g
        g = function(t, y)
        if self._sde.matrix:
            terms = [along(function, t, y, g[..., j])[..., j] for j in range(g.shape[-1])]
        elif self.noise_type == "scalar" or self._is_elementwise(t, y):
            terms = [along(function, t, y, g)]
        else:  # column j of a diagonal g has one entry
            masks = torch.eye(y.shape[1:].numel(), dtype=y.dtype, device=y.device).view(-1, *y.shape[1:])
            terms = [along(function, t, y, g * mask) * mask for mask in masks]
        return sum(terms[1:], terms[0]) * self._half

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        return (self._sde.f(t, y) + self._shift(t, y)).expand_as(y)

    def _h(self, t: Tensor, y: Tensor) -> Tensor:
        return (self._sde.functions["h"](t, y)[0] + self._shift(t, y)).expand_as(y)

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        g = self._sde.g(t, y)
        return g.unsqueeze(-1) if self.noise_type == "scalar" else g


def _convert(sde: Any, sde_type: str) -> Any:
    if getattr(sde, "sde_type", None) == sde_type:
        return sde
    return sde.base if isinstance(sde, Converted) else Converted(sde, sde_type)


def to_ito(sde: Any) -> Any:
    """An Ito SDE with the same solutions. It shares the parameters of `sde`."""
    return _convert(sde, "ito")


def to_stratonovich(sde: Any) -> Any:
    """A Stratonovich SDE with the same solutions. It shares the parameters of `sde`."""
    return _convert(sde, "stratonovich")
