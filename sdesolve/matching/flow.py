"""A posterior that is any smooth invertible map of noise."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..equations.derivatives import pull_back, recording, unit_vectors, watched, with_rates
from ..equations.layers import PrimitiveLayers, require_sound_graph
from .audit import Trial, is_due, require_inverse, require_smooth, require_smooth_between
from .checks import NumericalError, require, require_finite, same_shape
from .correlation import MATRIX_UP_TO
from .posterior import Motion, Posterior
from .sampling import components, total
from .times import Times, for_user

Map = Callable[[Tensor, Tensor], Tensor]

PROBES = 32  # for the check of log_det's slope, which is exact up to as many components


class Flow(Posterior):
    """The posterior z = F(eps, t), for any F that is smooth and invertible in eps.

    Autograd supplies dF/dt and the score, J^-T (-eps - grad log|det J|) with J = dF/d eps. By default J is built
    in full, at one backward pass per component, for up to 512. With `log_det`, the cost is a few passes at any size.

    Args:
        F: maps eps, (B, *state), and t, (B,), to z, like eps. Members must not interact.
        inverse: maps (z, t) to eps. `score`, `log_prob`, `posterior_sde` and `log_det` need it.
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
        self._given_forward, self._given_inverse, self._given_log_det = F, inverse, log_det

    def _call(self, function: Map, x: Tensor, t: Tensor) -> Tensor:
        return function(x, for_user(self._narrowed(t, x), x))

    def _sample(self, eps: Tensor, t: Tensor) -> Tensor:
        z = same_shape("F(eps, t)", self._call(self._given_forward, eps, t), eps)
        require_finite("F(eps, t)", z)
        return z

    def _noise(self, z: Tensor, t: Tensor) -> Tensor:
        if self._given_inverse is None:
            raise ValueError("This Flow has no inverse, which is needed here. Build it as Flow(F, inverse).")
        eps = same_shape("inverse(z, t)", self._call(self._given_inverse, z, t), z)
        require_finite("inverse(z, t)", eps)
        with torch.no_grad():
            error = (self._sample(eps, t) - z).abs()
            size = z.abs() + z.abs().mean()
            tolerance = max(1e-4, torch.finfo(z.dtype).eps ** (1 / 3)) * size  # room for an iterative inverse
            wrong = (error > tolerance) & (size > 0)
        require(~wrong, "inverse does not invert F: F(inverse(z, t), t) differs from z")
        return eps

    def _recorded(self, eps: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """A watched copy of eps, and z with the graph from it."""
        with recording(), PrimitiveLayers():
            eps = watched(eps)
            return eps, self._sample(eps, t)

    def _claimed_log_det(self, eps: Tensor, t: Tensor) -> Tensor:
        assert self._given_log_det is not None
        log_det = self._call(self._given_log_det, eps, t)
        if getattr(log_det, "shape", None) != t.shape:
            found = f"shape {tuple(log_det.shape)}" if isinstance(log_det, Tensor) else type(log_det).__name__
            raise ValueError(f"log_det returned {found}, but needs one value a member, (B,).")
        return log_det.to(eps.dtype)

    def _log_det(self, eps: Tensor, t: Tensor) -> Tensor:
        if self._given_log_det is None:
            log_det = _log_det_of(_jacobian(*self._recorded(eps, t)))
        else:
            log_det = self._claimed_log_det(eps, t)
        self._audit(eps, t)
        return log_det

    def _score(self, z: Tensor, t: Tensor) -> Tensor:
        return self._score_of_draw(*self._recorded(self._noise(z, t), t), t)

    def _motion(self, eps: Tensor, t: Tensor) -> Motion:
        with recording():
            eps = watched(eps)
            (z,), (velocity,) = with_rates("F", lambda t: (self._sample(eps, t),), t)
        motion = Motion(z, velocity, self._score_of_draw(eps, z, t))
        return motion if torch.is_grad_enabled() else Motion(z.detach(), velocity.detach(), motion.score)

    def _score_of_draw(self, eps: Tensor, z: Tensor, t: Tensor) -> Tensor:
        """The score at z = F(eps, t), where z carries the graph from eps."""
        if self._given_log_det is None:
            with recording():
                jacobian = _jacobian(eps, z)
                log_det = _log_det_of(jacobian)
            slope = -eps - _slope(log_det, eps)
            score = torch.linalg.solve(jacobian.mT, slope.reshape(len(eps), -1, 1)).reshape(eps.shape)
        else:
            with recording(), PrimitiveLayers():
                log_det = self._claimed_log_det(eps, t)
            score = self._inverse_transposed(z, t)(-eps - _slope(log_det, eps))
        self._audit(eps, t)
        return score

    def _inverse_transposed(self, z: Tensor, t: Tensor) -> Callable[[Tensor], Tensor]:
        """Multiplication by J^-T, through the inverse."""
        with recording(), PrimitiveLayers():
            z = watched(z)
            noise = self._noise(z, t)

        def multiply(v: Tensor) -> Tensor:
            product = pull_back([noise], z, [v])
            if product is None:
                raise ValueError("With log_det, inverse must be differentiable by autograd.")
            return product

        return multiply

    def _audit(self, like: Tensor, t: Tensor) -> None:
        with is_due(self._given_forward, self._given_inverse, self._given_log_det) as due:
            if not due:
                return
            trial, t = Trial(like), t.detach()
            eps, other = trial.normal(like), trial.normal(like)
            require_smooth("F", "t", lambda t: (self._sample(eps, t),), *self._range_to_audit(t, like))
            require_smooth_between("F", "eps", lambda eps: self._sample(eps, t), eps, other)
            if self._given_log_det is not None:
                require_inverse("F", lambda eps: self._sample(eps, t), lambda z: self._noise(z, t), like)
                self._audit_log_det(trial, eps, t)

    @torch.no_grad()
    def _audit_log_det(self, trial: Trial, eps: Tensor, t: Tensor) -> None:
        """Compare log_det's slope by eps with that of tr(J^-1 dJ), and for a small state its value with J's."""
        eps, z = trial.call(self._recorded, eps, t)
        with recording(), PrimitiveLayers():
            claimed = self._claimed_log_det(eps, t)
        inverse_transposed = self._inverse_transposed(z, t)
        exact = components(eps) <= PROBES
        vectors = unit_vectors(eps) if exact else (trial.normal(eps).sign() for _ in range(PROBES))
        terms = []
        for v in vectors:
            dual = inverse_transposed(v.expand_as(eps))
            with recording():
                row = pull_back([z], eps, [dual])
                assert row is not None
                terms.append(_slope(total(row * v), eps).detach())
        slopes = torch.stack(terms)
        slope = slopes.sum(0) if exact else slopes.mean(0)
        sampling_error = 0 if exact else slopes.std(0).norm() / PROBES**0.5
        wrong = (_slope(claimed, eps) - slope).norm() > 3 * sampling_error + trial.precision ** (1 / 3) * eps.norm()
        if not wrong and components(eps) <= MATRIX_UP_TO:
            true = _log_det_of(_jacobian(eps, z))
            wrong = not trial.agree(claimed, true, scale=true.abs() + 1)
        if wrong:
            raise ValueError("log_det is not log|det dF/d eps|, or is not differentiable by autograd.")


def _jacobian(eps: Tensor, z: Tensor) -> Tensor:
    """dz/d eps for each member, (B, d, d)."""
    if components(z) > MATRIX_UP_TO:
        raise ValueError(
            f"A Flow without log_det builds its Jacobian in full, for up to {MATRIX_UP_TO} components, but the state "
            f"has {components(z)}. Give it inverse and log_det, or use Affine if F is affine in eps."
        )
    rows = []
    for unit in unit_vectors(z):
        row = pull_back([z], eps, [unit.expand_as(z)])
        if row is None:
            raise ValueError("F is not invertible: autograd finds no path from eps to its result.")
        rows.append(row.reshape(len(z), -1))
    jacobian = torch.stack(rows, dim=1)
    require_sound_graph("F", [z], jacobian, since=0)
    return jacobian


def _log_det_of(jacobian: Tensor) -> Tensor:
    log_det = torch.linalg.slogdet(jacobian).logabsdet
    require(log_det.isfinite(), "F is not invertible: its Jacobian by eps is singular", error=NumericalError)
    return log_det


def _slope(values: Tensor, eps: Tensor) -> Tensor:
    """The gradient of each member's value by its own eps."""
    slope = pull_back([values], eps, [torch.ones_like(values)])
    return torch.zeros_like(eps) if slope is None else slope
