"""The dealiased product a[0] b[0] + a[1] b[1] of spectra, and its adjoint.

With `gradient`, b is one field's spectrum and stands for its two derivatives, in units of one cell.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .fourier import Complex, FineGrid, lanes_for
from .launch import native_lanes, routine, row_major

if TYPE_CHECKING:
    from .language import Number, Pointer, Writer


class _Spectra:
    """Reads and writes spectra as `rfft2` lays them out."""

    def __init__(self, k: Writer, shape: tuple[int, int]) -> None:
        ny, nx = shape
        self.k, self.ny, self.row, self.size = k, ny, nx + 2, ny * (nx + 2)
        self._kx = k.table([math.tau * i / nx for i in range(nx // 2)])
        self._ky = k.table([math.tau * (i / ny - (2 * i >= ny)) for i in range(ny)])

    def read(self, spectrum: Pointer, row: Number, column: Number) -> Complex:
        k, at = self.k, row * self.row + column * 2
        low, high = spectrum[at], spectrum[at + k.lanes]
        return Complex(*(k.shuffle(low, high, range(part, 2 * k.lanes, 2)) for part in (0, 1)))

    def write(self, spectrum: Pointer, row: Number, column: Number, z: Complex) -> None:
        k, at = self.k, row * self.row + column * 2
        for half in 0, k.lanes:
            spectrum[at + half] = k.shuffle(z.re, z.im, [(half + i) // 2 + i % 2 * k.lanes for i in range(k.lanes)])

    def clear_nyquist(self, spectrum: Pointer) -> None:
        for row in self.k.range(self.ny):
            for back in 1, 2:
                spectrum.put((row + 1) * self.row - back, 0)

    def derivative(self, axis: int, row: Number, column: Number, z: Complex) -> Complex:
        return z.times_i().scaled(self._ky.splat(row) if axis else self._kx[column])

    def reader(self, spectrum: Pointer, axis: int | None = None) -> Callable[[Number, Number], Complex]:
        if axis is None:
            return lambda *at: self.read(spectrum, *at)
        return lambda row, column: self.derivative(axis, row, column, self.read(spectrum, row, column))


def _write_product(k: Writer, shape: tuple[int, int], gradient: bool) -> None:
    """out = down(up(a[0]) up(b[0]) + up(a[1]) up(b[1])), where `up` takes a spectrum to the finer grid."""
    (a, b, out), (count,) = k.pointers(3), k.integers(1)
    grid, spectra = FineGrid(k, shape), _Spectra(k, shape)
    total, left, right = (k.scratch(grid.cells) for _ in range(3))
    for item in k.items():
        first, second = item * spectra.size, (item + count) * spectra.size
        for axis, start in enumerate((first, second)):
            grid.synthesise(left if axis else total, spectra.reader(a + start))
            grid.synthesise(right, spectra.reader(b + first, axis) if gradient else spectra.reader(b + start))
            for i in k.range(grid.cells, k.lanes):
                total[i] = total[i] + left[i] * right[i] if axis else total[i] * right[i]
        grid.analyse(total, lambda row, column, z, target=out + first: spectra.write(target, row, column, z))  # type: ignore[misc]
        spectra.clear_nyquist(out + first)


def _write_adjoint(k: Writer, shape: tuple[int, int], gradient: bool) -> None:
    """Each transform's adjoint is the other one, but for a weight of 2 on the columns that stand for two modes."""
    (a, b, seed, for_a, for_b), (count,) = k.pointers(5), k.integers(1)
    grid, spectra = FineGrid(k, shape), _Spectra(k, shape)
    weight = k.table([1] + [2] * (shape[1] // 2 - 1))
    inverse_weight = k.table([1] + [0.5] * (shape[1] // 2 - 1))
    common, field = k.scratch(grid.cells), k.scratch(grid.cells)

    def pull_back(other: Callable[[Number, Number], Complex], target: Pointer, axis: int | None = None) -> None:
        def write(row: Number, column: Number, z: Complex) -> None:
            z = z.scaled(weight[column])
            if axis is not None:
                z = (spectra.read(target, row, column) if axis else Complex(0, 0)) - spectra.derivative(
                    axis, row, column, z
                )
            spectra.write(target, row, column, z)

        grid.synthesise(field, other)
        for i in k.range(grid.cells, k.lanes):
            field[i] = field[i] * common[i]
        grid.analyse(field, write)
        spectra.clear_nyquist(target)

    def one(first: Number, second: Number) -> None:
        grid.synthesise(common, lambda *at: spectra.read(seed + first, *at).scaled(inverse_weight[at[1]]))
        for axis, start in enumerate((first, second)):
            offset, derivative = (first, axis) if gradient else (start, None)
            pull_back(spectra.reader(b + offset, derivative), for_a + start)
            pull_back(spectra.reader(a + start), for_b + offset, derivative)

    for item in k.items():
        one(item * spectra.size, (item + count) * spectra.size)


def has_kernel(shape: tuple[int, int]) -> bool:
    return lanes_for(shape, native_lanes()) > 0


def product(a: Tensor, b: Tensor, shape: tuple[int, int]) -> Tensor:
    """For complex64 spectra: a is (2, ..., y, x // 2 + 1), and b is like a, or like a[0] for a gradient."""
    out = a.new_empty(a.shape[1:])
    count = math.prod(out.shape[:-2])
    launch = routine(_write_product, lanes_for(shape, native_lanes()), shape, b.ndim < a.ndim)
    launch(count, row_major(a), row_major(b), out, count)
    return out


def product_adjoint(a: Tensor, b: Tensor, seed: Tensor, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The gradients for a and b, from that for their product."""
    for_a, for_b = (torch.empty_like(x, memory_format=torch.contiguous_format) for x in (a, b))
    count = math.prod(seed.shape[:-2])
    launch = routine(_write_adjoint, lanes_for(shape, native_lanes()), shape, b.ndim < a.ndim)
    launch(count, row_major(a), row_major(b), row_major(seed), for_a, for_b, count)
    return for_a, for_b
