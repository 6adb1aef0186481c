"""The baseline: conditional flow matching (Lipman et al. 2023) of the change in one interval, applied in turn."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

import sdesolve

from ..config.stepping import EVALUATIONS, Stepping
from .blueprint import Blueprint
from .compiling import Coefficient
from .forecaster import Forecaster, as_lead, without_noise
from .given import Context
from .networks import Conditioned

FREQUENCIES = 2
STEPS = 4


class Flow(Forecaster):
    """An ODE in s from 0 to 1 carries white noise to a change, along the straight lines (1 - s) noise + s change.

    A stepping's hours set the number of steps in s, as the interval over those hours.
    """

    continuous, schemes = False, tuple(EVALUATIONS)

    def __init__(self, blueprint: Blueprint):
        super().__init__(blueprint)
        self.accurate_steps.fill_(STEPS)
        layout, known = blueprint.layout, self.conditioning
        channels, place = len(layout.channels), known.place_features
        inputs = self.normaliser.features + known.time_features + 2 * self.given.features + channels + 2 * FREQUENCIES
        self.network = Conditioned(blueprint.config.drift, inputs, 2 * channels, place, layout.grid.periodic)

    def velocity(self, z: Tensor, context: Context, lead: float = 0.0) -> Coefficient:
        """The ODE's right side as a function of (s, x), for changes from the states z at `lead` hours."""
        network = self.network.at_place(self.conditioning.place(), self.precision)
        known = [self.normaliser.views(z), self.conditioning.time(context.clock + lead)]
        for end in lead, lead + self.interval_hours:
            known += self.given.views(z, self.given.at(context, as_lead(end, z)), self.normaliser.anomaly_size())
        frequencies = math.pi * torch.arange(1, FREQUENCIES + 1, device=z.device)[:, None, None]

        def velocity(s: Tensor, x: Tensor) -> Tensor:
            s = s.to(x.dtype).reshape(-1, 1, 1, 1)
            angles = (s * frequencies).expand(len(x), -1, *x.shape[2:])
            mean, log_std = network(*known, self.normaliser.filled(x), angles.sin(), angles.cos()).chunk(2, 1)
            # The exact velocity if the change were normal with this mean and spread. Any velocity has that form,
            # since both depend on x, and it spares the network from learning to copy x at every gain.
            variance = (6 * (log_std / 3).tanh()).exp()
            return mean + (s * variance - (1 - s)) / (s * s * variance + (1 - s) ** 2) * (x - s * mean)

        return self.compiler(velocity)

    def solve(
        self,
        z: Tensor,
        context: Context,
        hours: np.ndarray,
        seeds: Sequence[int],
        stepping: Stepping,
        tree: bool = False,
    ) -> Iterator[Tensor]:
        counts = np.round(hours / self.interval_hours)
        if len(odd := hours[np.abs(hours / self.interval_hours - counts) > 1e-6]):
            raise ValueError(
                f"This model is autoregressive with a step of {self.interval_hours:g}h, so it cannot forecast "
                f"{odd[0]:g}h ahead. Ask for multiples of its step."
            )
        self.compiler.check(lambda: [self.velocity(z, context)], z, self.precision)
        ds = min(1.0, stepping.hours / self.interval_hours)
        for count in range(int(counts[-1])):
            noise = sdesolve.wiener_paths([count, count + 1], z.shape, seeds, device=z.device)[1]
            ode = without_noise(self.velocity(z, context, count * self.interval_hours))
            path = sdesolve.sdeint(ode, noise, [0, 1], dt=ds, method=stepping.method, seed=0, on_nonfinite="ignore")
            z, _ = self.settled(z + path[1], context, (count + 1) * self.interval_hours)
            if count + 1 in counts:
                yield z
