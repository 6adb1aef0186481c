"""The fields that a model is given at every lead: its forcing, and its boundary."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from .blueprint import Blueprint

PATTERNS = 32  # of the boundary's values, from which the guide is found
CYCLES = 6  # the sines and cosines of the day, the half day and the year
RELAXATION = 0.2  # towards the guide in one interval, before training


@dataclass(frozen=True)
class Context:
    """What a batch of members knows besides its state.

    Attributes:
        clock: When each member starts, (member, 2), as `Conditioning` reads it.
        given: What `Given.encode` makes, at 0, 1, 2, ... intervals: (course, knot, channel, y, x).
        rows: The course that each member follows.
        flipped: In training, the members that see the world in a `Mirror`.
        hidden: In training on subsets, 1 for each channel that a member does not see: (member, channel).
        past: Each course's states at 0, 1, 2, ... intervals before its start: (course, knot, channel, y, x).
        known: Whether each of the intervals between those is real, as 1 or 0: (course, lag).
        firsts: A member that follows each course.
        limits: Each member's, as `Envelope` reads them.
    """

    clock: Tensor
    given: Tensor | None = None
    rows: Tensor | None = None
    flipped: Tensor | None = None
    hidden: Tensor | None = None
    past: Tensor | None = None
    known: Tensor | None = None
    firsts: Tensor | None = None
    limits: Tensor | None = None

    def repeated(self, times: int) -> "Context":
        """The context of so many copies of the batch, one after another."""
        return self.of_members(torch.arange(len(self.clock), device=self.clock.device).repeat(times))

    def of_members(self, members: Tensor) -> "Context":
        """It names each field, since a drift that can reach `getattr` is too open-ended for a CUDA graph."""

        def chosen(x: Tensor | None) -> Tensor | None:
            return None if x is None else x[members]

        return replace(
            self,
            clock=self.clock[members],
            rows=chosen(self.rows),
            flipped=chosen(self.flipped),
            hidden=chosen(self.hidden),
            limits=chosen(self.limits),
        )

    def shown(self, fields: Tensor) -> Tensor:
        """Fields of (member, any number of times the channels, y, x), with 0 in the hidden channels."""
        if self.hidden is None:
            return fields
        return fields * (1 - self.hidden).repeat(1, fields.shape[1] // self.hidden.shape[1])[..., None, None]


class Given(nn.Module):
    """Its channels are the standardised forcing and then, if there is a boundary, a guide for each of the state's.

    In the boundary's cells the guide is the given state. Inside, it is the linear estimate of the state from those
    cells and from the time of day and year:

        guide = usual + maps . (1, cycles(t), patterns . (boundary - usual))

    A U-Net sees only its neighbourhood, and the guide brings news of the whole boundary to every cell. The drift
    gains the terms

        response . forcing + exp(relaxation) (guide - z) + carry d(guide)/dt

    The last jumps at the knots, which would cost a solver its order, so `imposed` adds its integral instead.
    """

    forcing_mean: Tensor
    forcing_std: Tensor
    boundary: Tensor
    boundary_index: Tensor
    patterns: Tensor
    maps: Tensor

    def __init__(self, blueprint: Blueprint):
        super().__init__()
        shape, self.guided = blueprint.layout.shape, blueprint.config.boundary > 0
        self.forced = 0 if blueprint.forcing is None else len(blueprint.forcing.channels)
        self.carries = self.guided and blueprint.config.method == "sde"
        self.features = self.forced + (shape[0] if self.guided else 0)
        self.interval_hours, self.daily = blueprint.interval_hours, blueprint.daily
        self.year_hours = blueprint.layout.calendar.year_hours
        if self.forced:
            self.register_buffer("forcing_mean", torch.zeros(self.forced, 1, 1))
            self.register_buffer("forcing_std", torch.ones(self.forced, 1, 1))
            self.response = nn.Parameter(torch.zeros(shape[0], self.forced))
        if self.guided:
            boundary = torch.from_numpy(blueprint.boundary_cells())
            self.register_buffer("boundary", boundary, persistent=False)
            self.register_buffer("boundary_index", boundary.flatten().nonzero()[:, 0], persistent=False)
            self.register_buffer("patterns", torch.zeros(len(self.boundary_index), PATTERNS))
            self.register_buffer("maps", torch.zeros(1 + CYCLES + PATTERNS, *shape))
            self.relaxation = nn.Parameter(torch.full((shape[0], 1, 1), math.log(RELAXATION)))
            self.carry = nn.Parameter(torch.ones(shape[0], 1, 1))

    def on_boundary(self, z: Tensor) -> Tensor:
        """The values of (..., channel, y, x) in the boundary's cells: (..., cell)."""
        return z.flatten(-3)[..., self.boundary_index]

    def predictors(self, anomalies: Tensor, clock: Tensor) -> Tensor:
        """What multiplies the maps, (..., map), for anomalies on the boundary, (..., cell), and clocks, (..., 2)."""
        day, year = clock[..., :1] * (math.pi / 12), clock[..., 1:] * (2 * math.pi / self.year_hours)
        daily = torch.cat([day.sin(), day.cos(), (2 * day).sin(), (2 * day).cos()], -1) * self.daily
        return torch.cat([torch.ones_like(day), daily, year.sin(), year.cos(), anomalies @ self.patterns], -1)

    def encode(self, forcing: Tensor, states: Tensor | None, usual: Tensor, clock: Tensor) -> Tensor:
        """`Context.given`, from the physical forcing and the boundary's states, each (course, knot, channel, y, x).

        Of the states only the boundary's cells are read. Masked forcing counts as its mean.
        """
        parts = []
        if self.forced:
            parts.append(((forcing - self.forcing_mean) / self.forcing_std).nan_to_num())
        if states is not None:
            hours = self.interval_hours * torch.arange(states.shape[1], device=clock.device)
            predictors = self.predictors(self.on_boundary(states - usual), clock[:, None] + hours[:, None])
            parts.append(torch.where(self.boundary, states, usual + torch.tensordot(predictors, self.maps, 1)))
        return torch.cat(parts, 2)

    def at(self, context: Context, lead: Tensor) -> Tensor | None:
        """The given fields at `lead` hours, shaped (1 or member, 1), linear in time: (member, channel, y, x)."""
        if context.given is None or context.rows is None:
            return None
        last = context.given.shape[1] - 1
        position = (lead[:, 0] / self.interval_hours).clamp(0, last)
        knot = position.long().clamp(max=last - 1)
        before, after = context.given[context.rows, knot], context.given[context.rows, knot + 1]
        return before.lerp(after, (position - knot)[:, None, None, None])

    def carried(self, context: Context, given: Tensor | None) -> Tensor | float:
        """The part of the state's change since its start that comes from the guide, and not from the solver."""
        if not self.carries or given is None or context.given is None:
            return 0.0
        return self.carry * (given - context.given[context.rows, 0])[:, self.forced :]

    def imposed(self, z: Tensor, context: Context, given: Tensor | None) -> Tensor:
        """The whole state from the solver's: carried along by the guide, and equal to it in the boundary's cells."""
        if given is None or not self.guided:
            return z
        return torch.where(self.boundary, given[:, self.forced :], z + self.carried(context, given))

    def views(self, z: Tensor, given: Tensor | None, anomaly_size: Tensor) -> list[Tensor]:
        """The inputs of a network: the forcing, and the way from the state to the guide."""
        if given is None:
            return []
        forcing, guide = given[:, : self.forced], given[:, self.forced :]
        return [forcing, (guide - z) / anomaly_size] if self.guided else [forcing]

    def drift(self, z: Tensor, given: Tensor) -> Tensor:
        """Its term of the change in one interval."""
        forcing, guide = given[:, : self.forced], given[:, self.forced :]
        change = torch.zeros_like(z)
        if self.forced:
            change = change + torch.einsum("cf,bfyx->bcyx", self.response, forcing)
        if self.guided:
            change = change + self.relaxation.exp() * (guide - z)
        return change
