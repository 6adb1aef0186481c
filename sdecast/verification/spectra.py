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
    kx = np.arange(columns // 2 + 1)
    mirrored = torch.from_numpy(np.where(2 * kx % columns, 2.0, 1.0)).to(fields)  # The real FFT leaves out k < 0.
    if all(grid.periodic):
        height, width = rows * (grid.y[1] - grid.y[0]), columns * (grid.x[1] - grid.x[0])
        ky = np.fft.fftfreq(rows, 1 / rows)[:, None]
        shells = np.rint(max(height, width) * np.hypot(ky / height, kx / width)).astype(np.int64).ravel()
        power = (_squared(torch.fft.rfft2(fields, norm="forward")) * mirrored).flatten(-2)
        total = power.new_zeros(*power.shape[:-1], shells.max() + 1)
        return total.index_add_(-1, torch.from_numpy(shells).to(fields.device), power).cpu().numpy()
    if not grid.periodic[1]:
        taper = torch.hann_window(columns + 2, periodic=False).to(fields)[1:-1]
        fields = (fields - fields.mean(-1, keepdim=True)) * taper / taper.square().mean().sqrt()
    power = _squared(torch.fft.rfft(fields, norm="forward")) * mirrored
    return (power * torch.from_numpy(grid.weights().mean(1, keepdims=True)).to(fields)).mean(-2).cpu().numpy()


def _squared(spectrum: Tensor) -> Tensor:
    return spectrum.real.square() + spectrum.imag.square()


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
