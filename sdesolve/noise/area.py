"""Approximations of the Levy area, given the increment W and the space-time area H (Davie, 2014; Foster, 2020)."""

from __future__ import annotations

from torch import Tensor


def _area(W: Tensor, H: Tensor, variance: Tensor | float, normals: Tensor) -> Tensor:
    mean = H.unsqueeze(-1) * W.unsqueeze(-2) - W.unsqueeze(-1) * H.unsqueeze(-2)
    return mean + (variance / 2) ** 0.5 * (normals - normals.transpose(-1, -2))


def davie_area(W: Tensor, H: Tensor, dt: Tensor | float, normals: Tensor) -> Tensor:
    """An antisymmetric (..., m, m) area with the right conditional mean and the right variance on average."""
    return _area(W, H, dt * dt / 12, normals)


def foster_area(W: Tensor, H: Tensor, dt: Tensor | float, normals: Tensor) -> Tensor:
    """An area whose conditional mean and conditional variance are both exact."""
    squares = H * H
    return _area(W, H, dt * dt / 20 + dt / 5 * (squares.unsqueeze(-1) + squares.unsqueeze(-2)), normals)
