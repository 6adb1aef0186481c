"""Ensembles from arrays: which noise each member gets, and how many are solved at once."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..config.stepping import Stepping
from ..config.times import HOUR, show_duration, show_time
from ..nets.forecaster import Forecaster
from ..storage.tiles import Tiling, indices

# Grid cells in one batch of members. On a CPU, larger batches fall out of the cache.
BATCH_CELLS = {"cpu": 2**15}
ACCELERATOR_BATCH_CELLS = 2**20
MOST_STEPS = 10**6
DIVERGED = 1000  # standard deviations from the training climate, in any cell


@dataclass(frozen=True)
class Start:
    """Where a forecast begins. Members take the `states`, (number, channel, y, x) in physical units, in turn."""

    states: np.ndarray
    time: np.datetime64
    trajectory: str = ""

    def seed(self, seed: int, member: int) -> int:
        """The member's own seed, so that its noise does not depend on what else is forecast with it."""
        name = f"{seed} {self.time.astype('M8[ns]').astype(np.int64)} {member} {self.trajectory}"
        return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")


Member = tuple[Start, int]


def batch_size(device: torch.device, shape: Sequence[int]) -> int:
    """The most members to solve at once, for states whose `shape` ends in (y, x)."""
    return max(1, BATCH_CELLS.get(device.type, ACCELERATOR_BATCH_CELLS) // (shape[-2] * shape[-1]))


def check_steps(leads: np.ndarray, stepping: Stepping) -> None:
    if (steps := leads[-1] / HOUR / stepping.hours) > MOST_STEPS:
        raise ValueError(
            f"A lead of {show_duration(leads[-1])} takes {steps:,.0f} steps, and the limit is {MOST_STEPS:,}. "
            "Ask for a shorter lead or a longer dt."
        )


def climate_spread(dynamics: Forecaster) -> Tensor:
    """Each channel's standard deviation over the training period and the whole grid, (channel,)."""
    mean, std = dynamics.normaliser.climate_mean, dynamics.normaliser.climate_std
    return (mean.var((-2, -1), correction=0) + std.square().mean((-2, -1))).sqrt()


@torch.no_grad()
def stream_batch(
    dynamics: Forecaster, batch: Sequence[Member], leads: np.ndarray, seed: int, stepping: Stepping
) -> Iterator[Tensor]:
    """These members, solved together, at each of the distinct rising `leads`: (member, channel, y, x).

    Values are in physical units, on the model's device. A member that diverges raises FloatingPointError.
    """
    check_steps(leads, stepping)
    states = np.stack([start.states[number % len(start.states)] for start, number in batch])
    initial = torch.from_numpy(states).to(dynamics.device)
    later = leads[leads / HOUR > 0]
    if len(later) < len(leads):
        yield initial.clone()
    if not len(later):
        return
    times = np.array([start.time for start, _ in batch])
    seeds = [start.seed(seed, number) for start, number in batch]
    climate, limits = dynamics.normaliser.climate_mean, DIVERGED * climate_spread(dynamics)
    for lead, fields in zip(later, dynamics.rollout(initial, times, later / HOUR, seeds, stepping), strict=True):
        if not (sound := ((fields - climate).abs_().amax((-2, -1)) <= limits).all(1)).all():
            start, number = batch[row := sound.tolist().index(False)]
            run = f" in trajectory {start.trajectory}" if start.trajectory else ""
            far = f"over {DIVERGED:,} standard deviations from the training climate"
            raise FloatingPointError(
                f"Member {number} of the forecast from {show_time(start.time)}{run} has diverged: it is "
                f"{far if fields[row].isfinite().all() else 'not finite'} at lead {show_duration(lead)}. "
                "Try a shorter dt, or train for longer."
            )
        yield fields


def _batches(dynamics: Forecaster, starts: Sequence[Start], members: int) -> Iterator[list[Member]]:
    """Every member of every start, in batches of nearly one size."""
    size = batch_size(dynamics.device, starts[0].states.shape)
    for some, numbers in Tiling.of((len(starts), members), size):
        yield [(start, number) for start in starts[some] for number in indices(numbers)]


def stream_ensembles(
    dynamics: Forecaster, starts: Sequence[Start], leads: np.ndarray, members: int, seed: int, stepping: Stepping
) -> Iterator[Tensor]:
    """The whole ensembles at one lead after another: (start, member, channel, y, x), as `stream_batch` gives them."""
    streams = [stream_batch(dynamics, batch, leads, seed, stepping) for batch in _batches(dynamics, starts, members)]
    for parts in zip(*streams, strict=True):
        yield torch.cat(parts).unflatten(0, (len(starts), members))


def run_ensembles(
    dynamics: Forecaster,
    starts: Sequence[Start],
    leads: np.ndarray,
    members: int,
    seed: int,
    stepping: Stepping,
    progress: bool = False,
) -> np.ndarray:
    """Forecasts in physical units, shaped (start, member, lead, channel, y, x), at distinct rising `leads`."""
    result = np.empty((len(starts) * members, len(leads), *starts[0].states.shape[1:]), np.float32)
    first = 0
    with progress_bar(len(result) * len(leads), progress) as bar:
        for batch in _batches(dynamics, starts, members):
            for index, fields in enumerate(stream_batch(dynamics, batch, leads, seed, stepping)):
                result[first : first + len(batch), index] = fields.cpu().numpy()
                bar.update(len(batch))
            first += len(batch)
    return result.reshape(len(starts), members, *result.shape[1:])


def progress_bar(states: int, shown: bool) -> tqdm:
    return tqdm(desc="forecasting", total=states, unit="state", disable=None if shown else True)
