"""The same process, stated in the other calculus."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..tracing.dependence import Dependence
from .coefficients import Coefficients
from .sde import BaseSDE, jumps_of
from .structure import Trials


class Converted(BaseSDE):
    """An SDE whose drift is shifted by half the derivative of each of g's columns along itself:

    f_Ito = f_Stratonovich + 1/2 sum_j (g_j . grad) g_j
    """

    def __init__(self, sde: Any, sde_type: str, names: Mapping[str, str] | None = None) -> None:
        coefficients = Coefficients(sde, names)
        super().__init__(sde.noise_type, sde_type)
        self.base = sde
        self.additive = coefficients.additive
        self.noise_operator = coefficients.operator
        self.after_step, self.jumps = coefficients.methods.get("after_step"), jumps_of(sde)
        if self.noise_operator is not None and not self.additive:
            raise ValueError("An SDE with a noise_operator can only change calculus if it declares additive=True.")
        self._sde = coefficients
        self._half = 0.5 if sde_type == "ito" else -0.5
        if "h" in coefficients.provides:
            self.h = self._h

    def for_solve(self, t: Tensor, y: Tensor) -> Converted:
        """A copy that has looked once at g's operations. Otherwise a diagonal g's slopes are tested on each call."""
        if self.additive:
            return self
        trials = Trials(self._sde, t, y)
        if fault := trials.derivative_fault():
            raise ValueError(
                f"Changing calculus needs the derivative of g, but {fault}. Solve the SDE in its own calculus."
            )
        bound = copy.copy(self)
        bound._sde = copy.copy(self._sde)
        bound._sde.elementwise = trials.shown_dependence() in (Dependence.NONE, Dependence.ELEMENTWISE)
        if "h" in vars(bound):
            bound.h = bound._h
        return bound

    def _shifted(self, drift: Tensor, t: Tensor, y: Tensor) -> Tensor:
        if not self.additive:
            drift = drift + self._sde.g_dg(t, y)[1] * self._half
        return drift.expand_as(y)

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        return self._shifted(self._sde.f(t, y), t, y)

    def _h(self, t: Tensor, y: Tensor) -> Tensor:
        return self._shifted(self._sde.call("h", t, y)[0], t, y)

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
