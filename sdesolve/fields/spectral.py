"""Products of doubly periodic fields without aliasing. Spectra are those of `rfft2` with norm="forward"."""

import functools

import torch
from torch import Tensor

from sdekernels import products

from .dispatch import kernels_apply, run_kernel

SMALLEST_COMPILED = 32 * 32
"""Cells. On fewer, torch's transforms are too quick to repay a second of compiling."""


def wavenumbers(shape: tuple[int, int]) -> Tensor:
    """(kx, ky) in radians per cell, shaped (2, y, x // 2 + 1), in float64. The y-Nyquist row counts as negative."""
    ky = torch.fft.fftfreq(shape[0], dtype=torch.float64)[:, None]
    kx = torch.fft.rfftfreq(shape[1], dtype=torch.float64)
    return 2 * torch.pi * torch.stack(torch.broadcast_tensors(kx, ky))


def dealiased_dot(a: Tensor, b: Tensor, shape: tuple[int, int]) -> Tensor:
    """The spectrum of a[0] b[0] + a[1] b[1], for spectra shaped (2, ..., y, x // 2 + 1) of fields of `shape`.

    The product is formed on a grid 3/2 as fine. It keeps the y-Nyquist row and drops the x-Nyquist column.
    """
    a, b = torch.broadcast_tensors(a, b)
    return _product(a, b, shape)


def advection(velocity: Tensor, q: Tensor, shape: tuple[int, int]) -> Tensor:
    """The spectrum of u dq/dx + v dq/dy, dealiased as in `dealiased_dot`, with lengths in cells.

    `q` is (..., y, x // 2 + 1). `velocity` stacks the spectra of u and v, each of which broadcasts with `q`.
    """
    if velocity.shape[1:] != q.shape:
        u, v, q = torch.broadcast_tensors(*velocity, q)
        velocity = torch.stack([u, v])
    return _product(velocity, q, shape)


def _product(a: Tensor, b: Tensor, shape: tuple[int, int]) -> Tensor:
    """A `b` with one axis fewer than `a` stands for its gradient."""
    ny, nx = shape
    if a.ndim < 3 or len(a) != 2 or a.shape[-2:] != (ny, nx // 2 + 1):
        needed = f"(2, ..., {ny}, {nx // 2 + 1})"
        raise ValueError(f"The spectra have shape {tuple(a.shape)}, but two components on this grid need {needed}.")
    shape, definition = (ny, nx), functools.partial(_definition, shape=(ny, nx))
    if ny * nx < SMALLEST_COMPILED or not kernels_apply(torch.complex64, a, b) or not products.has_kernel(shape):
        return definition(a, b)
    forward = functools.partial(products.product, shape=shape)
    return run_kernel(definition, forward, lambda seed, _, a, b: products.product_adjoint(a, b, seed, shape), a, b)


def _definition(a: Tensor, b: Tensor, shape: tuple[int, int]) -> Tensor:
    if b.ndim < a.ndim:
        b = (b[..., None, :, :] * _derivatives(shape, b.device, b.dtype)).movedim(-3, 0)
    (ny, nx), (py, px) = shape, (-(-3 * n // 2) for n in shape)
    low, high, columns = (ny + 1) // 2, ny // 2, (nx + 1) // 2

    def on_fine_grid(spectrum: Tensor) -> Tensor:
        top, bottom = spectrum[..., :columns].split([low, high], -2)
        padded = torch.cat([top, top.new_zeros(*top.shape[:-2], py - ny, columns), bottom], -2)
        return torch.fft.irfft(torch.fft.ifft(padded, dim=-2, norm="forward"), px, norm="forward")

    product = torch.fft.rfft((on_fine_grid(a) * on_fine_grid(b)).sum(0), norm="forward")[..., :columns]
    top, _, bottom = torch.fft.fft(product, dim=-2, norm="forward").split([low, py - ny, high], -2)
    return torch.nn.functional.pad(torch.cat([top, bottom], -2), (0, nx // 2 + 1 - columns))


@functools.lru_cache(16)
def _derivatives(shape: tuple[int, int], device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return (1j * wavenumbers(shape)).to(device, dtype)
