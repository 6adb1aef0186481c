"""SDE Matching (Bartosh, Vetrov and Naesseth, 2025): fit an SDE to data without simulating it.

A posterior says where the state is at each time, as an invertible map of Gaussian noise. `loss` estimates
the path KL between the SDE that has those marginals and yours, from one time and one draw of noise::

    posterior = matching.Bridge(corrections, x0, x1, t0, t1)
    matching.loss(sde, posterior).mean().backward()

For noisy or partial observations, the posterior is a `Series` and the objective is `elbo`.
Axis 0 of every state is the member, and each member has a time of its own.
"""

from .affine import Affine
from .bound import elbo, initial_kl
from .bridge import Bridge
from .corrections import Polynomial
from .flow import Flow
from .objective import loss, posterior_drift, posterior_sde, score
from .posterior import Posterior
from .series import Series

__all__ = [
    "Affine",
    "Bridge",
    "Flow",
    "Polynomial",
    "Posterior",
    "Series",
    "elbo",
    "initial_kl",
    "loss",
    "posterior_drift",
    "posterior_sde",
    "score",
]
