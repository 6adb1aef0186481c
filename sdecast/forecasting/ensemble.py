"""Ensembles from arrays: how many members are solved at once, and the one loop that solves a batch of them."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..config.stepping import Stepping
from ..config.times import HOUR, show_duration
from ..nets.forecaster import Forecaster
from ..storage.sizes import memory
from ..storage.tiles import Tiling, indices
from .given import knots
from .starts import Start

# Grid cells in one batch of members. On a CPU, larger batches fall out of the cache.
BATCH_CELLS = {"cpu": 2**15}
ACCELERATOR_BATCH_CELLS = 2**20  # where the memory is not known
CARD_SHARE = 0.25  # of a card's memory for one evaluation, since a CUDA graph holds as much again
MOST_NUMBERS = 2**23 - 1  # in a batch's state. Beyond, a card is busy anyway, and the solver replays no graph.
MOST_STEPS = 10**6

Member = tuple[Start, int]


def batch_size(dynamics: Forecaster) -> int:
    """The most members to solve at once. It does not depend on how much of a card is free, so that runs repeat."""
    channels, rows, columns = dynamics.layout.shape
    cells = BATCH_CELLS.get(dynamics.device.type, ACCELERATOR_BATCH_CELLS)
    if dynamics.device.type == "cuda":
        drift = dynamics.blueprint.config.drift
        # A generous count of the numbers alive at once: the transport's pairs, and a U-Net's skips and temporaries.
        floats_per_cell = 100 * channels + 2 * max(drift.widths) * (drift.blocks + 8)
        cells = min(int(CARD_SHARE * memory(dynamics.device) / (4 * floats_per_cell)), MOST_NUMBERS // channels)
    return max(1, cells // (rows * columns))


def check_steps(leads: np.ndarray, stepping: Stepping) -> None:
    if (steps := leads[-1] / HOUR / stepping.hours) > MOST_STEPS:
        raise ValueError(
            f"A lead of {show_duration(leads[-1])} takes {steps:,.0f} steps, and the limit is {MOST_STEPS:,}. "
            "Ask for a shorter lead or a longer dt."
        )


@torch.no_grad()
def stream_batch(
    dynamics: Forecaster, batch: Sequence[Member], leads: np.ndarray, seed: int, stepping: Stepping
) -> Iterator[Tensor]:
    """These members, solved together, at each of the distinct rising `leads`: (member, channel, y, x).

    Values are in physical units, on the model's device. A member that diverges raises FloatingPointError.
    """
    check_steps(leads, stepping)
    initial = torch.from_numpy(np.stack([start.state(number) for start, number in batch])).to(dynamics.device)
    later = leads[leads / HOUR > 0]
    if len(later) < len(leads):
        yield dynamics.normaliser.clipped(initial.clone())
    if not len(later):
        return
    times = np.array([start.time for start, _ in batch])
    seeds = [start.seed(seed, number) for start, number in batch]
    blueprint, given, past = dynamics.blueprint, None, None
    distinct, rows = _courses(batch)
    if blueprint.driven:
        needed = knots(later[-1], blueprint.interval)
        given = torch.from_numpy(np.stack([start.given(number, needed) for start, number in distinct]))
    if any(start.past for start, _ in distinct):
        past = torch.from_numpy(np.stack([start.earlier(number, len(blueprint.lags)) for start, number in distinct]))
    forecast = dynamics.rollout(initial, times, later / HOUR, seeds, stepping, given, rows, past)
    for lead, fields in zip(later, forecast, strict=True):
        if not fields.sum().isfinite() and not fields.isfinite().all():  # The sum is quicker, but can overflow.
            raise FloatingPointError(_divergence(dynamics, batch, fields, lead))
        yield fields


def _courses(batch: Sequence[Member]) -> tuple[list[Member], list[int]]:
    """One member for each distinct course that these follow, and each member's course among them."""
    row_of: dict[tuple, int] = {}
    courses: list[Member] = []
    rows = []
    for start, number in batch:
        row = row_of.setdefault((id(start), start.variant(number)), len(courses))
        if row == len(courses):
            courses.append((start, number))
        rows.append(row)
    return courses, rows


def _divergence(dynamics: Forecaster, batch: Sequence[Member], fields: Tensor, lead: np.timedelta64) -> str:
    row, channel = (~fields.isfinite()).flatten(2).any(2).nonzero()[0].tolist()
    start, number = batch[row]
    run = f" in trajectory {start.trajectory}" if start.trajectory else ""
    state = "not finite" if fields[row, channel].isnan().any() else "far outside the range of the training data"
    return (
        f"Member {number} of the forecast from {dynamics.layout.calendar.show(start.time)}{run} has diverged: "
        f"{dynamics.layout.channels[channel]} is {state} at lead {show_duration(lead)}. "
        "Ask for shorter leads, try a shorter dt, or train for longer."
    )


def stream_ensembles(
    dynamics: Forecaster, starts: Sequence[Start], leads: np.ndarray, members: int, seed: int, stepping: Stepping
) -> Iterator[Tensor]:
    """The whole ensembles at one lead after another: (start, member, channel, y, x), as `stream_batch` gives them."""
    dynamics.compiler.expect_forecast(len(starts) * members * stepping.evaluations(leads[-1] / HOUR))
    streams = []
    for some, numbers in Tiling.of((len(starts), members), batch_size(dynamics)):
        batch = list(itertools.product(starts[some], indices(numbers)))
        streams.append(stream_batch(dynamics, batch, leads, seed, stepping))
    for parts in zip(*streams, strict=True):
        yield torch.cat(parts).unflatten(0, (len(starts), members))
