"""SK-ROCK (Abdulle, Almuslimani and Vilmart, 2018): explicit steps whose stable length grows as the stages squared."""

from __future__ import annotations

import functools
import math

import numpy as np
from numpy.polynomial import Chebyshev

from .equation import Equation, Step, Value

_DAMPING = 0.05

MOST_STAGES = 500
"""Rounding errors grow with the square of the stages."""


def stages_for(stiffness: float) -> int:
    """The fewest stages that are stable where dt times the drift's fastest rate of decay is `stiffness`."""
    return max(1, math.ceil(math.sqrt(stiffness / (2 - 4 * _DAMPING / 3))))


@functools.cache
def _weights(stages: int) -> tuple[float, float, list[float]]:
    """w0 = 1 + damping / s^2, w1 = T_s(w0) / T_s'(w0), and n_i = 2 w0 T_{i-1}(w0) / T_i(w0) from i = 2 on."""
    w0 = 1 + _DAMPING / stages**2
    T = np.cosh(np.arange(stages + 1) * math.acosh(w0))
    w1 = T[-1] / Chebyshev.basis(stages).deriv()(w0)
    return w0, float(w1), (2 * w0 * T[1:-1] / T[2:]).tolist()


def skrock(sde: Equation, s: Step, y: Value) -> tuple[Value]:
    """Euler-Maruyama's orders, for drifts with fast decay, such as diffusion on a fine grid. With Q = g dW:

    K_1 = y + (w1 / w0) (dt f(y + s w1 Q / 2) + s Q)
    K_i = n_i ((w1 / w0) dt f(K_{i-1}) + K_{i-1}) + (1 - n_i) K_{i-2}
    """
    w0, w1, weights = _weights(sde.stages)
    ratio = w1 / w0
    noise = sde.g_prod(s.t, y, s.dW) * sde.stages
    before, K = y, y + (sde.f(s.t, y + noise * (w1 / 2)) * s.dt + noise) * ratio
    c_before, c = 0.0, ratio  # the stages' times follow the same recurrence
    for n in weights:
        before, K = K, before + (K - before + sde.f(s.at(c), K) * (s.dt * ratio)) * n
        c_before, c = c, c_before + (c - c_before + ratio) * n
    return (K,)
