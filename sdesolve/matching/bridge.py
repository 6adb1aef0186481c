"""The posterior between two nearly exact observations, from SDECast (Marchenko, Andrae, Lindsten and Naesseth)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..equations.derivatives import Tensors, with_rates
from .affine import Gaussian
from .checks import broadcasts, field, pair, require, require_finite, require_state, same_shape
from .times import Times, column, require_within

Corrections = Callable[[Tensor, Tensor, Tensor], tuple[Tensor | float, Tensor | float]]


@dataclass(frozen=True)
class Polynomial:
    """A bridge's corrections as coefficients from one network pass, so that dF/dt has a closed form.

    With the Legendre polynomials P_k of 2a - 1, mu = sum_k mean[:, k] P_k and log c = sum_k log_scale[:, k] P_k.
    The bridge's scale is s = sqrt(delta^2 + a(1-a) c^2): that of a Brownian bridge, which rises steeply at both
    ends as no polynomial sigma can. Zero coefficients give the straight line and c = 1. The ideal c is close to
    g sqrt(t1 - t0), so add the logarithm of that to `log_scale[:, 0]` and let the network learn the rest.

    Attributes:
        mean: shape (B, K, *state). Any axis but K may have size 1. Three terms are a good start.
        log_scale: shape (B, J, *state), likewise.
    """

    mean: Tensor
    log_scale: Tensor


def _legendre_series(coefficients: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    """sum_k coefficients[:, k] P_k(2a - 1), and its derivative by a."""
    x = 2 * a - 1
    first, *rest = coefficients.to(a.dtype).unbind(1)
    value, slope = first, torch.zeros_like(x)
    previous, p, dp = torch.zeros_like(x), torch.ones_like(x), torch.zeros_like(x)
    for k, coefficient in enumerate(rest, start=1):
        previous, p, dp = p, ((2 * k - 1) * x * p - (k - 1) * previous) / k, k * p + x * dp
        value, slope = value + coefficient * p, slope + coefficient * (2 * dp)
    return value, slope


def _require_coefficients(name: str, value: Tensor, like: Tensor) -> None:
    require_state(name, value)
    if value.ndim != like.ndim + 1 or not broadcasts(value[:, 0].shape, like.shape):
        wanted = ", ".join(map(str, (len(like), "terms", *like.shape[1:])))
        raise ValueError(f"{name} has shape {tuple(value.shape)}, but needs ({wanted}), where any axis may be 1.")


class Bridge(Gaussian):
    """The Gaussian posterior between observations x0 at t0 and x1 at t1. With a = (t - t0) / (t1 - t0)::

        m = (1-a) x0 + a x1 + a(1-a) mu
        s = delta + a(1-a) sigma

    Both corrections vanish at the observations, so the path KL is the whole training objective.

    Args:
        corrections: a `Polynomial`, which is the cheap route: nothing is differentiated through the network.
            Or a function (x0, x1, a) -> (mu, sigma), with a of shape (B,) and sigma >= 0, which autograd
            differentiates by a. mu and sigma are numbers, or have all the state's axes at full size or at size 1.
            sigma must be free to vary with a. Close over the interval's length and any conditioning.
        x0, x1: the observations, (B, *state).
        t0, t1: their times, in the SDE's unit: numbers, or one time per member.
        delta: the standard deviation of an observation, in the state's unit.
        noise_operator: a linear map L with an `.inverse`, for z = m + s * L(eps). Pass the SDE's own.
    """

    def __init__(
        self,
        corrections: Corrections | Polynomial,
        x0: Tensor,
        x1: Tensor,
        t0: Times = 0.0,
        t1: Times = 1.0,
        *,
        delta: float = 0.01,
        noise_operator: Any = None,
    ) -> None:
        require_state("x0", x0)
        require_state("x1", x1)
        if not 0 < delta < math.inf:
            raise ValueError(f"delta, the observations' standard deviation, must be positive and finite, not {delta}.")
        if isinstance(corrections, Polynomial):
            _require_coefficients("Polynomial.mean", corrections.mean, x0)
            _require_coefficients("Polynomial.log_scale", corrections.log_scale, x0)
        elif not callable(corrections):
            raise TypeError(
                "corrections must be a function (x0, x1, a) -> (mu, sigma) or a matching.Polynomial, "
                f"but is {type(corrections).__name__}."
            )
        super().__init__(t0, t1, x0, noise_operator)
        self.corrections, self.x0, self.x1, self.delta = corrections, x0, same_shape("x1", x1, x0), delta

    def _fraction(self, t: Tensor) -> Tensor:
        require_within(t, self.t0, self.t1)
        return ((t - self.t0) / (self.t1 - self.t0)).clamp(0, 1).to(self.x0.dtype)

    def _mean(self, a: Tensor, mu: Tensor) -> Tensor:
        return torch.lerp(self.x0, self.x1, a) + a * (1 - a) * mu

    def _from_function(self, corrections: Corrections, a: Tensor) -> Tensors:
        """(m, s)."""
        mu, sigma = pair("corrections", corrections(self.x0, self.x1, a), "(mu, sigma)")
        mu, sigma = field("The correction mu", mu, self.x0), field("The correction sigma", sigma, self.x0)
        require_finite("The correction mu", mu)
        require_finite("The correction sigma", sigma)
        require(sigma >= 0, "The correction sigma is negative", "Pass it through softplus or exp.")
        a = column(a, self.x0)
        return self._mean(a, mu), self.delta + a * (1 - a) * sigma

    def _from_polynomial(self, corrections: Polynomial, a: Tensor) -> tuple[Tensors, Tensors]:
        """(m, s), and their derivatives by a."""
        a = column(a, self.x0)
        mu, dmu = _legendre_series(corrections.mean, a)
        log_c, dlog_c = _legendre_series(corrections.log_scale, a)
        w, dw, c2 = a * (1 - a), 1 - 2 * a, (2 * log_c).exp()
        require(c2.isfinite(), "Polynomial.log_scale is so large that the bridge's scale overflows")
        s = (self.delta**2 + w * c2).sqrt()
        return (self._mean(a, mu), s), (self.x1 - self.x0 + dw * mu + w * dmu, c2 * (dw / 2 + w * dlog_c) / s)

    def _moments(self, t: Tensor, like: Tensor) -> Tensors:
        if isinstance(self.corrections, Polynomial):
            return self._from_polynomial(self.corrections, self._fraction(t))[0]
        return self._from_function(self.corrections, self._fraction(t))

    def _moments_and_rates(self, t: Tensor, like: Tensor) -> tuple[Tensors, Tensors]:
        corrections, a = self.corrections, self._fraction(t)
        if isinstance(corrections, Polynomial):
            moments, slopes = self._from_polynomial(corrections, a)
        else:
            moments, slopes = with_rates("corrections", lambda a: self._from_function(corrections, a), a)
        length = column(self.t1 - self.t0, like).to(like.dtype)
        return moments, tuple(slope / length for slope in slopes)

    def _spread(self, uniform: Tensor) -> tuple[Tensor, Tensor | float]:
        # The integrand grows like 1 / (distance to an observation), so uniform times give heavy-tailed gradients.
        # The arcsine law visits the ends more often, at a smaller weight.
        angle = math.pi * uniform
        return (1 - angle.cos()) / 2, math.pi / 2 * angle.sin()
