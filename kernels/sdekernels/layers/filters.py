"""A matrix of complex filters applied to spectra, mode by mode, and its adjoint."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from torch import Tensor

from .launch import native_lanes, routine, row_major

if TYPE_CHECKING:
    from .language import Number, Writer


def _write_sums(k: Writer, conjugate: bool) -> None:
    """out[item] = the sum over t of a[item, t] b[item, t], with `a` conjugated on request.

    An item is a pair (i, j). Each array has a stride for i and j, and a and b have one for t.
    """
    (a, b, out), (floats, columns, terms, *strides) = k.pointers(3), k.integers(11)
    sign = k.table([1, -1] * k.lanes if conjugate else [-1, 1] * k.lanes)

    def lanes(x: Number, pair: tuple[int, int]) -> Number:
        return k.shuffle(x, x, [n + i for n in range(0, k.lanes, 2) for i in pair])

    for item in k.items():
        i, j = item // columns, item % columns
        left, right, target = (x + (i * strides[n] + j * strides[n + 1]) for x, n in ((a, 0), (b, 3), (out, 6)))
        for start in k.range(floats, k.lanes):
            at = k.where(start < floats - k.lanes, start, floats - k.lanes)  # the last vector overlaps its neighbour
            straight, crossed = k.registers(2)
            for t in k.range(terms):
                x, y = left[t * strides[2] + at], right[t * strides[5] + at]
                straight[0] += lanes(x, (0, 0)) * y
                crossed[0] += lanes(x, (1, 1)) * lanes(y, (1, 0))
            target[at] = straight[0] + sign[0] * crossed[0]


def _sums(a: Tensor, b: Tensor, out: Tensor, conjugate: bool) -> None:
    """a and b are views (i, j, t, y, x), and out is (i, j, y, x). Modes are contiguous, and fill a vector."""
    strides = [2 * n for n in (*a.stride()[:3], *b.stride()[:3], *out.stride()[:2])]
    launch = routine(_write_sums, native_lanes(), conjugate)
    launch(len(out) * out.shape[1], a, b, out, 2 * math.prod(out.shape[2:]), *a.shape[1:3], *strides)


def apply(filters: Tensor, q: Tensor) -> Tensor:
    """(outputs, inputs, y, x) on (batch, inputs, y, x) gives (batch, outputs, y, x), in complex64."""
    out = q.new_empty(len(q), len(filters), *q.shape[2:])
    full = (len(q), *filters.shape)
    _sums(row_major(filters).expand(full), row_major(q)[:, None].expand(full), out, False)
    return out


def filters_gradient(q: Tensor, seed: Tensor) -> Tensor:
    out = q.new_empty(seed.shape[1], *q.shape[1:])
    full = (len(q), *out.shape)
    _sums(
        row_major(q)[:, None].expand(full).movedim(0, 2),
        row_major(seed)[:, :, None].expand(full).movedim(0, 2),
        out,
        True,
    )
    return out


def spectra_gradient(filters: Tensor, seed: Tensor) -> Tensor:
    out = seed.new_empty(len(seed), *filters.shape[1:])
    full = (*out.shape[:2], *seed.shape[1:])
    _sums(row_major(filters).transpose(0, 1).expand(full), row_major(seed)[:, None].expand(full), out, True)
    return out
