"""The score, the posterior's drift and the SDE Matching loss."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ..equations.derivatives import unit_vectors
from .bridge import Bridge
from .checks import broadcasts, require, require_finite, require_layout
from .posterior import Posterior
from .prior import Prior
from .times import Times, require_within

Divergence = Literal["auto", "exact", "estimate"]
Generators = torch.Generator | Sequence[torch.Generator] | None

# "auto" takes div D exactly up to this many components, at one pass through g each.
EXACT_UP_TO = 16


def score(posterior: Posterior, z: Tensor, t: Times) -> Tensor:
    """The gradient of the posterior's log density at z, like z. t is a number or one time per member."""
    _require_posterior(posterior)
    return posterior._score(z, posterior._checked_times("z", z, t))


def posterior_drift(
    sde: Any,
    posterior: Posterior,
    eps: Tensor,
    t: Times,
    *,
    divergence: Divergence = "exact",
    generator: Generators = None,
) -> tuple[Tensor, Tensor]:
    """The state z = F(eps, t), and there the drift f under which the SDE's noise keeps the posterior's marginals.

    For an Ito SDE, f = dF/dt + 1/2 D score + 1/2 div D, with D = g g^T. For a Stratonovich SDE, f is the
    Stratonovich drift of that process. g may be singular. For the drift at a given z, pass
    `posterior.inverse(z, t)` as eps. The arguments are those of `loss`, and both results are like eps.
    """
    _require_posterior(posterior)
    t = posterior._checked_times("eps", eps, t)
    exact = _is_exact(divergence, eps)
    z, f, prior = _drift_without_divergence(sde, posterior, eps, t)
    if prior.state_dependent:
        f = f + prior.divergence_term(_probes(eps, exact, generator))
    require_finite("The posterior's drift", f)
    return z, f


def loss(
    sde: Any,
    posterior: Posterior,
    *,
    t: Times | None = None,
    eps: Tensor | None = None,
    weights: Tensor | None = None,
    draws: int = 1,
    divergence: Divergence = "auto",
    generator: Generators = None,
) -> Tensor:
    """An unbiased estimate of the path KL from the posterior to the SDE over [t0, t1], in nats, of shape (B,).

    The integrand is 1/2 |g^-1 (f - h)|^2, summed over the state, where f is `posterior_drift` and h is the SDE's
    drift. Gradients reach both the SDE and the posterior. It also works under `torch.no_grad`.

    Args:
        sde: has `f(t, y)` and `g(t, y)` (or `f_and_g`), `noise_type` and `sde_type`; optionally `noise_operator`
            and `additive`. **t arrives with shape (B, 1, ..., 1)** and the state's dtype, so it broadcasts against y
            as the solver's 0-d time does; `t.reshape(-1).expand(len(y))` suits both. g must be invertible.
        posterior: a `Bridge`, an `Affine` or a `Flow`.
        t: a number or one time per member; the result is then the integrand there, times t1 - t0.
            By default times are drawn, and a `Bridge` draws more of them near its ends, at a smaller weight.
        eps: standard normal noise, (B, *state). Drawn by default.
        weights: non-negative factors, such as cell areas, on the squared components of g^-1 (f - h).
            They broadcast to the state and are not normalised.
        draws: how many draws of time (stratified) and noise to average. Each costs one call of the SDE.
        divergence: how to find div D when g depends on the state; otherwise it costs nothing. "exact" takes one
            pass through g per component. "estimate" takes two independent random probes, which leaves the loss and
            its gradient unbiased, and is exact for an element-wise diagonal g with white noise. "auto" is exact up to
            16 components.
        generator: the source of every random draw. By default, torch's global one. With one for each member,
            a member's loss does not depend on how the batch is split.
    """
    _require_posterior(posterior)
    if not isinstance(draws, int) or draws < 1:
        raise ValueError(f"draws must be a positive integer, not {draws!r}.")
    _warn_if_white_bridge(sde, posterior)
    like = posterior._template(t) if eps is None else eps
    require_layout("The posterior's state" if eps is None else "eps", like)
    exact, weights = _is_exact(divergence, like), _checked_weights(weights, like)
    t0, t1 = posterior.interval(like)

    total = like.new_zeros(len(like))
    for draw in range(draws):
        if t is None:
            fraction, importance = posterior._spread((draw + _random(torch.rand, t0, generator)) / draws)
            times, span = torch.lerp(t0, t1, fraction), (t1 - t0) * importance
        noise = _random(torch.randn, like, generator) if eps is None else eps
        times = posterior._checked_times("eps", noise, times if t is None else t)
        if t is not None:
            require_within(times, t0, t1)
            span = t1 - t0
        total = total + span.to(like.dtype) * _integrand(sde, posterior, noise, times, weights, exact, generator)
    require(total.isfinite(), "The loss is not finite", "g may be nearly singular, or the posterior's scale extreme.")
    return total / draws


def _integrand(
    sde: Any,
    posterior: Posterior,
    eps: Tensor,
    t: Tensor,
    weights: Tensor | None,
    exact: bool,
    generator: Generators,
) -> Tensor:
    _, f, prior = _drift_without_divergence(sde, posterior, eps, t)
    gap = f - prior.drift()

    def residual() -> Tensor:
        full = gap + prior.divergence_term(_probes(eps, exact, generator)) if prior.state_dependent else gap
        return prior.diffusion.solve(prior.g, full)

    first = residual()
    # The square of one noisy residual would add the probe's variance to the loss. Two independent ones do not.
    squares = first * (residual() if prior.state_dependent and not exact else first)
    if weights is not None:
        if squares.shape != eps.shape:
            raise ValueError("weights need one Brownian motion per component of the state, but g has more columns.")
        squares = squares * weights
    return squares.reshape(len(eps), -1).sum(1) / 2


def _drift_without_divergence(sde: Any, posterior: Posterior, eps: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Prior]:
    motion = posterior._motion(eps, t)
    require_finite("The posterior's time derivative", motion.velocity)
    prior = Prior(sde, motion.z, t)
    return motion.z, motion.velocity + prior.score_term(motion.score), prior


def _random(sampler: Any, like: Tensor, generator: Generators) -> Tensor:
    if isinstance(generator, Sequence):
        if len(generator) != len(like):
            raise ValueError(f"generator holds {len(generator)} generators, but the state has {len(like)} members.")
        return torch.stack([_random(sampler, row, own) for row, own in zip(like, generator, strict=True)])
    device = like.device if generator is None else generator.device
    return sampler(like.shape, dtype=like.dtype, device=device, generator=generator).to(like.device)


def _probes(like: Tensor, exact: bool, generator: Generators) -> Iterable[Tensor]:
    """Every unit vector, or one vector of random signs."""
    if exact:
        return (unit.expand_as(like) for unit in unit_vectors(like))
    return [(_random(torch.rand, like, generator) < 0.5).to(like.dtype) * 2 - 1]


def _is_exact(divergence: Divergence, like: Tensor) -> bool:
    if divergence not in ("auto", "exact", "estimate"):
        raise ValueError(f"divergence is {divergence!r}, but must be 'auto', 'exact' or 'estimate'.")
    return divergence == "exact" or (divergence == "auto" and like[0].numel() <= EXACT_UP_TO)


def _checked_weights(weights: Tensor | None, like: Tensor) -> Tensor | None:
    if weights is None:
        return None
    weights = torch.as_tensor(weights, dtype=like.dtype, device=like.device)
    if not broadcasts(weights.shape, like.shape):
        raise ValueError(
            f"weights have shape {tuple(weights.shape)}, which does not broadcast to the state's, {tuple(like.shape)}."
        )
    require((weights.isfinite() & (weights >= 0)).all(), "weights must be finite and non-negative")
    return weights


def _require_posterior(posterior: Any) -> None:
    if not isinstance(posterior, Posterior):
        raise TypeError(f"posterior must be a matching.Bridge, Affine or Flow, but is {type(posterior).__name__}.")


def _warn_if_white_bridge(sde: Any, posterior: Posterior) -> None:
    if (
        isinstance(posterior, Bridge)
        and posterior.correlation.white
        and getattr(sde, "noise_operator", None) is not None
    ):
        warnings.warn(
            "The SDE's noise is correlated but the Bridge's is white, so the bridge cannot fit the SDE and the fit "
            "will be biased. Build it with noise_operator=sde.noise_operator.",
            stacklevel=3,
        )
