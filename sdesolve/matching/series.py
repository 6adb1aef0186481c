"""A posterior over a whole series of noisy, partial and irregular observations."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributions import Distribution, MultivariateNormal

from ..checks import check_choice
from .checks import NumericalError, broadcasts, require, require_finite, require_initial, require_layout, seen_entries
from .correlation import WHITE
from .linearisation import Blocks, Linearisation
from .posterior import Gaussian, Motion, Posterior
from .prior import Prior
from .root import Root
from .sampling import Generators, draw
from .smoother import Belief, Evidence, Stretch, each, smooth
from .times import Times, require_within, series_times

FULL_UP_TO = 32  # components, for covariance="auto". A full covariance costs their cube at every observation


def _cholesky(covariance: Tensor, members: int) -> Tensor:
    root, failed = torch.linalg.cholesky_ex((covariance + covariance.mT) / 2)
    repair = "The drift may be far too unstable for these gaps, or the evidence's scale far too small."
    definite = failed.view(members, -1) == 0
    require(definite, "The posterior's covariance is not positive definite", repair, NumericalError)
    return root


class _Stretches(Gaussian):
    """Marginals from one stretch for each member."""

    _blocks: Blocks

    @abstractmethod
    def _stretch(self, t: Tensor) -> Stretch:
        """The stretch in which each member is at its time."""

    def _marginal(self, t: Tensor, like: Tensor) -> tuple[Tensor, Root]:
        marginal, _ = self._stretch(t).at(self._blocks.number(t))
        return _mean_and_root(marginal, like)

    def _motion(self, eps: Tensor, t: Tensor) -> Motion:
        # Under the linear SDE the posterior's drift is known. The velocity is that drift less its own score term.
        stretch = self._stretch(t)
        (A, b, D), (marginal, later) = stretch.sde, stretch.at(self._blocks.number(t))
        root, noise = _cholesky(marginal.covariance, len(eps)), self._blocks.vector(eps)
        z = marginal.mean + root.bmm(noise)
        score = -torch.linalg.solve_triangular(root.mT, noise, upper=True)
        pull = later.pull - later.precision.bmm(z)
        steering = D.bmm(pull)
        velocity = A.bmm(z) + b + steering - D.bmm(score) / 2
        linear_integrand = pull * steering / 2
        return Motion(*(part.reshape(eps.shape).to(eps.dtype) for part in (z, velocity, score, linear_integrand)))


def _mean_and_root(marginal: Belief, like: Tensor) -> tuple[Tensor, Root]:
    mean = marginal.mean.reshape(like.shape).to(like.dtype)
    root = _cholesky(marginal.covariance, len(like)).to(like.dtype)
    if root.shape[-1] == 1:
        return mean, Root(root.reshape(like.shape), WHITE)
    return mean, Root.of_matrix("The posterior's covariance", root, like.shape[1:])


class _Pieces(_Stretches):
    """Every stretch of every member, as one batch. Only how the SDE differs from the linear one is sampled."""

    def __init__(self, stretches: Stretch, blocks: Blocks, like: Tensor) -> None:
        t0, t1 = (t.reshape(len(like), -1)[:, 0] for t in (stretches.t0, stretches.t1))
        t1 = torch.where(t1 > t0, t1, t0.nextafter(t0 + 1))  # an empty stretch is drawn from, but not counted
        super().__init__(t0, t1, like)
        self._stretches, self._blocks = stretches, blocks

    def _stretch(self, t: Tensor) -> Stretch:
        return self._stretches

    def _closed_form(self, weights: Tensor | None, generator: Generators) -> Tensor:
        like = self._template(None)
        return self._stretches.path_kl().view(len(like), -1).sum(1).to(like.dtype)

    def _spread(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Near a precise observation the integrand grows like 1 / (floor + a(1-a)), and so does this density.

        The floor is the variance of what comes after the stretch, as a share of the noise over it.
        """
        D, precision = self._stretches.sde.D.detach(), self._stretches.after.precision.detach()
        sharpness = (D * precision).sum((1, 2)).view(len(uniform), -1).amax(1) * (self.t1 - self.t0)
        floor = 1 / (sharpness + 1e-3)
        radius = (1 + 4 * floor).sqrt()
        reach = (1 + radius).log() - (4 * floor).log() / 2  # atanh(1 / radius)
        fraction = (1 + radius * torch.tanh(reach * (2 * uniform - 1))).clamp(0, 2) / 2
        return fraction, 4 * reach / radius * (floor + fraction * (1 - fraction))


class Series(_Stretches):
    """The posterior of an SDE's path over a whole series, from Gaussian evidence at each member's own times.

    The evidence at a time is `values ~ N(matrix @ z, scale^2)`. It is what that observation says by itself: an
    encoder's output, or for a linear decoder the observation and its noise. The posterior is that of the SDE,
    linearised between the times, given all the evidence. So it is smooth between observations and continuous at
    them, and exact for a linear model. Gradients reach the evidence and the SDE, whose f is differentiated twice.

    Args:
        sde: as for `loss`, with a state of shape (B, d).
        initial: the law of the state at each member's first time, from torch.distributions.
        times: (T,) or (B, T), never falling. NaN pads the end of a short series.
        values: (B, T, n). NaN marks a missing component.
        scale: positive. It broadcasts to `values`.
        mask: booleans like `values`, or (B, T). False marks what is missing too.
        matrix: (n, d). By default it is the identity.
        covariance: "full", or "diagonal", which ignores how the components act on each other and costs far less
            for a large state. "auto" is full up to 32 components.
        sweeps: the most times to linearise, each about the mean that the last one gave. A linear SDE needs one.

    Attributes:
        mean, variance: those of the state at each time, (B, T, d).
    """

    def __init__(
        self,
        sde: Any,
        initial: Distribution,
        times: Times,
        values: Tensor,
        scale: Tensor | float,
        *,
        mask: Tensor | None = None,
        matrix: Tensor | None = None,
        covariance: Literal["auto", "full", "diagonal"] = "auto",
        sweeps: int = 8,
    ) -> None:
        require_layout("values", values)
        check_choice("covariance", covariance, ("auto", "full", "diagonal"))
        if values.ndim != 3:
            raise ValueError(f"values has shape {tuple(values.shape)}, but needs (members, times, components).")
        if matrix is not None and (matrix.ndim != 2 or len(matrix) != values.shape[2]):
            raise ValueError(f"matrix has shape {tuple(matrix.shape)}, but needs ({values.shape[2]}, d).")
        if not isinstance(sweeps, int) or sweeps < 1:
            raise ValueError(f"sweeps must be a positive integer, not {sweeps!r}.")
        self.times, present = series_times(times, len(values), values.device)
        require(self.times[:, -1] > self.times[:, 0], "A series needs two different times")
        like = values.new_zeros(len(values), values.shape[2] if matrix is None else matrix.shape[1])
        super().__init__(self.times[:, 0], self.times[:, -1], like)
        full = covariance == "full" or (covariance == "auto" and like.shape[1] <= FULL_UP_TO)
        self._blocks = Blocks(full, like.shape[1], self.times.dtype)

        seen = seen_entries("values", values, mask, present)
        evidence = self._evidence(values, scale, seen, matrix)
        first = self._first_belief(initial, like)
        prior = Prior(sde, self.t1 - self.t0, copies=self.times.shape[1] - 1)
        linearisation = Linearisation(prior, self.times.mT, self._blocks)
        linear = linearisation.about(linearisation.best_path(first, evidence, like, sweeps))
        self._stretches, self._marginals = smooth(linear, self._blocks.number(self.times.mT), first, evidence)
        variance = self._marginals.covariance.diagonal(dim1=-2, dim2=-1)
        self.mean, self.variance = (self._by_member(x, like) for x in (self._marginals.mean, variance))
        require_finite("The posterior's mean", self.mean, "The drift may be far too unstable for these gaps.")

    def _by_member(self, x: Tensor, like: Tensor) -> Tensor:
        """One number for each time, member and component, as (B, T, d)."""
        return x.reshape(-1, *like.shape).transpose(0, 1).to(like.dtype)

    def _evidence(self, values: Tensor, scale: Tensor | float, seen: Tensor, matrix: Tensor | None) -> Evidence:
        scale = torch.as_tensor(scale, dtype=self.times.dtype, device=values.device)
        if not broadcasts(scale.shape, values.shape):
            raise ValueError(f"scale has shape {tuple(scale.shape)}, which does not broadcast to that of values.")
        scale = scale.expand_as(values).masked_fill(~seen, 1)
        require((scale > 0) & scale.isfinite(), "scale is not positive and finite", error=NumericalError)
        precision = (seen / scale.square()).transpose(0, 1)
        pull = precision * values.masked_fill(~seen, 0).transpose(0, 1)
        if matrix is None:
            return Evidence(self._blocks.vector(pull), self._blocks.diagonal_matrix(precision))
        if not self._blocks.full:
            raise ValueError("matrix mixes the components, which needs covariance='full'. Or pass an encoder's output.")
        matrix = matrix.to(pull)
        weighted = matrix.mT * precision[..., None, :]
        return Evidence(self._blocks.vector(pull @ matrix), self._blocks.matrix(weighted @ matrix))

    def _first_belief(self, initial: Distribution, like: Tensor) -> Belief:
        require_initial(initial, like)
        mean = self._blocks.vector(initial.mean.expand_as(like))
        if isinstance(initial, MultivariateNormal):
            covariance = self._blocks.matrix(initial.covariance_matrix.expand(*like.shape, -1))
        else:
            covariance = self._blocks.diagonal_matrix(initial.variance.expand_as(like))
        require_finite("The variance of initial", covariance)
        return Belief(mean.to(like.device), covariance.to(like.device))

    def _stretch(self, t: Tensor) -> Stretch:
        require_within(t, self.t0, self.t1)
        starts = self.times[:, :-1].contiguous()
        index = torch.searchsorted(starts, t.detach()[:, None].contiguous(), right=True)[:, 0] - 1
        members = torch.arange(len(t), device=t.device)
        rows = torch.arange(len(self._stretches.t0), device=t.device).view(starts.shape[1], len(t), -1)
        chosen = rows[index.clamp_min(0), members].flatten()
        return each(lambda x: x[chosen], self._stretches)

    def _first_marginal(self, like: Tensor) -> tuple[Tensor, Root]:
        chains = len(self._marginals.mean) // self.times.shape[1]
        return _mean_and_root(each(lambda x: x[:chains], self._marginals), like)

    def _motion(self, eps: Tensor, t: Tensor) -> Motion:
        return super()._motion(eps, t)._replace(known=None)

    def _pieces(self) -> tuple[Posterior, Tensor]:
        counted = self.times.diff(dim=1).mT > 0
        like = self._template(None).repeat(len(counted), 1)
        return _Pieces(self._stretches, self._blocks, like), counted

    def _samples(self, times: Tensor, like: Tensor, generator: Generators) -> Tensor:
        if not torch.equal(times, self.times):
            return super()._samples(times, like, generator)
        eps = self._blocks.vector(draw(torch.randn, self.mean, generator).transpose(0, 1))
        return self._by_member(self._marginals.mean + _cholesky(self._marginals.covariance, 1).bmm(eps), like)
