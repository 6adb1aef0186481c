"""The stages of a run, and the data that each of their steps sees."""

import itertools
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from torch import Tensor

from ..config.settings import Config
from ..config.times import show_duration
from ..data.series import Series
from ..storage import ranks
from .losses import MEMBERS, crps_loss, flow_loss, matching_loss
from .period import Period, Sample

SOLVE_COST = 8  # of a step through the solver over one interval, in matching steps; it only divides a total of steps


@dataclass(frozen=True)
class Stage:
    """`batch` of the `windows`, each `intervals` long, make a step. `share` is the stage's part of the time."""

    name: str
    loss: Callable[..., Tensor]
    share: float
    windows: np.ndarray
    intervals: int
    batch: int

    @property
    def solves(self) -> bool:
        return self.loss is crps_loss


def plan(config: Config, series: Series) -> list[Stage]:
    interval, share = series.interval(), config.matching_share or 0.0
    pairs = series.windows(interval, 1, "training")
    if config.method == "flow":
        return [Stage("flow matching", flow_loss, 1.0, pairs, 1, config.batch_size)]
    stages = [Stage("SDE Matching", matching_loss, share, pairs, 1, config.batch_size)]
    horizon, windows = longest_windows(series, interval, config.horizon, "training")
    batch = max(1, config.batch_size // MEMBERS)
    for intervals, among in {1: pairs, horizon: windows}.items():
        part = (1 - share) / len({1, horizon})
        name = f"CRPS over {show_duration(intervals * interval)}"
        stages.append(Stage(name, crps_loss, part, among, intervals, max(1, batch // min(2, intervals))))
    return [stage for stage in stages if stage.share > 0]


def longest_windows(
    series: Series, interval: np.timedelta64, most: int, period: str, wanted: float = 0.4
) -> tuple[int, np.ndarray]:
    """The longest windows, up to `most` intervals, that start at the share `wanted` of the pairs' times."""
    pairs = series.windows(interval, 1, period)
    for intervals in range(most, 1, -1):
        if len(windows := series.windows(interval, intervals, period)) >= wanted * len(pairs):
            return intervals, windows
    return 1, pairs


def step_counts(steps: int | list[int] | None, stages: list[Stage]) -> list[int | None]:
    """Each stage's steps, or None where the clock is to decide them."""
    if steps is None:
        return [None] * len(stages)
    if isinstance(steps, list):
        if len(steps) != len(stages):
            names = ", ".join(stage.name for stage in stages)
            raise ValueError(f"steps lists {len(steps)} counts, but the stages are: {names}. Give one for each.")
        return list(steps)
    speeds = np.array([stage.share / (SOLVE_COST * stage.intervals if stage.solves else 1) for stage in stages])
    ends = np.ceil(steps * speeds.cumsum() / speeds.sum() - 1e-9).astype(int)
    return np.diff(ends, prepend=0).tolist()


def samples(
    stage: Stage, period: Period, lags: np.ndarray, key: tuple[int, int], first: int
) -> Generator[tuple[Sample | None, list[int]], None, None]:
    """This process's windows, if it has any, and their seeds, for each step from `first` on, read one step ahead.

    They follow from `key` and the step alone, so a resumed run sees what an unbroken one does.
    """

    @lru_cache(2)
    def shuffled(epoch: int) -> np.ndarray:
        return np.random.default_rng([*key, 0, epoch]).permutation(stage.windows)

    def read(step: int) -> tuple[Sample | None, list[int]]:
        mine = ranks.share(stage.batch)
        places = (divmod(step * stage.batch + row, len(stage.windows)) for row in mine)
        windows = np.array([shuffled(epoch)[index] for epoch, index in places], int).reshape(-1, 2)
        seeds = np.random.default_rng([*key, 1, step]).integers(2**62, size=stage.batch)[mine].tolist()
        return period.take(windows, stage.intervals, lags) if seeds else None, seeds

    with ThreadPoolExecutor(1) as reader:
        ahead = reader.submit(read, first)
        for step in itertools.count(first + 1):
            ready, ahead = ahead.result(), reader.submit(read, step)
            yield ready
