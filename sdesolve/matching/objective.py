"""The score, the posterior's drift and the SDE Matching loss."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ..equations.coefficients import Coefficients
from ..equations.sde import SDE
from .checks import checked_weights, require_finite, require_layout
from .correlation import Matrix
from .posterior import Motion, Posterior
from .prior import Local, Prior, invertible
from .sampling import EXACT_UP_TO, Generators, components, draw, total
from .times import Times, column, per_member, require_within, slack

Divergence = Literal["auto", "exact", "estimate"]


def score(posterior: Posterior, z: Tensor, t: Times) -> Tensor:
    """The gradient of the posterior's log density at z, like z. t is a number or one time per member."""
    require_posterior(posterior)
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
    require_posterior(posterior)
    t = posterior._checked_times("eps", eps, t)
    exact = _is_exact(divergence, eps)
    motion, f, local = _drift_without_divergence(Prior(sde, posterior.t1 - posterior.t0), posterior, eps, t)
    if local.state_dependent:
        f = f + local.divergence_term(exact, generator)
    require_finite("The posterior's drift", f)
    return motion.z, f


def posterior_sde(sde: Any, posterior: Posterior) -> SDE:
    """The posterior as an SDE with the noise of `sde`. Started from a draw at t0, `sdeint` gives its paths.

    From a member's t1 on, the drift is that of `sde`, so the paths go on as forecasts. The drift pulls hard just
    before a precise observation: take method="euler", with many steps between observations.
    """
    require_posterior(posterior)
    posterior, coefficients = posterior.under(sde), Coefficients(sde)

    def f(t: Tensor, z: Tensor) -> Tensor:
        t0, t1 = posterior.interval(z)
        times = per_member("t", t.double().reshape(-1), z)
        inside = times < t1 - slack(t0, t1)
        if not inside.any():
            return coefficients.f(t, z)
        times = torch.where(inside, times, (t0 + t1) / 2)
        drift = posterior_drift(sde, posterior, posterior.inverse(z, times), times)[1]
        return drift if inside.all() else torch.where(column(inside, z), drift, coefficients.f(t, z))

    def g(t: Tensor, z: Tensor) -> Tensor:
        value = coefficients.g(t, z)
        return value.expand_as(z).unsqueeze(-1) if sde.noise_type == "scalar" else value

    return SDE(f, g, sde.noise_type, sde.sde_type, additive=coefficients.additive, noise_operator=coefficients.operator)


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
    drift. Gradients reach both the SDE and the posterior. For a `Bridge` between exact observations the result also
    holds the likelihood of x1, and so bounds -log p(x1 | x0) from above.

    Args:
        sde: has `f(t, y)` and `g(t, y)` (or `f_and_g`), `noise_type` and `sde_type`; optionally `noise_operator`
            and `additive`. **t arrives with shape (B, 1, ..., 1)**, so it broadcasts against y as the solver's 0-d
            time does; `t.reshape(-1).expand(len(y))` suits both. g must be invertible.
        posterior: a `Bridge`, a `Series`, an `Affine` or a `Flow`.
        t: a number or one time per member; the result is then the integrand there, times t1 - t0.
            By default times are drawn: more of them near observations, at a smaller weight.
        eps: standard normal noise, (B, *state). Drawn by default.
        weights: non-negative factors, such as cell areas, on the squared components of g^-1 (f - h).
            They broadcast to the state and are not normalised.
        draws: how many draws of time (stratified) and noise to average. Each costs one call of the SDE.
            For a `Series`, a draw takes one time between each pair of observations.
        divergence: how to find div D when g depends on the state; otherwise it costs nothing. "exact" takes one
            pass through g per component, or one in all if g's operations show it to be element-wise. "estimate" takes
            two independent random probes, which leaves the loss and its gradient unbiased. "auto" is exact up to
            16 components.
        generator: the source of every random draw. By default, torch's global one. With one for each member,
            a member's loss does not depend on how the batch is split.
    """
    require_posterior(posterior)
    if not isinstance(draws, int) or draws < 1:
        raise ValueError(f"draws must be a positive integer, not {draws!r}.")
    like = posterior._template(t) if eps is None else eps
    require_layout("The posterior's state" if eps is None else "eps", like)
    exact, weights = _is_exact(divergence, like), checked_weights(weights, like)
    length = posterior.t1 - posterior.t0

    posterior, counted = posterior._pieces() if t is None and eps is None else (posterior, None)
    copies = 1 if counted is None else len(counted)
    if counted is not None:
        if weights is not None:
            raise ValueError("A Series takes no weights: its loss is weighed against the likelihood of its evidence.")
        like = posterior._template(t)
        generator = list(generator) * copies if isinstance(generator, Sequence) else generator
    prior = Prior(sde, length, copies)
    posterior = posterior._under(prior)

    t0, t1 = posterior.interval(like)
    result = like.new_zeros(len(like))
    for stratum in range(draws):
        times, span = t, t1 - t0
        if times is None:
            fraction, importance = posterior._spread((stratum + draw(torch.rand, t0, generator)) / draws)
            times, span = torch.lerp(t0, t1, fraction), span * importance
        noise = draw(torch.randn, like, generator) if eps is None else eps
        times = posterior._checked_times("eps", noise, times)
        if t is not None:
            require_within(times, t0, t1)
        rate = _integrand(prior, posterior, noise, times, weights, exact, generator)
        result = result + span.to(like.dtype) * rate
    result = result / draws + posterior._closed_form(weights, generator)
    if counted is not None:
        result = result.view(counted.shape).masked_fill(~counted, 0).sum(0)
    require_finite("The loss", result, "g may be nearly singular, or the posterior's scale extreme.")
    return result


def _integrand(
    prior: Prior,
    posterior: Posterior,
    eps: Tensor,
    t: Tensor,
    weights: Tensor | None,
    exact: bool,
    generator: Generators,
) -> Tensor:
    motion, f, local = _drift_without_divergence(prior, posterior, eps, t)
    noise, gap = invertible(local.noise), f - local.drift()
    if weights is not None and isinstance(noise.correlation, Matrix) and noise.correlation.columns != components(eps):
        raise ValueError("weights need one Brownian motion per component of the state, but g has more columns.")
    prior.audit(t, motion.z, posterior.t0, posterior.t1)

    def residual() -> Tensor:
        return noise.solve(gap + local.divergence_term(exact, generator) if local.state_dependent else gap)

    first = residual()
    # The square of one noisy residual would add the probe's variance to the loss. Two independent ones do not.
    second = residual() if local.state_dependent and not exact else first
    halves = first * second / 2
    return total(halves if motion.known is None else halves - motion.known, weights)


def _drift_without_divergence(
    prior: Prior, posterior: Posterior, eps: Tensor, t: Tensor
) -> tuple[Motion, Tensor, Local]:
    motion = posterior._motion(eps, t)
    require_finite("The posterior's time derivative", motion.velocity)
    local = Local(prior, t, motion.z)
    return motion, motion.velocity + local.score_term(motion.score), local


def _is_exact(divergence: Divergence, like: Tensor) -> bool:
    if divergence not in ("auto", "exact", "estimate"):
        raise ValueError(f"divergence is {divergence!r}, but must be 'auto', 'exact' or 'estimate'.")
    return divergence == "exact" or (divergence == "auto" and components(like) <= EXACT_UP_TO)


def require_posterior(posterior: Any) -> None:
    if not isinstance(posterior, Posterior):
        found = type(posterior).__name__
        raise TypeError(f"posterior must be a matching.Bridge, Series, Affine or Flow, but is {found}.")
