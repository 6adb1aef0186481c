"""Transforms between the spectrum of one real field and a grid 3/2 as fine, without leaving the cache.

Along y the lanes hold columns. Along x they hold rows, and the grid's two halves travel as the real and the
imaginary part of one transform. The fine field is left in that order, which an element-wise product ignores.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .language import Number, Pointer, Writer

LONGEST_BUTTERFLY = 32


@dataclass(frozen=True)
class Complex:
    re: Any
    im: Any

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.re + other.re, self.im + other.im)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.re - other.re, self.im - other.im)

    def __mul__(self, other: Complex) -> Complex:
        return Complex(self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re)

    def scaled(self, factor: Any) -> Complex:
        return Complex(self.re * factor, self.im * factor)

    def times_i(self) -> Complex:
        return Complex(-self.im, self.re)

    def conjugate(self) -> Complex:
        return Complex(self.re, -self.im)

    def turned(self, turns: float) -> Complex:
        """Times exp(2 pi i turns). Quarter turns take no arithmetic."""
        if (4 * turns).is_integer():
            return self.times_i().turned(turns - 0.25) if turns % 1 else self
        return self * Complex(math.cos(math.tau * turns), math.sin(math.tau * turns))


def _butterfly(x: Sequence[Complex], sign: int) -> list[Complex]:
    """The discrete Fourier transform of 2^a 3^b values in registers."""
    n = len(x)
    if n == 1:
        return list(x)
    if n == 3:
        pair, across = x[1] + x[2], (x[1] - x[2]).times_i().scaled(sign * math.sqrt(0.75))
        middle = x[0] - pair.scaled(0.5)
        return [x[0] + pair, middle + across, middle - across]
    if n == 2:
        return [x[0] + x[1], x[0] - x[1]]
    radix = 2 if n % 2 == 0 else 3
    parts = [_butterfly(x[r::radix], sign) for r in range(radix)]
    groups = [
        _butterfly([part[j].turned(sign * r * j / n) for r, part in enumerate(parts)], sign) for j in range(n // radix)
    ]
    return [group[r] for r in range(radix) for group in groups]


def _factors(n: int) -> tuple[int, int]:
    first = max(d for d in range(1, math.isqrt(n) + 1) if n % d == 0)
    return first, n // first


def lanes_for(shape: tuple[int, int], most: int) -> int:
    """The widest vectors that tile a grid of this shape, or 0 if it has no kernel."""
    ny, nx = shape
    lanes = math.gcd(most, ny // 4, nx // 2)
    smooth = all(n % 4 == 0 and 6**10 % n == 0 and _factors(3 * n // 2)[1] <= LONGEST_BUTTERFLY for n in shape)
    return lanes if smooth and lanes >= 4 else 0


def _load(line: Pointer, index: Number | int) -> Complex:
    """A line is a run of complex vectors, each stored as its real lanes and then its imaginary lanes."""
    lanes = line.k.lanes
    return Complex(line[index * (2 * lanes)], line[index * (2 * lanes) + lanes])


def _store(line: Pointer, index: Number | int, z: Complex) -> None:
    lanes = line.k.lanes
    line[index * (2 * lanes)], line[index * (2 * lanes) + lanes] = z.re, z.im


def _transform(k: Writer, n: int, sign: int) -> Callable[[Pointer, Pointer], None]:
    """An unnormalised FFT from one line to another, in two passes of butterflies."""
    n1, n2 = _factors(n)
    roots = [cmath.exp(sign * 1j * math.tau * i * j / n) for j in range(n2) for i in range(n1)]

    def body(source: Pointer, target: Pointer) -> None:
        cos, sin = k.table([root.real for root in roots]), k.table([root.imag for root in roots])
        for j in k.range(n2):
            for i, z in enumerate(_butterfly([_load(source, j + i * n2) for i in range(n1)], sign)):
                at = j * n1 + i
                _store(target, at, z * Complex(cos.splat(at), sin.splat(at)) if i else z)
        for column in k.range(n1):
            for i, z in enumerate(_butterfly([_load(target, column + i * n1) for i in range(n2)], sign)):
                _store(target, column + i * n1, z)

    return k.function(body, 2)


class FineGrid:
    """Writes the transforms of one shape. A spectrum's x-Nyquist column is never read or written."""

    def __init__(self, k: Writer, shape: tuple[int, int]) -> None:
        self.k, (self.ny, self.nx) = k, shape
        self.py, self.px = (3 * n // 2 for n in shape)
        self.cells, self._step = self.py * self.px, 2 * k.lanes
        # The padding of these two lines is zeroed once and never written.
        self._column, self._row = (k.scratch((n + 1) * self._step, zeroed=True) for n in (self.py, self.px))
        self._line, self._between = k.scratch((max(self.py, self.px) + 1) * self._step), k.scratch(self.py * self.nx)
        self._up_y, self._up_x, self._down_y, self._down_x = (
            _transform(k, n, sign) for sign in (1, -1) for n in (self.py, self.px)
        )
        self._rows_up, self._rows_down = k.function(self._write_rows_up, 3), k.function(self._write_rows_down, 3)

    def synthesise(self, field: Pointer, spectrum: Callable[[Number, Number], Complex]) -> None:
        """Fill `field` from `spectrum(row, column)`, the modes from that column on."""
        k = self.k
        for column in k.range(self.nx // 2, k.lanes):
            for row in k.range(self.ny):
                _store(self._column, self._padded(row), spectrum(row, column))
            self._up_y(self._column, self._between + column * (2 * self.py))
        self._rows_up(self._between, self._row, field)

    def analyse(self, field: Pointer, spectrum: Callable[[Number, Number, Complex], None]) -> None:
        """Hand the modes of `field` to `spectrum(row, column, modes)`."""
        k = self.k
        self._rows_down(field, self._line, self._between)
        for column in k.range(self.nx // 2, k.lanes):
            self._down_y(self._between + column * (2 * self.py), self._line)
            for row in k.range(self.ny):
                spectrum(row, column, _load(self._line, self._padded(row)).scaled(0.5 / self.cells))

    def _padded(self, row: Number) -> Number:
        return self.k.where(row < self.ny // 2, row, row + (self.py - self.ny))

    def _write_rows_up(self, between: Pointer, line: Pointer, field: Pointer) -> None:
        k, lanes, step, half = self.k, self.k.lanes, self._step, self.py // 2
        for row in k.range(half, lanes):
            for column in k.range(self.nx // 2, lanes):
                top = between + (column * (2 * self.py) + row * step)
                for mirrored, part in (False, "re"), (False, "im"), (True, "re"), (True, "im"):
                    pairs = [(_load(top, i), _load(top, half + i)) for i in range(lanes)]
                    packed = [
                        a.conjugate() + b.conjugate().times_i() if mirrored else a + b.times_i() for a, b in pairs
                    ]
                    for i, vector in enumerate(k.transposed([getattr(z, part) for z in packed])):
                        line[(self.px - column - i if mirrored else column + i) * step + lanes * (part == "im")] = (
                            vector
                        )
            _store(line, 0, (_load(line, 0) + _load(line, self.px)).scaled(0.5))
            self._up_x(line, field + row * (2 * self.px))

    def _write_rows_down(self, field: Pointer, line: Pointer, between: Pointer) -> None:
        """Leaves twice each row's transform."""
        k, lanes, step, half = self.k, self.k.lanes, self._step, self.py // 2
        for row in k.range(half, lanes):
            self._down_x(field + row * (2 * self.px), line)
            _store(line, self.px, _load(line, 0))
            for column in k.range(self.nx // 2, lanes):
                top = between + (column * (2 * self.py) + row * step)
                for lower, part in (False, "re"), (False, "im"), (True, "re"), (True, "im"):
                    pairs = [(_load(line, column + i), _load(line, self.px - column - i)) for i in range(lanes)]
                    split = [(b.conjugate() - a).times_i() if lower else a + b.conjugate() for a, b in pairs]
                    for i, vector in enumerate(k.transposed([getattr(z, part) for z in split])):
                        top[(half * lower + i) * step + lanes * (part == "im")] = vector
