"""The evidence lower bound of a latent SDE: the likelihood of the observations, less two KL divergences."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, MultivariateNormal, Normal

from .bridge import Bridge
from .checks import broadcasts, require_finite, require_initial, seen_entries
from .objective import Divergence, loss, require_posterior
from .posterior import Gaussian, Posterior, log_standard_normal
from .sampling import Generators, components, draw, total
from .times import Times, require_within, series_times


def _unwrapped(distribution: Distribution) -> Distribution:
    """The distribution of each component, where it is one of independent components."""
    while isinstance(distribution, Independent):
        distribution = distribution.base_dist
    return distribution


def initial_kl(posterior: Posterior, initial: Distribution, *, generator: Generators = None) -> Tensor:
    """The KL divergence from the posterior's marginal at t0 to `initial`, in nats, (B,).

    It is exact for a Gaussian posterior and a `Normal` or `MultivariateNormal`, and otherwise an unbiased estimate.
    """
    require_posterior(posterior)
    like = posterior._template(None)
    require_initial(initial, like)
    initial, t0 = _unwrapped(initial), posterior.interval(like)[0]
    if isinstance(posterior, Gaussian) and isinstance(initial, Normal | MultivariateNormal):
        mean, root = posterior._first_marginal(like)
        if isinstance(initial, Normal):
            spread = total(root.variance(like) / initial.variance)
        else:
            spread = total(
                torch.linalg.solve_triangular(initial.scale_tril, root.as_matrix(like), upper=False).square()
            )
        entropy = root.log_det(like) + components(like) * math.log(2 * math.pi * math.e) / 2
        return spread / 2 - total(initial.log_prob(mean.expand_as(like))) - entropy
    eps = draw(torch.randn, like, generator)
    log_posterior = log_standard_normal(eps) - posterior._log_det(eps, t0)
    return log_posterior - total(initial.log_prob(posterior._sample(eps, t0)))


def elbo(
    sde: Any,
    posterior: Posterior,
    initial: Distribution,
    times: Times,
    values: Tensor,
    likelihood: Callable[[Tensor], Distribution],
    *,
    mask: Tensor | None = None,
    draws: int = 1,
    divergence: Divergence = "auto",
    generator: Generators = None,
) -> Tensor:
    """An unbiased estimate of the lower bound on log p(values), in nats, of shape (B,). Maximise it.

    Args:
        sde, draws, divergence, generator: as for `loss`.
        posterior: a `Series`, an `Affine` or a `Flow`, whose interval covers the times.
        initial: the law of the state at the posterior's t0, from torch.distributions.
        times: (T,) or (B, T), never falling. NaN pads the end of a short series.
        values: the observations, (B, T, ...). NaN marks a missing component.
        likelihood: maps states, (B, T, *state), to the distribution of `values`.
        mask: booleans like `values`, or (B, T). False marks what is missing too.
    """
    require_posterior(posterior)
    if isinstance(posterior, Bridge):
        raise TypeError("A Bridge has no latent ends: loss(sde, bridge) is its whole negative bound.")
    like = posterior._template(None)
    times, present = series_times(times, len(like), like.device)
    seen = seen_entries("values", values, mask, present)
    require_within(times, *(end[:, None] for end in posterior.interval(like)))

    bound = -loss(sde, posterior, draws=draws, divergence=divergence, generator=generator)
    bound = bound - initial_kl(posterior, initial, generator=generator)
    for _ in range(draws if seen.any() else 0):
        states = posterior._samples(times, like, generator)
        bound = bound + _log_likelihood(likelihood(states), values, seen) / draws
    require_finite("The bound", bound)
    return bound


def _log_likelihood(distribution: Any, values: Tensor, seen: Tensor) -> Tensor:
    if not isinstance(distribution, Distribution):
        raise TypeError(f"likelihood must return one of torch.distributions, not {type(distribution).__name__}.")
    distribution = _unwrapped(distribution)
    shape = distribution.batch_shape + distribution.event_shape
    if len(shape) != values.ndim or not broadcasts(shape, values.shape):
        raise ValueError(f"likelihood draws shape {tuple(shape)}, but values has shape {tuple(values.shape)}.")
    events = seen.reshape(*seen.shape[: len(distribution.batch_shape)], -1)
    whole = events.all(-1)
    if (events.any(-1) & ~whole).any():
        raise ValueError(
            f"A {type(distribution).__name__} cannot leave out some components of an observation. Give a likelihood "
            "with independent components, such as Normal."
        )
    # What is missing is stood in for by a value that was seen, which lies in the support and keeps gradients finite.
    stand_in = values[whole][0]
    log_prob = distribution.log_prob(torch.where(seen, values, stand_in))
    return total(log_prob.masked_fill(~whole, 0))
