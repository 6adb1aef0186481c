"""Gaussian posteriors, z = m(t) + s(t) L eps, whose score has a closed form."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..equations.derivatives import Tensors, with_rates
from .checks import field, pair, require, require_finite
from .correlation import Correlation
from .posterior import Motion, Posterior
from .times import Times, as_times, narrowed


class Gaussian(Posterior):
    """The mathematics that `Affine` and `Bridge` share. They differ in where m and s come from."""

    def __init__(self, t0: Times, t1: Times, like: Tensor | None, noise_operator: Any) -> None:
        super().__init__(t0, t1, like)
        self.correlation = Correlation(noise_operator)

    @abstractmethod
    def _moments(self, t: Tensor, like: Tensor) -> Tensors:
        """(m, s), which broadcast to the state."""

    @abstractmethod
    def _moments_and_rates(self, t: Tensor, like: Tensor) -> tuple[Tensors, Tensors]:
        """(m, s) and (dm/dt, ds/dt)."""

    def _sample(self, eps: Tensor, t: Tensor) -> Tensor:
        m, s = self._moments(t, eps)
        return m + s * self.correlation.apply(eps)

    def _noise(self, z: Tensor, t: Tensor) -> Tensor:
        return self._noise_and_scale(z, t)[0]

    def _score(self, z: Tensor, t: Tensor) -> Tensor:
        return self._score_from(*self._noise_and_scale(z, t))

    def _motion(self, eps: Tensor, t: Tensor) -> Motion:
        (m, s), (dm, ds) = self._moments_and_rates(t, eps)
        coloured = self.correlation.apply(eps)
        return Motion(m + s * coloured, dm + ds * coloured, self._score_from(eps, s))

    def _noise_and_scale(self, z: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        m, s = self._moments(t, z)
        return self.correlation.solve((z - m) / s), s

    def _score_from(self, eps: Tensor, s: Tensor) -> Tensor:
        return -self.correlation.solve_transposed(eps) / s


class Affine(Gaussian):
    """The Gaussian posterior z = m(t) + s(t) * eps. Autograd supplies dm/dt and ds/dt.

    Args:
        mean_and_scale: maps t, of shape (B,), to (m, s) with s > 0. Each is a number, or has all the state's
            axes at full size or at size 1. A member's values may depend on its own time only.
        t0, t1: the interval that `loss` covers: numbers, or one time per member.
        like: a tensor with the shape, dtype and device of a batch of states, from which `loss` draws its noise.
            Without it, `loss` spends one more call of `mean_and_scale` to find them.
        noise_operator: a linear map L with an `.inverse`, for z = m + s * L(eps). Pass the SDE's own.
    """

    def __init__(
        self,
        mean_and_scale: Callable[[Tensor], tuple[Tensor | float, Tensor | float]],
        t0: Times = 0.0,
        t1: Times = 1.0,
        *,
        like: Tensor | None = None,
        noise_operator: Any = None,
    ) -> None:
        super().__init__(t0, t1, like, noise_operator)
        self.mean_and_scale = mean_and_scale

    def _moments(self, t: Tensor, like: Tensor) -> Tensors:
        m, s = pair("mean_and_scale", self.mean_and_scale(narrowed(t, like)), "(mean, scale)")
        m, s = field("The posterior's mean", m, like), field("The posterior's scale", s, like)
        require_finite("The posterior's mean", m)
        require_finite("The posterior's scale", s)
        require(s > 0, "The posterior's scale is not positive", "Pass it through softplus or exp.")
        return m, s

    def _moments_and_rates(self, t: Tensor, like: Tensor) -> tuple[Tensors, Tensors]:
        return with_rates("mean_and_scale", lambda t: self._moments(t, like), t)

    def _template(self, t: Times | None) -> Tensor:
        if self.like is not None:
            return self.like
        times = (self.t0 + self.t1) / 2 if t is None else as_times("t", t, self.t0.device)
        try:
            with torch.no_grad():
                moments = self.mean_and_scale(times.reshape(-1).to(torch.get_default_dtype()))
                m, s = pair("mean_and_scale", moments, "(mean, scale)")
                return torch.as_tensor(m + s)
        except RuntimeError as error:
            raise ValueError(
                "Could not find the state's shape by calling mean_and_scale. Give Affine like=, a tensor shaped as "
                "a batch of states, or give the loss eps=."
            ) from error
