"""The part of a drift that turns a Gaussian about its mean, and so leaves its marginals as they are.

z = m + S eps holds each draw on its own ray from the mean. If the SDE's paths circle that mean, the KL charges for
it, and the fit answers by slowing the rotation. Adding the velocity S A eps, for any antisymmetric A, changes no
marginal. With J the drift's Jacobian at the mean and G the noise, the best A is the antisymmetric part of G^-1 J G.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..equations.derivatives import pull_back, recording, watched
from ..equations.layers import PrimitiveLayers, require_sound_graph
from .root import Root

STEP = 0.05  # of the noise over the interval, for a drift that has no second derivative


@torch.no_grad()
def turned(drift: Callable[[Tensor], Tensor], mean: Tensor, noise: Root, eps: Tensor) -> Tensor:
    """A eps. It carries no gradient: the loss is stationary at the best A."""
    direction, dual = noise.apply(eps), noise.solve_transposed(eps)
    since = torch.autograd._get_sequence_nr()
    with recording(), PrimitiveLayers():
        z, dual = watched(mean.detach().expand_as(eps)), watched(dual)
        value = drift(z)
    try:
        with recording():
            pulled = pull_back([value], z, [dual])
        if pulled is None or not pulled.requires_grad:
            return torch.zeros_like(eps)
        require_sound_graph("f", [value], pulled, since)
        pushed = pull_back([pulled], dual, [direction])
    except (RuntimeError, ValueError):  # compiled code and custom kernels are differentiable once
        pulled = pull_back([value], z, [dual])
        pushed = (drift(z + STEP * direction) - drift(z - STEP * direction)) / (2 * STEP)
    if pulled is None or pushed is None:
        return torch.zeros_like(eps)
    return (noise.solve(pushed) - noise.apply_transposed(pulled).reshape(eps.shape)) / 2
