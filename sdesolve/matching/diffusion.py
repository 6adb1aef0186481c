"""The noise term G dW of an SDE, as a linear map G for each noise type. D = G G^T.

`apply` and `apply_transposed` are linear in g, so they also serve for a derivative of g.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .checks import broadcasts, require
from .correlation import Correlation

_INFINITE = "The path KL is infinite unless noise reaches every direction of the state"


@dataclass(frozen=True)
class Diagonal:
    """G w = g * L(w), with w like the state."""

    correlation: Correlation

    def checked(self, g: Any, z: Tensor) -> Tensor:
        g = torch.as_tensor(g, dtype=z.dtype, device=z.device)
        if not broadcasts(g.shape, z.shape):
            raise ValueError(
                f"g returned shape {tuple(g.shape)}, but diagonal noise needs one that broadcasts to the state's, "
                f"{tuple(z.shape)}. For a matrix, set noise_type='general'."
            )
        return g.expand_as(z)

    def apply(self, g: Tensor, w: Tensor) -> Tensor:
        return g * self.correlation.apply(w)

    def apply_transposed(self, g: Tensor, x: Tensor) -> Tensor:
        return self.correlation.apply_transposed(g * x)

    def solve(self, g: Tensor, x: Tensor) -> Tensor:
        require(g != 0, "g is singular: it has a zero entry", f"{_INFINITE}: put a floor on g.")
        return self.correlation.solve(x / g)


@dataclass(frozen=True)
class Matrix:
    """G w = g @ w, with g of shape (B, *state, m) and w of shape (B, m)."""

    noise_type: str

    def checked(self, g: Any, z: Tensor) -> Tensor:
        g = torch.as_tensor(g, dtype=z.dtype, device=z.device)
        scalar = self.noise_type == "scalar"
        if g.shape[:-1] != z.shape or (scalar and g.shape[-1] != 1):
            wanted = ", ".join(map(str, (*z.shape, 1 if scalar else "m")))
            raise ValueError(
                f"g returned shape {tuple(g.shape)}, but {self.noise_type} noise needs ({wanted}). "
                "For one independent noise per component, set noise_type='diagonal'."
            )
        return g

    def apply(self, g: Tensor, w: Tensor) -> Tensor:
        return (_flat(g) * w.unsqueeze(1)).sum(2).reshape(g.shape[:-1])

    def apply_transposed(self, g: Tensor, x: Tensor) -> Tensor:
        return (_flat(g) * x.reshape(len(x), -1, 1)).sum(1)

    def solve(self, g: Tensor, x: Tensor) -> Tensor:
        """The shortest w with G w = x: like x if G is square, and (B, m) if it is wide."""
        G, target = _flat(g), x.reshape(len(x), -1, 1)
        d, m = G.shape[1:]
        if m < d:
            raise ValueError(
                f"g is singular: {self.noise_type} noise drives {d} components with {m} Brownian motion"
                f"{'s' if m > 1 else ''}. {_INFINITE}: use diagonal noise, or a matrix of rank {d}."
            )
        with torch.no_grad():
            # Rows of unit length, so that components in very different units do not look singular.
            spectrum = torch.linalg.svdvals(torch.nn.functional.normalize(G, dim=2, eps=torch.finfo(G.dtype).tiny))
        full_rank = spectrum[:, -1] > m * torch.finfo(G.dtype).eps * spectrum[:, 0]
        require(full_rank, f"g is singular: its rank is below {d}", f"{_INFINITE}: add a multiple of the identity.")
        if m == d:
            return torch.linalg.solve(G, target).reshape(x.shape)
        Q, R = torch.linalg.qr(G.mT)
        return (Q @ torch.linalg.solve_triangular(R.mT, target, upper=False)).squeeze(2)


def _flat(g: Tensor) -> Tensor:
    return g.reshape(len(g), -1, g.shape[-1])


def diffusion_of(sde: Any) -> Diagonal | Matrix:
    noise_type, operator = getattr(sde, "noise_type", None), getattr(sde, "noise_operator", None)
    if noise_type not in ("diagonal", "scalar", "additive", "general"):
        raise ValueError(
            f"sde.noise_type is {noise_type!r}, but must be 'diagonal', 'scalar', 'additive' or 'general'."
        )
    if noise_type == "diagonal":
        return Diagonal(Correlation(operator))
    if operator is not None:
        raise ValueError(f"noise_operator needs diagonal noise, not {noise_type}. Multiply it into the matrix g.")
    return Matrix(noise_type)
