"""Random draws, and the sums over a state that they estimate."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from ..equations.derivatives import unit_vectors

Generators = torch.Generator | Sequence[torch.Generator] | None

EXACT_UP_TO = 16
"""Up to this many components a trace is taken exactly, at one pass each. Above, it is estimated."""


def draw(sampler: Callable[..., Tensor], like: Tensor, generator: Generators) -> Tensor:
    """`torch.rand` or `torch.randn`, like a batch, from one generator or from one for each member."""
    if isinstance(generator, Sequence):
        if len(generator) != len(like):
            raise ValueError(f"generator holds {len(generator)} generators, but the state has {len(like)} members.")
        return torch.stack([draw(sampler, row, own) for row, own in zip(like, generator, strict=True)])
    device = like.device if generator is None else generator.device
    return sampler(like.shape, dtype=like.dtype, device=device, generator=generator).to(like.device)


def probes(like: Tensor, exact: bool, generator: Generators) -> Iterable[Tensor]:
    """Vectors v whose products v v^T sum to the identity: every unit vector, or on average one of random signs."""
    if exact:
        return (unit.expand_as(like) for unit in unit_vectors(like))
    heads = draw(torch.rand, like, generator) < 0.5
    return [2 * heads.to(like.dtype) - 1]


def components(like: Tensor) -> int:
    return like.shape[1:].numel()


def total(values: Tensor, weights: Tensor | None = None) -> Tensor:
    """Each member's weighted sum over the state, (B,)."""
    weighted = values if weights is None else values * weights
    return weighted.reshape(len(values), -1).sum(1)
