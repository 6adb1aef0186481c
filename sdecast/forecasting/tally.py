"""The running statistics behind a `Summary`. They are reduced on the device, so that members need not leave it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .request import Request
from .summary import Summary

ROWS = 3  # the axis of a tally that holds its terms
_SIDES = {"above": torch.gt, "below": torch.lt}


class Count(NamedTuple):
    """The thresholds on one side of one field, and the field's channels."""

    field: str
    side: str
    thresholds: list[float]
    channels: list[int]


class Tallies:
    """A tally is float64 in the data's units, shaped (trajectory, time, lead, row, ...).

    Its rows are each channel's sum, then each channel's sum of squared deviations from its mean, and then for each
    `Count`, threshold and channel the number of members beyond.
    """

    def __init__(self, request: Request, summary: Summary):
        self.request, self.summary = request, summary
        self.channels = request.state_shape[0]
        self.scale, self.offset = np.empty((2, self.channels, *[1] * (len(request.state_shape) - 1)))
        self.counts = []
        for feed in request.layout.feeds(request.initial):
            name = str(feed.field.name)
            for channel, (scale, offset) in zip(feed.channels, feed.conversions, strict=True):
                self.scale[channel], self.offset[channel] = scale, offset
            for side, thresholds in summary.thresholds.get(name, {}).items():
                self.counts.append(Count(name, side, thresholds, feed.channels))
        counted = sum(len(count.thresholds) * len(count.channels) for count in self.counts)
        self.rows = 2 * self.channels + counted if counted or {"mean", "spread"} & set(summary.keep) else 0

    def of(self, values: Tensor) -> Tensor:
        """The tally of `values` in the model's units, shaped (trajectory, time, member, lead, channel, ...)."""
        values = values if values.is_cuda else values.cpu()  # Other devices may lack float64.
        if (self.scale != 1).any() or self.offset.any():
            values = (values - values.new_tensor(self.offset)) / values.new_tensor(self.scale)
        wide = values.double()
        total = wide.sum(2, keepdim=True)
        squares = wide.sub_(total / values.shape[2]).square_().sum(2)
        rows = [total.squeeze(2), squares]
        for count in self.counts:
            own = torch.stack([values[:, :, :, :, channel] for channel in count.channels], ROWS + 1)
            rows += [_SIDES[count.side](own, threshold).sum(2, dtype=torch.float64) for threshold in count.thresholds]
        return torch.cat(rows, ROWS)

    def merged(self, first: np.ndarray, first_members: int, second: np.ndarray, second_members: int) -> np.ndarray:
        """The tally of two sets of members together. Deviations keep a small spread about a large mean."""
        sums, squares = np.s_[:, :, :, : self.channels], np.s_[:, :, :, self.channels : 2 * self.channels]
        shift = second[sums] / second_members - first[sums] / first_members
        total = first + second
        total[squares] += shift**2 / (1 / first_members + 1 / second_members)
        return total

    def results(self, tally: np.ndarray) -> Iterator[tuple[str, np.ndarray, bool]]:
        """Each statistic's name, its values as the file holds them, and whether they have an axis of thresholds."""
        members = self.request.members
        sums, squares, counted = np.split(tally, [self.channels, 2 * self.channels], ROWS)
        moments = {"mean": sums / members, "spread": np.sqrt(squares / max(1, members - 1))}
        for kind, values in moments.items():
            if kind in self.summary.keep:
                for name, field in self._fields(values[:, :, None]).items():
                    yield f"{name}_{kind}", field[:, :, 0], False
        for count in self.counts:
            own, counted = np.split(counted, [len(count.thresholds) * len(count.channels)], ROWS)
            shares = np.zeros((*sums.shape[:2], len(count.thresholds), *sums.shape[2:]))
            for index, beyond in enumerate(np.split(own, len(count.thresholds), ROWS)):
                shares[:, :, index][:, :, :, count.channels] = beyond / members
            shares[np.broadcast_to(np.isnan(sums)[:, :, None], shares.shape)] = np.nan
            yield f"{count.field}_{count.side}", self._fields(shares)[count.field], True

    def _fields(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """The data's fields from (*DIMS, channel, ...). Labelling converts units, which this undoes beforehand."""
        fields = self.request.fields(values * self.scale + self.offset)
        return {str(name): field.values for name, field in fields.items()}
