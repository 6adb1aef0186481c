"""Everything about a model that is settled before it learns."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ..config.settings import DEFAULT_MINUTES, Config
from ..config.times import HOUR, SECOND
from ..data.grid import Grid
from ..data.layout import Layout
from ..data.series import Split
from .bounds import Bound

MEMORY = 4  # intervals
SPECTRAL_WEIGHT = 0.1


@dataclass(frozen=True)
class Blueprint:
    """The one holder of a model's settings. Training makes it once, and a model folder stores it.

    Attributes:
        config: The settings, with every automatic choice filled in.
        layout: The grid, calendar, mask and variables of the state.
        split: Where the validation and test periods start.
        interval: The time between the states that it is trained on.
        unit_hours: The interval that the networks' outputs refer to: that of the data it was first trained on.
        static: The names of the static fields.
        forcing: The variables that it reads at every lead, and never forecasts.
        bounds: One for each channel that has a range.
        daily: Whether it sees the time of day. Data a day or more apart can teach nothing about that.
    """

    config: Config
    layout: Layout
    split: Split
    interval: np.timedelta64
    unit_hours: float
    static: tuple[str, ...] = ()
    forcing: Layout | None = None
    bounds: tuple[Bound, ...] = ()
    daily: bool = True

    @property
    def interval_hours(self) -> float:
        return float(self.interval / HOUR)

    @property
    def lags(self) -> np.ndarray:
        """How long before a start lie the states that its memory reads."""
        return self.interval * np.arange(1, 1 + (self.config.memory or 0))

    @property
    def driven(self) -> bool:
        """Whether a forecast needs fields beyond its initial state: forcing, or a boundary."""
        return self.forcing is not None or self.config.boundary > 0

    def boundary_cells(self) -> np.ndarray:
        """The cells that follow given values: (channel, y, x)."""
        return self.layout.grid.rim(self.config.boundary) & self.layout.valid

    def weights(self) -> np.ndarray:
        """Each cell's weight in losses and validation: its area, or 0 if it is masked or given. The mean is 1."""
        areas = self.layout.weights() * ~self.boundary_cells()
        return areas / areas.mean((1, 2), keepdims=True)

    def hidden_channels(self) -> np.ndarray:
        """For each subset, and then for all the variables, whether each channel is left out: (subset, channel)."""
        groups = [group.split(",") for group in self.config.subsets or ()]
        if unknown := {name for group in groups for name in group} - set(self.layout.names):
            raise ValueError(f"subsets names {min(unknown)!r}, but the variables are {', '.join(self.layout.names)}.")
        names = [variable.name for variable in self.layout.variables for _ in variable.channels]
        return ~np.array([np.isin(names, group) for group in [*groups, names]])

    def to_json(self) -> dict[str, Any]:
        return {
            "interval_seconds": float(self.interval / SECOND),
            "split": {name: self.layout.calendar.show(time) for name, time in asdict(self.split).items()},
            "static": self.static,
            "forcing": None if self.forcing is None else asdict(self.forcing),
            "bounds": [asdict(bound) for bound in self.bounds],
            "daily": self.daily,
            "config": asdict(self.config),
            **asdict(self.layout),
        }

    @classmethod
    def from_json(cls, record: dict[str, Any], unit_hours: float) -> "Blueprint":
        layout = Layout.from_json(record)
        return cls(
            config=Config.from_json(record["config"]),
            layout=layout,
            split=Split(**{name: layout.calendar.parse(time, name) for name, time in record["split"].items()}),
            interval=round(record["interval_seconds"]) * SECOND,
            unit_hours=unit_hours,
            static=tuple(record["static"]),
            forcing=Layout.from_json(record["forcing"]) if record.get("forcing") else None,
            **choices_in(record),
        )


def choices_in(record: dict[str, Any]) -> dict[str, Any]:
    """The fields `bounds` and `daily` of a model's or a checkpoint's record. Version 0.1 stored neither."""
    return {"bounds": tuple(Bound(**each) for each in record.get("bounds", ())), "daily": record.get("daily", True)}


def is_globe(grid: Grid) -> bool:
    """Whether rows of latitude go all the way round, and from pole to pole."""
    return grid.spherical and grid.periodic[1] and bool(np.ptp(grid.edges()[0]) > 170)


def chosen_for(config: Config, layout: Layout) -> Config:
    """`config` with the choices that follow from the grid."""
    grid = layout.grid
    torus = all(grid.periodic)
    zonal = grid.spherical and grid.periodic[1]
    symmetric = bool(zonal and np.abs(np.add(grid.y, grid.y[::-1])).max() < 1e-3)
    transport = config.transport and config.method == "sde"
    transport_alone = transport and torus and not config.forcing and not layout.masked
    drift = config.drift.kind or ("none" if transport_alone else "gated")
    # A bridge cannot follow small eddies across several cells, so transport on a torus soon has all it can get.
    share = 0.05 if transport_alone else 0.5
    free_sde = config.method == "sde" and not config.forcing and not config.boundary
    for name in "memory", "envelope", "subsets":
        if getattr(config, name) and (torus or not free_sde):
            raise ValueError(f"{name} needs method sde, no forcing or boundary, and a grid that does not wrap in y.")
    globe = is_globe(grid)
    return replace(
        config,
        memory=(MEMORY if globe and free_sde else 0) if config.memory is None else config.memory,
        envelope=(free_sde and not torus) if config.envelope is None else config.envelope,
        spectral_weight=SPECTRAL_WEIGHT * globe if config.spectral_weight is None else config.spectral_weight,
        minutes=DEFAULT_MINUTES if config.minutes is None and config.steps is None else config.minutes,
        transport=transport,
        drift=replace(config.drift, kind=drift),
        mirror=config.mirror and config.method == "sde" and drift != "none" and symmetric,
        posterior=replace(config.posterior, kind=config.posterior.kind or "gated"),
        noise=config.noise or ("scalar" if torus else "field"),
        matching_share=share if config.matching_share is None else config.matching_share,
    )
