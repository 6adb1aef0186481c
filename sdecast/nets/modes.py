"""The eigenfunctions of a grid's Laplacian, in which a filter that treats all directions alike is a product.

On the globe they are close to spherical harmonics, on a torus they are waves, and on a region, cosines.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from ..data.grid import Grid

MOST_MODES = 129  # along an axis; odd, so that the sine and the cosine of a wave stay together
BANDS = 8
SHORTEST = 2.9  # the root of the eigenvalue of a chequerboard on square cells


def hats(values: Tensor, count: int, low: float, high: float) -> Tensor:
    """The weights, (*values.shape, count), that interpolate linearly between `count` even knots from low to high."""
    position = (values.clamp(low, high)[..., None] - low) / (high - low) * (count - 1)
    return (1 - (position - torch.arange(count)).abs()).clamp(min=0)


def cell_widths(grid: Grid) -> Tensor:
    """The width of each row's cells over their height: (y,)."""
    aspect = np.diff(grid.x).mean() / np.diff(grid.y).mean()
    shrinking = grid.weights()[:, 0] * np.cos(np.deg2rad(grid.y)).mean() if grid.spherical else np.ones(len(grid.y))
    return torch.from_numpy(aspect * shrinking)


def _stiffness(widths: Tensor, periodic: bool) -> Tensor:
    """Minus the second difference along an axis, with no flux through its ends."""
    identity = torch.eye(len(widths), dtype=torch.float64)
    edges = slice(None if periodic else -1)
    difference, between = (identity.roll(-1, 0) - identity)[edges], ((widths + widths.roll(-1)) / 2)[edges]
    return difference.T @ (between[:, None] * difference)


class Modes(nn.Module):
    """Transforms between fields, (batch, channel, y, x), and coefficients, (x mode, batch, channel, y mode).

    On grids of more than MOST_MODES cells a side, the shortest modes are left out.

    Attributes:
        kept: The number of modes over the number of cells.
        wavenumber: The root of each mode's eigenvalue, in radians per cell height: (x mode, y mode).
        bands: The weights that interpolate a gain between BANDS + 1 wavenumbers: (x mode, y mode, BANDS + 1).
    """

    along_x: Tensor
    analysis: Tensor
    synthesis: Tensor
    wavenumber: Tensor
    bands: Tensor

    def __init__(self, grid: Grid):
        super().__init__()
        widths, ones = cell_widths(grid), torch.ones(grid.shape[1], dtype=torch.float64)
        x_values, along_x = (part[..., :MOST_MODES] for part in torch.linalg.eigh(_stiffness(ones, grid.periodic[1])))
        root, y_stiffness = widths.sqrt()[:, None], _stiffness(widths, grid.periodic[0])
        values, vectors = [], []
        for x_value in x_values:
            value, vector = torch.linalg.eigh((y_stiffness + torch.diag(x_value / widths)) / root / root.T)
            values.append(value[:MOST_MODES])
            vectors.append(vector[:, :MOST_MODES].clone())
        along_y, wavenumber = torch.stack(vectors), torch.stack(values).clamp(min=0).sqrt()
        self.kept = wavenumber.numel() / math.prod(grid.shape)
        longest = 1.5 * math.pi / grid.shape[0]
        tensors = {
            "along_x": along_x,
            "analysis": along_y * root,
            "synthesis": (along_y / root).mT,
            "wavenumber": wavenumber,
            "bands": hats(
                (wavenumber + longest).log(), BANDS + 1, math.log(longest), math.log(1.2 * SHORTEST + longest)
            ),
        }
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.float().contiguous(), persistent=False)

    def analyse(self, fields: Tensor) -> Tensor:
        batch, channels, rows, columns = fields.shape
        waves = (self.along_x.T @ fields.reshape(-1, columns).T).view(-1, batch * channels, rows)
        return torch.bmm(waves, self.analysis).unflatten(1, (batch, channels))

    def synthesise(self, coefficients: Tensor) -> Tensor:
        waves = torch.bmm(coefficients.flatten(1, 2), self.synthesis)
        return (waves.flatten(1).T @ self.along_x.T).view(*coefficients.shape[1:3], -1, len(self.along_x))
