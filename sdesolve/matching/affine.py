"""A Gaussian posterior whose mean and covariance are any smooth function of time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, LowRankMultivariateNormal, MultivariateNormal, Normal

from ..equations.derivatives import Tensors, with_rates
from .audit import Trial, is_due, require_smooth
from .checks import NumericalError, field, pair, require, require_finite
from .correlation import WHITE, LowRank, correlation_of
from .posterior import Gaussian, Motion
from .root import Root
from .times import Times, as_times, for_user

Marginal = tuple[Tensor | float, Tensor | float] | Distribution


def _mean_and_scale(marginal: Any) -> tuple[Any, Any]:
    """The mean and the diagonal part of any marginal that an `Affine` takes."""
    while isinstance(marginal, Independent):
        marginal = marginal.base_dist
    if isinstance(marginal, Normal):
        return marginal.loc, marginal.scale
    if isinstance(marginal, LowRankMultivariateNormal):
        return marginal.loc, marginal.cov_diag.sqrt()
    if isinstance(marginal, MultivariateNormal):
        return marginal.loc, marginal.scale_tril.diagonal(dim1=-2, dim2=-1)
    return pair("mean_and_scale", marginal, "(mean, scale) or a Gaussian of torch.distributions")


class Affine(Gaussian):
    """The Gaussian posterior z = m(t) + S(t) eps. Autograd supplies dm/dt and dS/dt.

    Args:
        mean_and_scale: maps t, of shape (B,), to (m, s) with s > 0. Each is a number, or has all the state's
            axes at full size or at size 1. For a state (B, d) with a full or low-rank covariance, it returns a
            `MultivariateNormal` or a `LowRankMultivariateNormal` of torch.distributions.
            A member's values may depend on its own time only.
        t0, t1: the interval that `loss` covers: numbers, or one time per member.
        like: a tensor with the shape, dtype and device of a batch of states, from which `loss` draws its noise.
            Without it, `loss` spends one more call of `mean_and_scale` to find them.
        noise_operator: a linear map L with an `.inverse`, for z = m + s * L(eps). Pass the SDE's own.
    """

    def __init__(
        self,
        mean_and_scale: Callable[[Tensor], Marginal],
        t0: Times = 0.0,
        t1: Times = 1.0,
        *,
        like: Tensor | None = None,
        noise_operator: Any = None,
    ) -> None:
        super().__init__(t0, t1, like)
        self.mean_and_scale = mean_and_scale
        self.correlation = correlation_of(noise_operator)

    def _marginal(self, t: Tensor, like: Tensor) -> tuple[Tensor, Root]:
        marginal = self.mean_and_scale(for_user(self._narrowed(t, like), like))
        m, s = _mean_and_scale(marginal)
        m, s = field("The posterior's mean", m, like), field("The posterior's scale", s, like)
        require_finite("The posterior's mean", m)
        require_finite("The posterior's scale", s)
        require(s > 0, "The posterior's scale is not positive", "Pass it through softplus or exp.", NumericalError)
        if not isinstance(marginal, MultivariateNormal | LowRankMultivariateNormal):
            return m, Root(s, self.correlation)
        if self.correlation is not WHITE or marginal.event_shape != like.shape[1:]:
            raise ValueError(f"A {type(marginal).__name__} needs a state of shape (B, d), and no noise_operator.")
        if isinstance(marginal, MultivariateNormal):
            return m, Root.of_matrix("The posterior's covariance", marginal.scale_tril.to(like), like.shape[1:])
        return m, Root(s, LowRank(marginal.cov_factor.to(like) / s[..., None]))

    def _motion(self, eps: Tensor, t: Tensor) -> Motion:
        roots = []

        def mean_and_offset(t: Tensor) -> Tensors:
            mean, root = self._marginal(t, eps)
            roots.append(root)
            return mean, root.apply(eps)

        (mean, offset), (mean_rate, offset_rate) = with_rates("mean_and_scale", mean_and_offset, t)
        self._audit(t, eps)
        return Motion(mean + offset, mean_rate + offset_rate, -roots[0].solve_transposed(eps))

    def _audit(self, t: Tensor, like: Tensor) -> None:
        def mean_and_offset(t: Tensor) -> Tensors:
            mean, root = self._marginal(t, like)
            return mean, root.apply(eps)

        with is_due(self.mean_and_scale) as due:
            if due:
                eps = Trial(like).normal(like)
                require_smooth("mean_and_scale", "t", mean_and_offset, *self._range_to_audit(t, like))

    def _template(self, t: Times | None) -> Tensor:
        if self.like is not None:
            return self.like
        times = (self.t0 + self.t1) / 2 if t is None else as_times("t", t, self.t0.device)
        try:
            with torch.no_grad():
                m, s = _mean_and_scale(self.mean_and_scale(times.reshape(-1).to(torch.get_default_dtype())))
                return torch.as_tensor(m + s)
        except RuntimeError as error:
            raise ValueError(
                "Could not find the state's shape by calling mean_and_scale. Give Affine like=, a tensor shaped as "
                "a batch of states, or give the loss eps=."
            ) from error
