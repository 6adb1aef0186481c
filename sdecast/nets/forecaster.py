"""What the SDE and the autoregressive baseline share, and all that forecasts and scores may ask of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import sdesolve

from ..config.settings import Config
from ..config.stepping import Stepping
from ..data.layout import Layout
from .conditioning import Conditioning, clock_of
from .noise import CALIBRATED
from .normaliser import Normaliser

_DISCRETE = "This model is autoregressive, so it has no {}. Train one with method sde."


class Forecaster(nn.Module, ABC):
    """Fields are in physical units and states z are normalised. Both are shaped (member, channel, y, x).

    Attributes:
        continuous: Whether it forecasts at any lead, or only at multiples of its interval.
        unit_hours: The interval that its outputs refer to: that of the data it was first trained on.
        accurate_steps: The steps of rk4 that one interval needs.
        precision: The type of the numbers inside its U-Nets.
    """

    continuous: bool
    schemes: tuple[str, ...]
    accurate_steps: Tensor

    def __init__(self, layout: Layout, config: Config, interval_hours: float, static_fields: int):
        super().__init__()
        self.interval_hours = self.unit_hours = interval_hours
        self.precision = "float32"
        self.register_buffer("accurate_steps", torch.tensor(1))
        self.normaliser = Normaliser(layout)
        self.conditioning = Conditioning(layout.grid, static_fields, zonal=config.mirror)

    @property
    def device(self) -> torch.device:
        return self.normaliser.scale.device

    @abstractmethod
    def solve(
        self, z: Tensor, clock: Tensor, hours: np.ndarray, seeds: Sequence[int], stepping: Stepping, tree: bool = False
    ) -> Iterator[Tensor]:
        """The states at the leads `hours`. With `tree`, every stepping sees the same noise, at some cost."""

    def rollout(
        self, fields: Tensor, times: np.ndarray, hours: np.ndarray, seeds: Sequence[int], stepping: Stepping
    ) -> Iterator[Tensor]:
        """The forecast at each of the rising, positive leads `hours`. Values may be NaN.

        Member i starts at `times[i]` and takes its noise from `seeds[i]`.
        """
        states = self.solve(*self.started(fields, times), hours, seeds, stepping)
        return map(self.normaliser.decode, states)

    def started(self, fields: Tensor, times: np.ndarray) -> tuple[Tensor, Tensor]:
        """The state and the clock, on the model's device."""
        return self.normaliser.encode(fields.to(self.device)), clock_of(times).to(self.device)

    def take_over(self, other: "Forecaster") -> None:
        """Copy another's weights and normalisation, but not its calibration. A dropped posterior starts afresh."""
        learned = {name: x for name, x in other.state_dict().items() if name.removeprefix("noise.") not in CALIBRATED}
        self.load_state_dict(self.state_dict() | learned)
        self.unit_hours, self.conditioning.static_names = other.unit_hours, other.conditioning.static_names
        self.normaliser.mean.copy_(other.normaliser.mean)
        self.normaliser.scale.copy_(other.normaliser.scale)

    def tendency(self, fields: Tensor, times: np.ndarray) -> Tensor:
        """The drift at these states and times, in physical units per hour."""
        raise ValueError(_DISCRETE.format("drift"))

    def noise_strength(self, fields: Tensor, times: np.ndarray) -> Tensor:
        """The noise's standard deviation in each cell after one hour without drift, in physical units.

        Calibration lets it change with the lead. This is its strength at a lead of one interval.
        """
        raise ValueError(_DISCRETE.format("diffusion"))

    def between(self, before: Tensor, after: Tensor, times: np.ndarray, fractions: np.ndarray) -> Tensor:
        """The fields at `fractions` of the way from `before`, at `times`, to `after`: (fraction, *before.shape)."""
        raise ValueError(_DISCRETE.format("states between its steps"))


def without_noise(drift: Any) -> sdesolve.SDE:
    return sdesolve.SDE(drift, lambda t, z: z.new_zeros(()), additive=True)
