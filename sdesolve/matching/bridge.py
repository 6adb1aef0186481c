"""The posterior between two observations, from SDECast (Marchenko, Andrae, Lindsten and Naesseth)."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from .checks import require_state, same_shape
from .corrections import PIN, Corrections, FunctionForm, Place, Polynomial, PolynomialForm, Sloped
from .correlation import WHITE, Correlation, Matrix, correlation_of
from .posterior import Gaussian, Motion, Posterior
from .prior import Prior
from .root import Root
from .sampling import Generators, components, total
from .times import Times, column, require_within
from .turning import turned

INSET = 1e-3
"""g is read this far inside the interval, since it may switch with time at the observations."""
SMALLEST_DELTA = 0.01
"""Below this share of the noise over an interval, sampling cannot resolve delta, and observations count as exact."""
LEVEL_WEIGHT = 2e-3
"""Of the term that teaches a Polynomial the SDE's scale. If it cannot learn, g is biased by this share at most."""


class _Between(Gaussian):
    """What the kinds of bridge share: z = m + s R(eps), with m = (1-a) x0 + a x1 + a(1-a) mu."""

    def __init__(self, form: PolynomialForm | FunctionForm, x0: Tensor, x1: Tensor, t0: Times, t1: Times) -> None:
        super().__init__(t0, t1, x0)
        self._form, self.x0, self.x1 = form, x0, x1
        self._length = column(self.t1 - self.t0, x0).to(x0.dtype)

    @abstractmethod
    def _scale(self, place: Place, curve: Sloped) -> Sloped: ...

    @abstractmethod
    def _correlation(self, place: Place) -> Correlation: ...

    def _offset_slope(self, place: Place, mean: Tensor, root: Root, eps: Tensor, t: Tensor) -> Tensor | None:
        """What the slope of z gains beside those of m and s."""
        return None

    def _known(self, place: Place, eps: Tensor) -> Tensor | None:
        """See `Motion`."""
        return None

    def _place(self, t: Tensor) -> Place:
        require_within(t, self.t0, self.t1)
        return Place.at(((t - self.t0) / (self.t1 - self.t0)).clamp(0, 1), self.x0)

    def _mean(self, place: Place, mu: Tensor) -> Tensor:
        return torch.lerp(self.x0, self.x1, place.a) + place.w * mu

    def _marginal(self, t: Tensor, like: Tensor) -> tuple[Tensor, Root]:
        place = self._place(t)
        mu, curve = self._form.curves(place, slopes=False)
        return self._mean(place, mu.value), Root(self._scale(place, curve).value, self._correlation(place))

    def _motion(self, eps: Tensor, t: Tensor) -> Motion:
        place = self._place(t)
        mu, curve = self._form.curves(place, slopes=True)
        mean, scale = self._mean(place, mu.value), self._scale(place, curve)
        root = Root(scale.value, self._correlation(place))
        coloured = root.correlation.apply(eps)
        slope = self.x1 - self.x0 + place.dw * mu.value + place.w * mu.slope + scale.slope * coloured
        if (more := self._offset_slope(place, mean, root, eps, t)) is not None:
            slope = slope + more
        z = mean + scale.value * coloured
        return Motion(z, slope / self._length, -root.solve_transposed(eps), self._known(place, eps))

    def _spread(self, uniform: Tensor) -> tuple[Tensor, Tensor | float]:
        # The integrand is large near the observations, so uniform times give heavy-tailed gradients.
        # The arcsine law visits the ends more often, at a smaller weight.
        angle = math.pi * uniform
        return (1 - angle.cos()) / 2, math.pi / 2 * angle.sin()


class Bridge(_Between):
    """The Gaussian posterior between observations x0 at t0 and x1 at t1. With a = (t - t0) / (t1 - t0)::

        m = (1-a) x0 + a x1 + a(1-a) mu
        s = delta + a(1-a) sigma

    `loss` uses `bridge.under(sde)`, whose noise is correlated as the SDE's is and turns with the drift. Without
    `delta`, its scale near each observation is that of the SDE's own bridge, as it must be for a finite KL, and the
    corrections shape it in between.

    Args:
        corrections: a `Polynomial`, which is the cheap route: nothing is differentiated through the network.
            Or a function (x0, x1, a) -> (mu, sigma), with a of shape (B,) and sigma >= 0, which autograd
            differentiates by a. mu and sigma are numbers, or have all the state's axes at full size or at size 1.
            Close over the interval's length and any conditioning.
        x0, x1: the observations, (B, *state).
        t0, t1: their times, in the SDE's unit: numbers, or one time per member.
        delta: by default the observations are exact. A number gives the paper's bridge, with that standard deviation
            at both ends, in the state's unit. It biases the fit unless it is small beside an increment.
        noise_operator: a linear map L with an `.inverse`, for z = m + s * L(eps) when the bridge is sampled by itself.
        turning: whether draws circle the mean as the drift does. It costs three passes through f, and without it
            a rotation that is fast beside the interval is fitted too slow.
    """

    def __init__(
        self,
        corrections: Corrections | Polynomial,
        x0: Tensor,
        x1: Tensor,
        t0: Times = 0.0,
        t1: Times = 1.0,
        *,
        delta: float | None = None,
        noise_operator: Any = None,
        turning: bool = True,
    ) -> None:
        require_state("x0", x0)
        require_state("x1", x1)
        x1 = same_shape("x1", x1, x0)
        if delta is not None and not 0 < delta < math.inf:
            raise ValueError(f"delta, the observations' standard deviation, must be positive and finite, not {delta}.")
        if isinstance(corrections, Polynomial):
            super().__init__(PolynomialForm(corrections, x0), x0, x1, t0, t1)
        elif callable(corrections):
            super().__init__(FunctionForm(corrections, x0, x1), x0, x1, t0, t1)
        else:
            raise TypeError(
                "corrections must be a function (x0, x1, a) -> (mu, sigma) or a matching.Polynomial, "
                f"but is {type(corrections).__name__}."
            )
        self.delta, self.turning = delta, turning
        self.correlation = correlation_of(noise_operator)

    def _under(self, prior: Prior) -> Posterior:
        last = prior.invertible_noise(torch.lerp(self.t0, self.t1, 1 - INSET), self.x1)
        if self.delta is not None:
            increment = last.scale.abs() * self._length.sqrt()
            if torch.compiler.is_compiling() or (self.delta >= SMALLEST_DELTA * increment).all():
                return _Blurred(self, prior, last)
        first = prior.invertible_noise(torch.lerp(self.t0, self.t1, INSET), self.x0)
        return _Pinned(self, prior, first, last)

    def _scale(self, place: Place, curve: Sloped) -> Sloped:
        return self._form.scale(place, curve, self.delta)

    def _correlation(self, place: Place) -> Correlation:
        return self.correlation


class _Adapted(_Between):
    """A bridge under an SDE, whose noise at the last observation is `last`."""

    def __init__(self, bridge: Bridge, prior: Prior, last: Root) -> None:
        super().__init__(bridge._form, bridge.x0, bridge.x1, bridge.t0, bridge.t1)
        self._bridge, self._prior = bridge, prior
        self._gathered = Root(last.scale * self._length.sqrt(), last.correlation)  # the noise over the interval

    def _offset_slope(self, place: Place, mean: Tensor, root: Root, eps: Tensor, t: Tensor) -> Tensor | None:
        if not self._bridge.turning or components(eps) == 1:
            return None
        noise = Root(self._gathered.scale.abs() * root.scale.sign(), root.correlation)
        turn = torch.compiler.disable(turned) if torch.compiler.is_compiling() else turned  # it calls autograd
        rate = turn(lambda z: self._prior.drift(t, z), mean, noise, eps)
        return root.apply(rate) * self._length


def _square(correlation: Correlation, like: Tensor) -> Correlation:
    """A map with the same covariance that takes noise shaped like the state."""
    if isinstance(correlation, Matrix) and correlation.columns != correlation.rows:
        return Matrix("g", correlation.triangular, like.shape[1:])
    return correlation


class _Blurred(_Adapted):
    """The paper's bridge, whose ends are x + delta R(eps). Its loss is the path KL, plus log|det R|.

    That is the part of the observations' likelihood which is not constant. Without it a learned R grows for free.
    """

    def __init__(self, bridge: Bridge, prior: Prior, last: Root) -> None:
        super().__init__(bridge, prior, last)
        self._colour = _square(last.correlation, self.x0) if bridge.correlation is WHITE else bridge.correlation

    def _scale(self, place: Place, curve: Sloped) -> Sloped:
        return self._bridge._scale(place, curve)

    def _correlation(self, place: Place) -> Correlation:
        return self._colour

    def _closed_form(self, weights: Tensor | None, generator: Generators) -> Tensor | float:
        if self._colour is WHITE:
            return 0.0
        return Root(self.x0.new_ones(()), self._colour).weighted_log_det(self.x0, weights, generator)


class _Pinned(_Adapted):
    """The bridge between exact observations. Its loss bounds -log p(x1 | x0) from above.

    Near x1 the integrand is that of a Brownian bridge, |eps|^2 a^2 / 2(PIN^2 + a(1-a)), whose integral grows like
    -log PIN. The likelihood of the observation cancels that, and leaves the normaliser of a Gaussian increment.
    So this part is never sampled, and nothing in the loss depends on the data's unit but a constant.
    """

    def __init__(self, bridge: Bridge, prior: Prior, first: Root, last: Root) -> None:
        super().__init__(bridge, prior, last)
        self._levels = tuple((end.scale.abs() * self._length.sqrt()).log() for end in (first, last))
        self._sign = last.scale.sign() if last.correlation is not WHITE else None
        self._triangles = _changing_correlation(first.correlation, last.correlation)
        if self._triangles is None:
            self._colour = _square(last.correlation, self.x0)
        else:
            self._colour = Matrix("g", self._triangles[1], self.x0.shape[1:])

    def _scale(self, place: Place, curve: Sloped) -> Sloped:
        scale = self._form.pinned_scale(place, curve, self._levels)
        return scale if self._sign is None else Sloped(self._sign * scale.value, self._sign * scale.slope)

    def _correlation(self, place: Place) -> Correlation:
        if self._triangles is None:
            return self._colour
        return Matrix("g", torch.lerp(*self._triangles, place.a.reshape(-1, 1, 1)), self.x0.shape[1:])

    def _offset_slope(self, place: Place, mean: Tensor, root: Root, eps: Tensor, t: Tensor) -> Tensor | None:
        turning = super()._offset_slope(place, mean, root, eps, t)
        if self._triangles is None:
            return turning
        first, last = self._triangles
        change = root.scale * Matrix("g", last - first, self.x0.shape[1:]).apply(eps)
        return change if turning is None else change + turning

    def _known(self, place: Place, eps: Tensor) -> Tensor:
        if self._triangles is not None:  # weights go by g's columns, not the triangle's
            eps = self._gathered.correlation.solve(self._colour.apply(eps))
        return eps.square() * (place.a.square() / (2 * (PIN**2 + place.w) * self._length))

    def _closed_form(self, weights: Tensor | None, generator: Generators) -> Tensor:
        constant = math.log(2 * math.pi) / 2
        if self._bridge.delta is not None:  # as for a larger delta, the constant likelihood is left out
            constant = -math.log(self._bridge.delta) - 0.5
        terms = torch.full_like(self.x0, constant)
        if self._bridge.correlation is WHITE or self._prior.sde.operator is not None:  # or c is in another unit
            for end, level in zip(self._form.ends(), self._levels, strict=False):
                terms = terms + LEVEL_WEIGHT * (end - level).square().log1p()
        return total(terms, weights) + self._gathered.weighted_log_det(self.x0, weights, generator)


def _changing_correlation(first: Correlation, last: Correlation) -> tuple[Tensor, Tensor] | None:
    """Cholesky factors at both ends, unless one map serves throughout. A line between two such is never singular."""
    if not isinstance(first, Matrix) or not isinstance(last, Matrix):
        return None
    if len(last.matrix) == 1 and torch.equal(first.matrix, last.matrix):
        return None
    return first.triangular, last.triangular
