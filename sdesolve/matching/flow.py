"""A posterior that is any smooth invertible map of noise."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..equations.derivatives import pull_back, recording, unit_vectors, watched, with_rates
from ..equations.layers import PrimitiveLayers, require_sound_graph
from .checks import require, require_finite, same_shape
from .posterior import Motion, Posterior
from .times import Times, narrowed

Map = Callable[[Tensor, Tensor], Tensor]


class Flow(Posterior):
    """The posterior z = F(eps, t), for any F that is smooth and invertible in eps.

    Autograd supplies dF/dt and the score, J^-T (-eps - grad log|det J|) with J = dF/d eps. By default J is built
    in full, at one backward pass per component of the state. With `log_det`, the cost is a few passes at any size.

    Args:
        F: maps eps, (B, *state), and t, (B,), to z, like eps. Members must not interact.
        inverse: maps (z, t) to eps. `score` and `log_det` need it; otherwise `loss` and `posterior_drift` do not.
        t0, t1: the interval that `loss` covers: numbers, or one time per member.
        like: a tensor with the shape, dtype and device of a batch of states, from which `loss` draws its noise.
        log_det: maps (eps, t) to log|det J|, of shape (B,).
    """

    def __init__(
        self,
        F: Map,
        inverse: Map | None = None,
        t0: Times = 0.0,
        t1: Times = 1.0,
        *,
        like: Tensor | None = None,
        log_det: Map | None = None,
    ) -> None:
        super().__init__(t0, t1, like)
        self._forward, self._inverse, self._log_det = F, inverse, log_det

    def _sample(self, eps: Tensor, t: Tensor) -> Tensor:
        z = same_shape("F(eps, t)", self._forward(eps, narrowed(t, eps)), eps)
        require_finite("F(eps, t)", z)
        return z

    def _noise(self, z: Tensor, t: Tensor) -> Tensor:
        if self._inverse is None:
            raise ValueError("This Flow has no inverse, which score and log_det need. Build it as Flow(F, inverse).")
        eps = same_shape("inverse(z, t)", self._inverse(z, narrowed(t, z)), z)
        require_finite("inverse(z, t)", eps)
        with torch.no_grad():
            error = (self._sample(eps, t) - z).abs()
            tolerance = max(1e-4, torch.finfo(z.dtype).eps ** (1 / 3)) * (1 + z.abs())  # room for an iterative inverse
        require(error <= tolerance, "inverse does not invert F: F(inverse(z, t), t) differs from z")
        return eps

    def _score(self, z: Tensor, t: Tensor) -> Tensor:
        eps = self._noise(z, t)
        with recording(), PrimitiveLayers():
            eps = watched(eps)
            z = self._sample(eps, t)
        return self._score_of_draw(eps, z, t)

    def _motion(self, eps: Tensor, t: Tensor) -> Motion:
        with recording():
            eps = watched(eps)
            (z,), (velocity,) = with_rates("F", lambda t: (self._sample(eps, t),), t)
        motion = Motion(z, velocity, self._score_of_draw(eps, z, t))
        return motion if torch.is_grad_enabled() else Motion(*(part.detach() for part in motion))

    def _score_of_draw(self, eps: Tensor, z: Tensor, t: Tensor) -> Tensor:
        """The score at z = F(eps, t), where z carries the graph from eps."""
        if self._log_det is None:
            with recording():
                jacobian = _jacobian(z, eps)
                log_det = torch.linalg.slogdet(jacobian).logabsdet
            require(log_det.isfinite(), "F is not invertible: its Jacobian by eps is singular")
            slope = _slope_of_log_density(eps, log_det)
            return torch.linalg.solve(jacobian.mT, slope.reshape(len(eps), -1, 1)).reshape(eps.shape)
        with recording(), PrimitiveLayers():
            log_det = self._log_det(eps, narrowed(t, eps))
            z = watched(z)
            noise = self._noise(z, t)
        if log_det.shape != t.shape:
            raise ValueError(f"log_det returned shape {tuple(log_det.shape)}, but needs one value a member, (B,).")
        score = pull_back([noise], z, [_slope_of_log_density(eps, log_det)])
        if score is None:
            raise ValueError("With log_det, inverse must be differentiable by autograd.")
        return score


def _jacobian(z: Tensor, eps: Tensor) -> Tensor:
    """dz/d eps for each member, (B, d, d)."""
    rows = []
    for unit in unit_vectors(z):
        row = pull_back([z], eps, [unit.expand_as(z)])
        if row is None:
            raise ValueError("F is not invertible: autograd finds no path from eps to its result.")
        rows.append(row.reshape(len(z), -1))
    jacobian = torch.stack(rows, dim=1)
    require_sound_graph("F", [z], jacobian, 0)
    return jacobian


def _slope_of_log_density(eps: Tensor, log_det: Tensor) -> Tensor:
    """The gradient by eps of log q(F(eps)) = log N(eps) - log|det J|."""
    slope = pull_back([log_det], eps, [torch.ones_like(log_det)])
    return -eps if slope is None else -eps - slope
