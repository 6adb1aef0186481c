"""What every posterior offers."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from .checks import require, require_layout, require_state, same_shape
from .times import Times, as_times, per_member


class Motion(NamedTuple):
    """A draw z = F(eps, t), its velocity dF/dt at fixed eps, and the score of the marginal at z."""

    z: Tensor
    velocity: Tensor
    score: Tensor


class Posterior(ABC):
    """Marginals on [t0, t1], given as an invertible map z = F(eps, t) of standard normal noise.

    The base of `Affine`, `Bridge` and `Flow`. Their private methods get checked input, with t of shape (B,).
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

    def interval(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """t0 and t1 for each member of the batch `like`."""
        return per_member("t0", self.t0, like), per_member("t1", self.t1, like)

    def _checked_times(self, name: str, state: Tensor, t: Times) -> Tensor:
        """Check a caller's state and time, and return the time of each member."""
        require_state(name, state)
        if self.like is not None:
            same_shape(name, state, self.like)
        return per_member("t", t, state)

    def _template(self, t: Times | None) -> Tensor:
        """A tensor with the shape, dtype and device of a batch of states."""
        if self.like is None:
            raise ValueError(
                f"The state's shape is unknown. Give {type(self).__name__} like=, a tensor shaped as a batch of "
                "states, or give the loss eps=."
            )
        return self.like

    def _spread(self, uniform: Tensor) -> tuple[Tensor, Tensor | float]:
        """Turn uniform draws into fractions of the interval, and give the inverse of their density."""
        return uniform, 1.0

    @abstractmethod
    def _sample(self, eps: Tensor, t: Tensor) -> Tensor: ...

    @abstractmethod
    def _noise(self, z: Tensor, t: Tensor) -> Tensor: ...

    @abstractmethod
    def _score(self, z: Tensor, t: Tensor) -> Tensor: ...

    @abstractmethod
    def _motion(self, eps: Tensor, t: Tensor) -> Motion: ...
