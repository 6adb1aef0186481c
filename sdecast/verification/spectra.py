"""How a field's power is spread over scales."""

import numpy as np
import torch
from torch import Tensor

from ..data.grid import Grid


def power_spectrum(fields: Tensor | np.ndarray, grid: Grid) -> np.ndarray:
    """The power at wavenumbers 0, 1, 2, ..., shaped (..., wavenumber), of fields shaped (..., y, x) on `grid`.

    A doubly periodic plane has shells of rounded |k|, in waves along its longer side. Any other grid has waves along
    x, averaged over its rows by area. Where x wraps, the powers add up to the field's mean square. Where it does
    not, each row loses its mean and is tapered, so that the jump between its ends does not swamp the small scales.
    """
    fields = torch.as_tensor(fields).double()
    rows, columns = grid.shape
    if fields.shape[-2:] != (rows, columns):
        raise ValueError(f"The fields have shape {tuple(fields.shape)}, but must end in the grid's, {grid.shape}.")
    if not all(grid.periodic):
        return power_along_x(fields, torch.from_numpy(grid.weights()).to(fields), grid.periodic[1]).cpu().numpy()
    height, width = rows * (grid.y[1] - grid.y[0]), columns * (grid.x[1] - grid.x[0])
    ky, kx = np.fft.fftfreq(rows, 1 / rows)[:, None], np.arange(columns // 2 + 1)
    shells = np.rint(max(height, width) * np.hypot(ky / height, kx / width)).astype(np.int64).ravel()
    power = _power(torch.fft.rfft2(fields, norm="forward"), columns).flatten(-2)
    total = power.new_zeros(*power.shape[:-1], int(shells.max()) + 1)
    return total.index_add_(-1, torch.from_numpy(shells).to(fields.device), power).cpu().numpy()


def power_along_x(fields: Tensor, weights: Tensor, wraps: bool) -> Tensor:
    """The rows' spectra, averaged with the cells' `weights`, which broadcast to `fields`. It is differentiable."""
    columns = fields.shape[-1]
    if not wraps:
        taper = torch.hann_window(columns + 2, periodic=False).to(fields)[1:-1]
        fields = (fields - fields.mean(-1, keepdim=True)) * taper / taper.square().mean().sqrt()
    return (_power(torch.fft.rfft(fields, norm="forward"), columns) * weights.mean(-1, keepdim=True)).mean(-2)


def _power(spectrum: Tensor, columns: int) -> Tensor:
    """The real FFT leaves out k < 0, so a wave that has such a twin counts twice."""
    has_twin = 2 * torch.arange(spectrum.shape[-1], device=spectrum.device) % columns > 0
    return (spectrum.real.square() + spectrum.imag.square()) * (1 + has_twin.to(torch.int8))


def wavenumbers(grid: Grid) -> tuple[str, np.ndarray, dict[str, str | int]]:
    """The coordinate of `power_spectrum`'s last axis. Shells above its attribute `resolved` are cut by the corners."""
    count = len(power_spectrum(np.zeros(grid.shape), grid))
    if all(grid.periodic):
        name, resolved = "wavenumber shell", max(grid.shape) // 2
    elif grid.periodic[1]:
        name, resolved = "zonal wavenumber", count - 1
    else:
        name, resolved = "waves across the region", count - 1
    return "wavenumber", np.arange(count), {"long_name": name, "resolved": resolved}
