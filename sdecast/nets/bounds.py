"""Keeping a variable in its range without biasing it.

Cutting a normal forecast off at zero adds rain where there is none. So a channel whose data crowd against a bound
is modelled by its normal score, Phi^-1(F(x)), where F is its distribution in the training period. Every score
below that of the bound decodes to the bound itself, which is how a forecast gets cells that are exactly dry. Scores
with the right distribution then give the right mean and the right share of dry cells.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor, nn

KNOT_SCORES = np.linspace(-4.4, 4.4, 45)
LEAST_IN_TAIL = 10  # values beyond the last inner knot. The slope there is extrapolated, and so must be steady.
CORRECTED_LEADS = (0, 1, 2, 4, 9)  # intervals
NORMAL = NormalDist()


@dataclass(frozen=True)
class Bound:
    """A channel's range. None is an open end.

    Attributes:
        values, scores: The rising knots of the map to normal scores. Without any, the channel is only clipped.
    """

    channel: int
    low: float | None
    high: float | None
    values: tuple[float, ...] = ()
    scores: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", tuple(self.values))
        object.__setattr__(self, "scores", tuple(self.scores))

    @property
    def ends(self) -> tuple[float, float]:
        return -math.inf if self.low is None else self.low, math.inf if self.high is None else self.high

    def with_knots(self, sample: np.ndarray) -> "Bound":
        """This range, with the map for a float32 `sample` of the channel's values."""
        low, high = np.array(self.ends, np.float32)
        ordered = np.sort(sample.clip(low, high))
        inside = ordered[(low < ordered) & (ordered < high)]
        ranks = (np.array([NORMAL.cdf(score) for score in KNOT_SCORES]) * len(inside)).astype(int)
        ranks = ranks[(ranks >= LEAST_IN_TAIL) & (ranks < len(inside) - LEAST_IN_TAIL)]
        values = np.unique([ordered[0], *inside[ranks], ordered[-1]])
        below, up_to = (np.searchsorted(ordered, values, side) / len(ordered) for side in ("left", "right"))
        shares = np.select([values == low, values == high], [up_to, below], (below + up_to) / 2)
        # The small steps keep the scores apart even if no value lies between the two bounds.
        scores = [NORMAL.inv_cdf(share) + 1e-4 * index for index, share in enumerate(shares)]
        return Bound(self.channel, self.low, self.high, tuple(values.tolist()), tuple(scores))


def _through(x: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    """The broken line through the knots (xs, ys), continued straight beyond them."""
    right = torch.searchsorted(xs, x.contiguous()).clamp(1, len(xs) - 1)
    left = right - 1
    return torch.lerp(ys[left], ys[right], (x - xs[left]) / (xs[right] - xs[left]))


class Warp(nn.Module):
    """One channel's map to normal scores, and back.

    Attributes:
        floor, ceiling: The scores at and beyond which a value lies on its bound. Infinite if the data never do.
        correction: The gain and shift that take a forecast's bias out of its scores, at each of CORRECTED_LEADS.
    """

    values: Tensor
    scores: Tensor
    correction: Tensor

    def __init__(self, bound: Bound):
        super().__init__()
        self.register_buffer("values", torch.tensor(bound.values), persistent=False)
        self.register_buffer("scores", torch.tensor(bound.scores), persistent=False)
        self.register_buffer("correction", torch.tensor([1.0, 0.0]).repeat(len(CORRECTED_LEADS), 1))
        self.low, self.high = np.array(bound.ends, np.float32).tolist()
        self.floor = bound.scores[0] if bound.values[0] == self.low else -math.inf
        self.ceiling = bound.scores[-1] if bound.values[-1] == self.high else math.inf

    def forward(self, values: Tensor) -> Tensor:
        """A value on a bound could have any score beyond it, and is given their mean."""
        scores = _through(values.clamp(self.low, self.high), self.values, self.scores)
        if math.isfinite(self.floor):
            scores = scores.masked_fill(values <= self.low, -_mean_above(-self.floor))
        if math.isfinite(self.ceiling):
            scores = scores.masked_fill(values >= self.high, _mean_above(self.ceiling))
        return scores

    def corrected(self, scores: Tensor, intervals: float) -> Tensor:
        """A forecast's scores at this lead, without their bias."""
        position = float(np.interp(intervals, CORRECTED_LEADS, range(len(CORRECTED_LEADS))))
        gain, shift = self.correction[math.floor(position)].lerp(self.correction[math.ceil(position)], position % 1)
        return gain * scores + shift

    def inverse(self, scores: Tensor) -> Tensor:
        return _through(scores.clamp(self.floor, self.ceiling), self.scores, self.values)


def _mean_above(score: float) -> float:
    """E[s | s > score] for a standard normal s."""
    return math.exp(-score * score / 2) / math.sqrt(2 * math.pi) / (math.erfc(score / math.sqrt(2)) / 2)
