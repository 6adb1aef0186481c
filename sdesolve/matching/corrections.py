"""The two forms of a bridge's corrections, and the scale that each gives.

Throughout, a is the fraction of the interval, w = a(1-a), and a slope is a derivative by a.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..equations.derivatives import Tensors, with_rates
from .audit import is_due, require_smooth
from .checks import NumericalError, broadcasts, field, pair, require, require_finite, require_state
from .times import column

Corrections = Callable[[Tensor, Tensor, Tensor], tuple[Tensor | float, Tensor | float]]

PIN = 1e-3
"""The deviation at an exact observation, as a share of the noise over the interval. It biases g by its square."""


class Sloped(NamedTuple):
    value: Tensor
    slope: Tensor


class Place(NamedTuple):
    """Each member's a, w and dw/da, shaped to broadcast against the state."""

    a: Tensor
    w: Tensor
    dw: Tensor

    @classmethod
    def at(cls, fraction: Tensor, like: Tensor) -> Place:
        a = column(fraction, like)  # in float64, which keeps the digits of 1 - a
        return cls(a.to(like.dtype), (a * (1 - a)).to(like.dtype), (1 - 2 * a).to(like.dtype))


@dataclass(frozen=True)
class Polynomial:
    """A bridge's corrections as coefficients from one network pass, so that dF/dt has a closed form.

    With the Legendre polynomials P_k of 2a - 1, mu = sum_k mean[:, k] P_k and log c = sum_k log_scale[:, k] P_k.
    The bridge's scale is s = sqrt(delta^2 + a(1-a) c^2): that of a Brownian bridge, which rises steeply at both
    ends as no polynomial sigma can. Both mu and c are in the state's unit, and are of the size of g sqrt(t1 - t0).

    Attributes:
        mean: shape (B, K, *state). Any axis but K may have size 1. Three terms are a good start.
        log_scale: shape (B, J, *state), likewise.
    """

    mean: Tensor
    log_scale: Tensor


def _legendre_series(coefficients: Tensor, a: Tensor) -> Sloped:
    """sum_k coefficients[:, k] P_k(2a - 1)."""
    x = 2 * a - 1
    value, *rest = coefficients.to(a.dtype).unbind(1)
    slope = torch.zeros_like(x)
    previous, p, dp = torch.zeros_like(x), torch.ones_like(x), torch.zeros_like(x)
    for k, coefficient in enumerate(rest, start=1):
        dp = k * p + x * dp
        previous, p = p, ((2 * k - 1) * x * p - (k - 1) * previous) / k
        value = value + coefficient * p
        slope = slope + coefficient * (2 * dp)
    return Sloped(value, slope)


def _brownian_scale(place: Place, log_c: Sloped) -> Sloped:
    """s = c sqrt(PIN^2 + w)."""
    share = PIN**2 + place.w
    s = log_c.value.exp() * share.sqrt()
    return Sloped(s, s * (log_c.slope + place.dw / (2 * share)))


class PolynomialForm:
    """Its curves are mu and log c."""

    def __init__(self, terms: Polynomial, like: Tensor) -> None:
        for name, value in ("Polynomial.mean", terms.mean), ("Polynomial.log_scale", terms.log_scale):
            require_state(name, value)
            if value.ndim != like.ndim + 1 or not broadcasts(value[:, 0].shape, like.shape):
                wanted = ", ".join(map(str, (len(like), "terms", *like.shape[1:])))
                raise ValueError(
                    f"{name} has shape {tuple(value.shape)}, but needs ({wanted}), where any axis may be 1."
                )
        self._terms, self._dtype = terms, like.dtype

    def curves(self, place: Place, slopes: bool) -> tuple[Sloped, Sloped]:
        return _legendre_series(self._terms.mean, place.a), _legendre_series(self._terms.log_scale, place.a)

    def ends(self) -> Tensors:
        """log c at a = 0 and at a = 1, where P_k is (-1)^k and 1."""
        log_scale = self._terms.log_scale.to(self._dtype)
        even, odd = log_scale[:, 0::2].sum(1), log_scale[:, 1::2].sum(1)
        return even - odd, even + odd

    def scale(self, place: Place, log_c: Sloped, delta: float | None) -> Sloped:
        if delta is None:
            s = _brownian_scale(place, log_c)
        else:
            c2 = (2 * log_c.value).exp()
            value = (delta**2 + place.w * c2).sqrt()
            s = Sloped(value, c2 * (place.dw / 2 + place.w * log_c.slope) / value)
        require(s.value.isfinite(), "Polynomial.log_scale is so large that the scale overflows", error=NumericalError)
        return s

    def pinned_scale(self, place: Place, log_c: Sloped, levels: Tensors) -> Sloped:
        """The scale whose log c is moved by a straight line, so that it meets `levels` at both ends."""
        first, last = (level - end for level, end in zip(levels, self.ends(), strict=True))
        moved = Sloped(log_c.value + torch.lerp(first, last, place.a), log_c.slope + (last - first))
        return self.scale(place, moved, None)


class FunctionForm:
    """The paper's form. Its curves are mu and sigma."""

    def __init__(self, function: Corrections, x0: Tensor, x1: Tensor) -> None:
        self._function, self._x0, self._x1 = function, x0, x1

    def _call(self, a: Tensor) -> Tensors:
        mu, sigma = pair("corrections", self._function(self._x0, self._x1, a), "(mu, sigma)")
        mu, sigma = field("The correction mu", mu, self._x0), field("The correction sigma", sigma, self._x0)
        require_finite("The correction mu", mu)
        require_finite("The correction sigma", sigma)
        require(sigma >= 0, "The correction sigma is negative", "Pass it through softplus or exp.")
        return mu, sigma

    def curves(self, place: Place, slopes: bool) -> tuple[Sloped, Sloped]:
        """Without `slopes`, nothing is differentiated, and they are left at zero."""
        a = place.a.flatten()
        if not slopes:
            mu, sigma = self._call(a)
            return Sloped(mu, a.new_zeros(())), Sloped(sigma, a.new_zeros(()))
        (mu, sigma), (dmu, dsigma) = with_rates("corrections", self._call, a)
        with is_due(self._function) as due:
            if due:
                require_smooth("corrections", "a", self._call, torch.zeros_like(a), torch.ones_like(a))
        return Sloped(mu, dmu), Sloped(sigma, dsigma)

    def ends(self) -> Tensors:
        return ()

    def scale(self, place: Place, sigma: Sloped, delta: float | None) -> Sloped:
        share = place.w + PIN if delta is None else place.w
        return Sloped((delta or 0) + share * sigma.value, place.dw * sigma.value + share * sigma.slope)

    def pinned_scale(self, place: Place, sigma: Sloped, levels: Tensors) -> Sloped:
        """s^2 = (1 - 4w) w c^2 + 4w (w sigma)^2: a Brownian bridge's at the ends, and the paper's in the middle."""
        (a, w, dw), (first, last) = place, levels
        c, growth = torch.lerp(first, last, a).exp(), last - first
        ratio = sigma.value / c
        ratio_slope = sigma.slope / c - ratio * growth
        share = PIN**2 + (1 - 4 * w) * w + 4 * w**3 * ratio**2
        share_slope = (1 - 8 * w + 12 * (w * ratio) ** 2) * dw + 8 * w**3 * ratio * ratio_slope
        s = c * share.sqrt()
        return Sloped(s, s * (growth + share_slope / (2 * share)))
