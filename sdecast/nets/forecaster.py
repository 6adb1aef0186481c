"""What the SDE and the autoregressive baseline share, and all that forecasts and training may ask of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

import sdesolve

from ..config.stepping import Stepping
from ..data.layout import Layout
from .blueprint import Blueprint
from .compiling import Coefficient, Compiler
from .conditioning import Conditioning
from .envelope import Envelope
from .given import Context, Given
from .normaliser import Normaliser

_DISCRETE = "This model is autoregressive, so it has no {}. Train one with method sde."


class Forecaster(nn.Module, ABC):
    """Fields are in physical units and states z are normalised. Both are shaped (member, channel, y, x).

    A driven model also takes `given`: its forcing's channels and then, if it has a boundary, the state's, in physical
    units at 0, 1, 2, ... intervals from the start, as (course, knot, channel, y, x). Member i follows the course
    `rows[i]`, or by default course i. A model with memory likewise takes a `past`: the fields 1, 2, ... intervals
    before the start, as (course, lag, channel, y, x), with NaN for those that are not at hand.

    Attributes:
        continuous: Whether it forecasts at any lead, or only at multiples of its interval.
        schemes: Those that can solve it, the most accurate last.
        bridged: Whether it has a posterior that belongs to its drift. CRPS training moves the drift on from it.
        accurate_steps: The steps of rk4 that one interval needs.
        precision: The type of the numbers inside its U-Nets.
    """

    continuous: bool
    schemes: tuple[str, ...]
    bridged = False
    accurate_steps: Tensor

    def __init__(self, blueprint: Blueprint):
        super().__init__()
        self.blueprint, self.precision = blueprint, "float32"
        self.interval_hours = blueprint.interval_hours
        self.compiler = Compiler(blueprint)
        self.register_buffer("accurate_steps", torch.tensor(1))
        self.normaliser = Normaliser(blueprint.layout, blueprint.bounds)
        self.conditioning = Conditioning(blueprint)
        self.given = Given(blueprint)
        self.envelope: Envelope | None = None

    @property
    def device(self) -> torch.device:
        return self.normaliser.scale.device

    @property
    def layout(self) -> Layout:
        return self.blueprint.layout

    @abstractmethod
    def solve(
        self,
        z: Tensor,
        context: Context,
        hours: np.ndarray,
        seeds: Sequence[int],
        stepping: Stepping,
        tree: bool = False,
    ) -> Iterator[Tensor]:
        """The `settled` states at the leads `hours`. With `tree`, every stepping sees the same noise, at some cost."""

    def rollout(
        self,
        fields: Tensor,
        times: np.ndarray,
        hours: np.ndarray,
        seeds: Sequence[int],
        stepping: Stepping,
        given: Tensor | None = None,
        rows: Sequence[int] | np.ndarray | None = None,
        past: Tensor | None = None,
    ) -> Iterator[Tensor]:
        """The forecast at each of the rising, positive leads `hours`. Where it has diverged, it is NaN or infinite.

        Member i starts at `times[i]` and takes its noise from `seeds[i]`.
        """
        z0, context = self.started(fields, times, given, rows, past)
        low, high = self.normaliser.sound_range(z0)
        for lead, z in zip(hours, self.solve(z0, context, hours, seeds, stepping), strict=True):
            corrected = self.normaliser.corrected(z, lead / self.interval_hours)
            if self.given.guided:
                corrected = torch.where(self.given.boundary, z, corrected)
            yield self.normaliser.decode(corrected).masked_fill_((z < low) | (z > high), math.inf)

    def started(
        self,
        fields: Tensor,
        times: np.ndarray,
        given: Tensor | None = None,
        rows: Sequence[int] | np.ndarray | None = None,
        past: Tensor | None = None,
    ) -> tuple[Tensor, Context]:
        """The state and its context, on the model's device. `fields` may have a second axis of times from the start."""
        z, clock = self.normaliser.encode(fields.to(self.device)), self.conditioning.clock(times).to(self.device)
        z0 = z[:, 0] if z.ndim == 5 else z
        context = Context(clock)
        if self.envelope is not None:
            context = replace(context, limits=self.envelope.limits(z0, self.normaliser.usual()))
        if not self.blueprint.driven and past is None:
            return z, context
        courses = np.arange(len(z)) if rows is None else np.asarray(rows)
        firsts = torch.from_numpy(np.unique(courses, return_index=True)[1]).to(self.device)
        context = replace(context, rows=torch.from_numpy(courses).to(self.device), firsts=firsts)
        if past is not None:
            past, latest = past.to(self.device), z0[firsts, None]
            known = past.isfinite().flatten(2).any(2).cumprod(1)
            earlier = torch.where(known.bool()[..., None, None, None], self.normaliser.encode(past), latest)
            return z, replace(context, past=torch.cat([latest, earlier], 1), known=known.to(z.dtype))
        if given is None:
            raise ValueError("This model needs its forcing or boundary, and none was given.")
        given = given.to(self.device)
        forcing, boundary = given[:, :, : self.given.forced], given[:, :, self.given.forced :]
        states = self.normaliser.encode(boundary) if self.given.guided else None
        return z, replace(context, given=self.given.encode(forcing, states, self.normaliser.usual(), clock[firsts]))

    def settled(self, z: Tensor, context: Context, lead: Tensor | float) -> tuple[Tensor, Tensor | None]:
        """The state with all set that the solver does not decide, and the given fields, at `lead` hours."""
        given = self.given.at(context, as_lead(lead, z)) if context.given is not None else None
        z = self.normaliser.filled(self.given.imposed(z, context, given))
        if self.envelope is not None and context.limits is not None:
            z = self.envelope.centred(z, context.limits)
        return z, given

    def take_over(self, other: "Forecaster") -> None:
        """Copy another's weights and normalisation, but not its calibration. A dropped posterior starts afresh."""
        self.load_state_dict(self.state_dict() | other.state_dict())
        self.normaliser.mean.copy_(other.normaliser.mean)
        self.normaliser.scale.copy_(other.normaliser.scale)
        for setting in self.calibration().values():
            setting.zero_()

    def calibration(self) -> dict[str, Tensor]:
        """The settings of the noise that calibration may change in place, each (channel,)."""
        return {}

    def noise_parameters(self) -> list[nn.Parameter]:
        return []

    def drop_posterior(self) -> None:
        self.bridged = False

    def follow(self, z: Tensor, context: Context, hours: np.ndarray, steps: int) -> Tensor:
        """The states at `hours`, from 0 on, under the drift alone, by rk4 with `steps` an interval."""
        raise ValueError(_DISCRETE.format("drift"))

    def tendency(self, fields: Tensor, times: np.ndarray, given: Tensor | None = None) -> Tensor:
        """The drift at these states and times, in physical units per hour."""
        raise ValueError(_DISCRETE.format("drift"))

    def noise_strength(self, fields: Tensor, times: np.ndarray, given: Tensor | None = None) -> Tensor:
        """The noise's standard deviation in each cell after one hour without drift, in physical units.

        Calibration lets it change with the lead. This is its strength at a lead of one interval.
        """
        raise ValueError(_DISCRETE.format("diffusion"))

    def between(
        self, before: Tensor, after: Tensor, times: np.ndarray, fractions: np.ndarray, given: Tensor | None = None
    ) -> Tensor:
        """The fields at `fractions` of the way from `before`, at `times`, to `after`: (fraction, *before.shape)."""
        raise ValueError(_DISCRETE.format("states between its steps"))


def as_lead(t: Tensor | float, z: Tensor) -> Tensor:
    """A time, or one for each member, in the state's dtype and shaped (1 or member, 1)."""
    return t.to(z.dtype).reshape(-1, 1) if isinstance(t, Tensor) else z.new_full((1, 1), t)


def without_noise(drift: Coefficient) -> sdesolve.SDE:
    return sdesolve.SDE(drift, lambda t, z: z.new_zeros(()), additive=True)
