"""Products of doubly periodic fields without aliasing. Spectra are those of `rfft2` with norm="forward"."""

import torch
from torch import Tensor


def wavenumbers(shape: tuple[int, int]) -> Tensor:
    """(kx, ky) in radians per cell, shaped (2, y, x // 2 + 1), in float64. The y-Nyquist row counts as negative."""
    ky = torch.fft.fftfreq(shape[0], dtype=torch.float64)[:, None]
    kx = torch.fft.rfftfreq(shape[1], dtype=torch.float64)
    return 2 * torch.pi * torch.stack(torch.broadcast_tensors(kx, ky))


def dealiased_dot(a: Tensor, b: Tensor, shape: tuple[int, int]) -> Tensor:
    """The spectrum of a[0] b[0] + a[1] b[1], for spectra shaped (2, ..., y, x // 2 + 1) of fields of `shape`.

    The product is formed on a grid 3/2 as fine. It keeps the y-Nyquist row and drops the x-Nyquist column.
    """
    (ny, nx), (py, px) = shape, (-(-3 * n // 2) for n in shape)
    low, high, columns = (ny + 1) // 2, ny // 2, (nx + 1) // 2

    def on_fine_grid(spectrum: Tensor) -> Tensor:
        top, bottom = spectrum[..., :columns].split([low, high], -2)
        padded = torch.cat([top, top.new_zeros(*top.shape[:-2], py - ny, columns), bottom], -2)
        return torch.fft.irfft(torch.fft.ifft(padded, dim=-2, norm="forward"), px, norm="forward")

    product = torch.fft.rfft((on_fine_grid(a) * on_fine_grid(b)).sum(0), norm="forward")[..., :columns]
    top, _, bottom = torch.fft.fft(product, dim=-2, norm="forward").split([low, py - ny, high], -2)
    return torch.nn.functional.pad(torch.cat([top, bottom], -2), (0, nx // 2 + 1 - columns))
