"""A Brownian path on the whole line, joined from independent dyadic trees.

Time is measured in lengths of the path's own interval, which is piece 0, [0, 1]. Later pieces are [1, 2], [2, 4] and so
on, and earlier ones mirror them. So a query far away walks few trees, and none changes what another piece holds.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sdekernels import Tree

from .seeds import make_keys, noise_place, scramble

MAX_DEPTH = 60

_LARGE = 2048
"""Numbers in a path, from which a walk costs more than the calls that would save it."""


def _piece_at(x: float) -> int:
    if x > 1:
        return math.frexp(x)[1]
    if x < 0:
        return -math.frexp(1 - x)[1]
    return 0


def _bounds(piece: int) -> tuple[float, float]:
    if piece > 0:
        return 2.0 ** (piece - 1), 2.0**piece
    if piece < 0:
        return 1 - 2.0**-piece, 1 - 2.0 ** (-piece - 1)
    return 0.0, 1.0


@dataclass
class Pieces:
    """`unit` is the length of piece 0 in the user's time, and `depth` its number of levels.

    There are one or two `parts`: the increment W, and the space-time area H. Where `W` or `H` is given, piece 0 is
    conditioned on it.
    """

    seed: int | np.ndarray
    salt: int
    first_member: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    unit: float
    depth: int
    parts: int
    W: Tensor | None = None
    H: Tensor | None = None
    _trees: dict[int, Tree] = field(default_factory=dict)
    _recent: dict[float, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.backend, self.place = noise_place(self.device)
        self.conditioned = self.W is not None or self.H is not None
        self._one_interval = self._table([[0, 1]])
        self._unit_tree = dataclasses.replace(self._tree(0), scales=self._scales(0, 1.0), dtype=torch.float64)

    def _table(self, values: Any) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.place)

    def _scales(self, piece: int, length: float) -> Tensor:
        """A tree draws nothing for what its piece is conditioned on."""
        draws_W = piece != 0 or self.W is None
        draws_H = piece != 0 or self.H is None
        return self._table([1.0 if draws_W else 0.0, 12**-0.5 if draws_H else 0.0, length**0.5])

    def _tree(self, piece: int) -> Tree:
        if piece not in self._trees:
            start, end = _bounds(piece)
            keys = make_keys(self.seed, self.salt ^ scramble(piece % 2**64), self.first_member, self.place)
            members, size = math.prod(self.shape[:1]), math.prod(self.shape[1:])
            depth = min(self.depth + round(math.log2(end - start)), MAX_DEPTH)
            scales = self._scales(piece, self.unit * (end - start))
            self._trees[piece] = Tree(self.backend, keys, (members, size), depth, self.parts, scales, self.dtype)
        return self._trees[piece]

    def per_interval(self, values: np.ndarray) -> Tensor:
        """Numbers of shape (intervals,) or (intervals, members), to broadcast against the increments."""
        ones = [1] * (len(self.shape) + 1 - values.ndim)
        return torch.tensor(values, dtype=self.dtype, device=self.device).view(*values.shape, *ones)

    def increment(self, a: float, b: float) -> Tensor:
        """W(b) - W(a): a sampler's call, kept lean. A large path remembers both ends, where a sampler will go on."""
        if self.conditioned or a < 0 or b > 1:
            return self.increments(np.array([[a, b]]))[0][0]
        if self.shape.numel() < _LARGE:
            return self._trees[0](self._table([a, b]), self._one_interval, self.shape)[0]
        Wa, Wb = self._unit_value(a), self._unit_value(b)
        self._recent = {a: Wa, b: Wb}
        return (Wb - Wa).mul_(self.unit**0.5).to(self.dtype)

    def _unit_value(self, x: float) -> Tensor:
        known = self._recent.get(x)
        if known is not None:
            return known
        return self._unit_tree(self._table([0.0, x]), self._one_interval, self.shape)[0]

    def increments(self, ends: np.ndarray) -> list[Tensor]:
        """Each part over many intervals, whose `ends` have shape (intervals, 2) or (intervals, 2, members).

        Over an interval of length h, W is the sum of its stretches' W_k, and H is the sum of (h_k H_k + d_k W_k) / h,
        where d_k is how far the stretch's middle lies before the interval's.
        """
        first, last = _piece_at(ends.min()), _piece_at(ends.max())
        if first == last:
            return self._within(first, ends)
        lengths = ends[:, 1] - ends[:, 0]
        lengths = np.where(lengths > 0, lengths, 1)
        totals: list[Any] = [0] * self.parts
        for piece in range(first, last + 1):
            stretches = ends.clip(*_bounds(piece))
            found = self._within(piece, stretches)
            totals[0] = totals[0] + found[0]
            if self.parts > 1:
                share = self.per_interval((stretches[:, 1] - stretches[:, 0]) / lengths)
                lead = self.per_interval((ends - stretches).mean(1) / lengths)
                totals[1] = totals[1] + share * found[1] + lead * found[0]
        return totals

    def _within(self, piece: int, ends: np.ndarray) -> list[Tensor]:
        start, end = _bounds(piece)
        fractions, count = (ends - start) / (end - start), len(ends)
        if fractions.ndim == 2:  # consecutive intervals share their ends
            times, index = np.unique(fractions, return_inverse=True)
        else:
            times, index = np.concatenate(fractions), np.arange(2 * count)
        found = self._tree(piece)(self._table(times), self._table(index.reshape(count, 2)), (count, *self.shape))
        found = [part.to(self.device) for part in found]
        if piece == 0 and self.conditioned:
            means = self._conditional_means(self.per_interval(ends[:, 0]), self.per_interval(ends[:, 1]))
            return [part + mean for part, mean in zip(found, means, strict=False)]
        return found

    def _conditional_means(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """W and H over [a, b] of the line and the parabola that the given W and H put on piece 0."""
        W = 0.0 if self.W is None else self.W
        H = 0.0 if self.H is None else self.H
        return (b - a) * (W + 6 * H * (1 - a - b)), H * (b - a) ** 2
