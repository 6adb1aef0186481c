"""One forecast to look at: maps at a few leads, and every member's course at one place."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.points import Points
from .area import Area
from .cases import Cases
from .tally import Tally

PANELS = ("truth", "ensemble mean", "member 0", "member 1", "spread")
MOST_PLUME_MEMBERS = 50


def showcase(leads: np.ndarray) -> np.ndarray:
    """The first, middle and last of `leads`."""
    return leads[np.unique([0, len(leads) // 2, len(leads) - 1])]


def plume_cell(area: Area, place: Sequence[float] | None) -> tuple[int, int]:
    """The row and column of the cell with values that is nearest to `place`, which is (latitude, longitude) or (y, x).

    By default it is a scored cell near the grid's middle, or on a globe near the northern mid-latitudes.
    """
    grid = area.layout.grid
    rows, columns = grid.shape
    if place is None:
        everywhere = area.scored.all(0)
        candidates = np.argwhere(everywhere if everywhere.any() else area.scored[0])
        row = 3 * rows // 4 if grid.located and grid.periodic[1] else rows // 2
        target = np.array([row, columns // 2])
    else:
        spots = Points(grid, [place], area.layout.valid).spots
        candidates = np.argwhere(area.layout.valid.any(0))
        target = np.concatenate([spots.rows, spots.columns])
    apart = np.abs(candidates - target)
    apart = np.where(grid.periodic, np.minimum(apart, grid.shape - apart), apart)
    row, column = candidates[np.square(apart).sum(1).argmin()]
    return int(row), int(column)


class Example:
    """The first of the starts that verify the most leads, kept as it is scored."""

    def __init__(self, cases: Cases, area: Area, place: Sequence[float] | None):
        self.start = int(cases.due.sum(1).argmax())
        self.time, self.leads = cases.times[self.start], cases.leads[cases.due[self.start]]
        self.area, self.cell = area, plume_cell(area, place)

    def add(self, tally: Tally, lead: np.timedelta64, members: Tensor, initial: Tensor, truth: Tensor) -> None:
        if lead == self.leads[0]:
            tally.add("plume_start", initial[..., *self.cell].cpu().numpy())
        courses = torch.cat([truth[None], members[:MOST_PLUME_MEMBERS]])
        tally.add(("plume", lead), courses[..., *self.cell].cpu().numpy())
        if lead in showcase(self.leads):
            panels = [truth, members.mean(0)]
            if len(members) > 1:
                panels += [members[0], members[1], members.std(0)]
            tally.add(("example", lead), torch.stack(panels).cpu().numpy())

    def variables(self, tally: Tally) -> dict[str, Any]:
        layout = self.area.layout
        maps = self.area.blanked(np.stack([tally.sums["example", lead] for lead in showcase(self.leads)]))
        plume = np.stack([tally.sums["plume", lead] for lead in self.leads])
        plume = np.insert(plume, 0, tally.sums["plume_start"], axis=0)
        plume = np.where(layout.valid[:, *self.cell], plume, np.float32("nan"))
        y, x = layout.grid.latlon()
        leads = self.leads.astype("m8[ns]")
        return {
            "example_lead": showcase(leads),
            "panel": list(PANELS[: maps.shape[1]]),
            "example": (
                ("example_lead", "panel", "field", "y", "x"),
                maps,
                {"initial_time": layout.calendar.show(self.time)},
            ),
            "plume_lead": np.insert(leads, 0, 0),
            "plume": (
                ("plume_lead", "number", "field"),
                plume[:, 1:],
                {"place_y": y[self.cell], "place_x": x[self.cell]},
            ),
            "plume_truth": (("plume_lead", "field"), plume[:, 0]),
        }
