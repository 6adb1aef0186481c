"""One forecast to look at: maps at a few leads, and every member's course at one place."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config.times import show_time
from ..data.grid import Grid
from .cases import Cases
from .tally import Tally

PANELS = ("truth", "ensemble mean", "member 0", "member 1", "spread")
MOST_PLUME_MEMBERS = 50


def showcase(leads: np.ndarray) -> np.ndarray:
    """The first, middle and last of `leads`."""
    return leads[np.unique([0, len(leads) // 2, len(leads) - 1])]


def nearest_cell(grid: Grid, place: Sequence[float] | None) -> tuple[int, int]:
    """The row and column at `place`, which is (latitude, longitude) or (y, x)."""
    rows, columns = grid.shape
    if place is None:
        return (3 * rows // 4 if grid.spherical and grid.periodic[1] else rows // 2), columns // 2
    if isinstance(place, str) or np.shape(place) != (2,):
        raise ValueError(f"place is {place!r}, but must be two numbers: latitude and longitude, or y and x.")
    dy, dx = np.array(grid.y) - place[0], np.array(grid.x) - place[1]
    dy, dx = np.abs(dy), np.abs((dx + 180) % 360 - 180 if grid.spherical else dx)
    if not (dy.min() <= np.diff(grid.y).max() and dx.min() <= np.diff(grid.x).max()):
        y, x = ("latitude", "longitude") if grid.spherical else ("y", "x")
        raise ValueError(
            f"The place {place[0]:g}, {place[1]:g} is outside the grid, which has {y} {grid.y[0]:g} to {grid.y[-1]:g} "
            f"and {x} {grid.x[0]:g} to {grid.x[-1]:g}. Give {y} first."
        )
    return int(dy.argmin()), int(dx.argmin())


class Example:
    """The first of the starts that verify the most leads, kept as it is scored."""

    def __init__(self, cases: Cases, grid: Grid, place: Sequence[float] | None):
        self.start = int(cases.due.sum(1).argmax())
        self.time, self.leads = cases.times[self.start], cases.leads[cases.due[self.start]]
        self.grid, self.cell = grid, nearest_cell(grid, place)

    def add(self, tally: Tally, lead: np.timedelta64, members: Tensor, initial: Tensor, truth: Tensor) -> None:
        if lead == self.leads[0]:
            tally.add("plume_start", initial[..., *self.cell].cpu().numpy())
        tally.add(
            ("plume", lead), torch.cat([truth[None], members[:MOST_PLUME_MEMBERS]])[..., *self.cell].cpu().numpy()
        )
        if lead in showcase(self.leads):
            panels = [truth, members.mean(0), *([*members[:2], members.std(0)] if len(members) > 1 else [])]
            tally.add(("example", lead), torch.stack(panels).cpu().numpy())

    def variables(self, tally: Tally) -> dict[str, Any]:
        maps = np.stack([tally.sums["example", lead] for lead in showcase(self.leads)])
        plume = np.stack([tally.sums["plume", lead] for lead in self.leads])
        plume = np.insert(plume, 0, tally.sums["plume_start"], axis=0)
        place = {"place_y": self.grid.y[self.cell[0]], "place_x": self.grid.x[self.cell[1]]}
        return {
            "example_lead": showcase(self.leads),
            "panel": list(PANELS[: maps.shape[1]]),
            "example": (("example_lead", "panel", "field", "y", "x"), maps, {"initial_time": show_time(self.time)}),
            "plume_lead": np.insert(self.leads, 0, 0),
            "plume": (("plume_lead", "number", "field"), plume[:, 1:], place),
            "plume_truth": (("plume_lead", "field"), plume[:, 0]),
        }
