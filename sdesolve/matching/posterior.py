"""What every posterior offers, and what the Gaussian ones share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .checks import require, require_layout, require_state, same_shape
from .prior import Prior
from .root import Root
from .sampling import Generators, components, draw, total
from .times import Times, as_times, is_within, narrowed, per_member


class Motion(NamedTuple):
    """A draw z = F(eps, t), a velocity that carries the marginals, and the score of the marginal at z.

    `known`, like z, is a part of the loss's integrand that is not sampled, since `_closed_form` holds its integral.
    """

    z: Tensor
    velocity: Tensor
    score: Tensor
    known: Tensor | None = None


def log_standard_normal(eps: Tensor) -> Tensor:
    return -(total(eps.square()) + components(eps) * math.log(2 * math.pi)) / 2


class Posterior(ABC):
    """Marginals on [t0, t1], given as an invertible map z = F(eps, t) of standard normal noise.

    The base of `Affine`, `Bridge`, `Flow` and `Series`. Their private methods get checked input, with t of shape (B,).
    """

    def __init__(self, t0: Times, t1: Times, like: Tensor | None) -> None:
        if like is not None:
            require_layout("like", like)
        device = like.device if like is not None else next((t.device for t in (t0, t1) if isinstance(t, Tensor)), "cpu")
        self.like = like
        self.t0, self.t1 = as_times("t0", t0, device), as_times("t1", t1, device)
        if like is not None:
            self.t0, self.t1 = self.interval(like)
        elif 1 != self.t0.numel() != self.t1.numel() != 1:
            raise ValueError(f"t0 holds {self.t0.numel()} times, but t1 holds {self.t1.numel()}.")
        require(self.t1 > self.t0, "t1 is not later than t0")

    def __call__(self, eps: Tensor, t: Times) -> Tensor:
        """The state z = F(eps, t), like eps. t is a number or one time per member."""
        return self._sample(eps, self._checked_times("eps", eps, t))

    def inverse(self, z: Tensor, t: Times) -> Tensor:
        """The noise that F maps to z at time t, like z."""
        return self._noise(z, self._checked_times("z", z, t))

    def log_prob(self, z: Tensor, t: Times) -> Tensor:
        """The log density of the marginal at time t, (B,)."""
        t = self._checked_times("z", z, t)
        eps = self._noise(z, t)
        return log_standard_normal(eps) - self._log_det(eps, t)

    def interval(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """t0 and t1 for each member of the batch `like`."""
        return per_member("t0", self.t0, like), per_member("t1", self.t1, like)

    def under(self, sde: Any) -> Posterior:
        """The posterior that `loss` uses with this SDE. Only a `Bridge` differs from itself."""
        return self._under(Prior(sde, self.t1 - self.t0))

    def _under(self, prior: Prior) -> Posterior:
        return self

    def _checked_times(self, name: str, state: Tensor, t: Times) -> Tensor:
        """Check a caller's state and time, and return the time of each member."""
        require_state(name, state)
        if self.like is not None:
            same_shape(name, state, self.like)
        return per_member("t", t, state)

    def _narrowed(self, t: Tensor, like: Tensor) -> Tensor:
        return narrowed(t, like, (self.t1 - self.t0).to(t.device))

    def _range_to_audit(self, t: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        """The interval, or the times in use if those show that it was left at its default."""
        t0, t1 = self.interval(like)
        if not is_within(t, t0, t1).all():
            t0, t1 = t.min().expand_as(t), t.max().expand_as(t)
        t0, t1 = self._narrowed(torch.stack([t0, t1]).detach(), like)
        return t0, t1

    def _template(self, t: Times | None) -> Tensor:
        """A tensor with the shape, dtype and device of a batch of states."""
        if self.like is None:
            raise ValueError(
                f"The state's shape is unknown. Give {type(self).__name__} like=, a tensor shaped as a batch of "
                "states, or give the loss eps=."
            )
        return self.like

    def _pieces(self) -> tuple[Posterior, Tensor | None]:
        """What `loss` draws from: itself, or K parts for each member as one batch, and which of them count, (K, B)."""
        return self, None

    def _spread(self, uniform: Tensor) -> tuple[Tensor, Tensor | float]:
        """Turn uniform draws into fractions of the interval, and give the inverse of their density."""
        return uniform, 1.0

    def _closed_form(self, weights: Tensor | None, generator: Generators) -> Tensor | float:
        """The terms of the loss that need no draw of a time."""
        return 0.0

    def _samples(self, times: Tensor, like: Tensor, generator: Generators) -> Tensor:
        """Independent draws at each of the times (B, T), as (B, T, *state)."""
        return torch.stack([self._sample(draw(torch.randn, like, generator), t) for t in times.unbind(1)], 1)

    @abstractmethod
    def _sample(self, eps: Tensor, t: Tensor) -> Tensor: ...

    @abstractmethod
    def _noise(self, z: Tensor, t: Tensor) -> Tensor: ...

    @abstractmethod
    def _log_det(self, eps: Tensor, t: Tensor) -> Tensor:
        """log|det dF/d eps|, (B,)."""

    @abstractmethod
    def _score(self, z: Tensor, t: Tensor) -> Tensor: ...

    @abstractmethod
    def _motion(self, eps: Tensor, t: Tensor) -> Motion: ...


class Gaussian(Posterior):
    """z = m(t) + S(t) eps, whose score is -S^-T eps."""

    def moments(self, t: Times) -> tuple[Tensor, Tensor]:
        """The mean and the variance of each component at time t, both like the state."""
        like = self._template(t)
        mean, root = self._marginal(per_member("t", t, like), like)
        return mean.expand_as(like), root.variance(like)

    @abstractmethod
    def _marginal(self, t: Tensor, like: Tensor) -> tuple[Tensor, Root]:
        """m, which broadcasts to the state, and S."""

    def _first_marginal(self, like: Tensor) -> tuple[Tensor, Root]:
        return self._marginal(self.interval(like)[0], like)

    def _sample(self, eps: Tensor, t: Tensor) -> Tensor:
        mean, root = self._marginal(t, eps)
        return mean + root.apply(eps)

    def _noise(self, z: Tensor, t: Tensor) -> Tensor:
        mean, root = self._marginal(t, z)
        return root.solve(z - mean)

    def _log_det(self, eps: Tensor, t: Tensor) -> Tensor:
        return self._marginal(t, eps)[1].log_det(eps)

    def _score(self, z: Tensor, t: Tensor) -> Tensor:
        mean, root = self._marginal(t, z)
        return -root.solve_transposed(root.solve(z - mean))
