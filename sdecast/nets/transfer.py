"""Carrying a model's weights over to one with other variables, static fields or resolution.

Each axis of a weight that runs over channels or features gets a label for every entry. Entries whose label both
models have are copied, and the others start at 0. So a new variable at first changes nothing, and stays as it is.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..data.regrid import Regridder
from .dynamics import Dynamics
from .memory import MODES
from .sphere import SphereTransport

Labels = dict[str, dict[int, list[Hashable]]]


@dataclass(frozen=True)
class Match:
    """A channel's counterpart in the source, which counts `factor` of its units for one of ours."""

    channel: int
    factor: float


@torch.no_grad()
def carry_over(source: Dynamics, ours: Dynamics, matches: dict[int, Match]) -> None:
    """Give `ours`, which has the statistics of its own data, what `source` has learned of the channels in `matches`.

    Both are on the CPU.
    """
    mine, theirs = list(matches), [match.channel for match in matches.values()]
    count, their_count = len(ours.layout.channels), len(source.layout.channels)
    zoom = ours.layout.grid.shape[0] / source.layout.grid.shape[0]
    _take_units(source, ours, matches, zoom)
    names: list[Hashable] = [matches[index].channel if index in matches else f"new {index}" for index in range(count)]
    our_labels, their_labels = _labels(ours, names), _labels(source, list(range(their_count)))

    hidden = torch.tensor([float(channel not in theirs) for channel in range(their_count)])
    weights = _without_flags(source, hidden)
    if isinstance(source.transport, SphereTransport):
        # The filters read anomalies in units of their size, and differences are taken across one cell.
        sizes = ours.normaliser.anomaly_size()[mine] / source.normaliser.anomaly_size()[theirs]
        for name in "transport.into.common", "transport.into.by_band":
            weights[name][..., theirs] *= zoom * sizes.flatten()
    for name, parameter in ours.named_parameters():
        if name in weights and not name.startswith("posterior."):
            weight = weights[name]
            if name in ("transport.cell_forcing", "noise.cells") and source.layout.grid != ours.layout.grid:
                weight = torch.from_numpy(Regridder(source.layout.grid, ours.layout.grid)(weight.numpy()))
            for axis, labels in our_labels.get(name, {}).items():
                weight = _relabelled(weight, axis, their_labels[name][axis], labels)
            parameter.copy_(weight)
    ours.accurate_steps.fill_(int(np.ceil(zoom * int(source.accurate_steps))))


def _take_units(source: Dynamics, ours: Dynamics, matches: dict[int, Match], zoom: float) -> None:
    """The flow's speed is learned for each unit of the state, so shared channels keep the source's scales."""
    our_views = ours.normaliser.view_scale.view(-1, len(ours.layout.channels))
    their_views = source.normaliser.view_scale.view(-1, len(source.layout.channels)).clone()
    their_views[1:3] /= zoom  # the two gradients
    for channel, match in matches.items():
        ours.normaliser.scale[channel] = source.normaliser.scale[match.channel] / match.factor
        our_views[:, channel] = their_views[:, match.channel]


def _without_flags(source: Dynamics, hidden: Tensor) -> dict[str, Tensor]:
    """Copies of the parameters, with the effect of the flags for the `hidden` channels made part of the others."""
    weights = {name: parameter.detach().clone() for name, parameter in source.named_parameters()}
    known = source.conditioning
    if not known.flags:
        return weights
    flags = slice(known.place_features - known.flags, known.place_features)
    biases = {
        "network.embedding.weight": "network.unet.stem.bias",
        "memory.network.embedding.weight": "memory.network.unet.stem.bias",
        "noise.network.hidden.weight": "noise.network.hidden.bias",
    }
    for weight in biases.keys() & weights.keys():
        weights[biases[weight]] += weights[weight][:, flags, 0, 0] @ hidden
    if isinstance(source.transport, SphereTransport) and (pairs := source.transport.pair_weights(hidden)) is not None:
        for name in "transport.out.common", "transport.out.by_band":
            weights[name] *= pairs
    return {name: weight for name, weight in weights.items() if name != "transport.by_hidden"}


def _labels(model: Dynamics, channels: list[Hashable]) -> Labels:
    """For each parameter whose shape depends on the data, the labels along those axes."""
    known, blueprint = model.conditioning, model.blueprint

    def copies(kind: str, count: int) -> list[Hashable]:
        return [(kind, copy, channel) for copy in range(count) for channel in channels]

    def numbered(kind: str, count: int) -> list[Hashable]:
        return [(kind, index) for index in range(count)]

    lags = numbered("lag", len(blueprint.lags))
    static: list[Hashable] = [("static", name) for name in blueprint.static]
    place = numbered("position", len(known.position)) + static + numbered(f"flag of {id(model)}", known.flags)
    time = numbered("time", known.time_features)
    views = copies("view", model.normaliser.features // len(channels))
    given = numbered("given", model.given.features)
    noise_inputs = place + time + given[: model.given.forced]
    if model.noise.kind == "state":
        noise_inputs += views + copies("size", len(views) // len(channels))
    return {
        "network.unet.stem.weight": {1: views + time + given},
        "network.embedding.weight": {1: place},
        "network.unet.head.weight": {0: channels},
        "network.unet.head.bias": {0: channels},
        "transport.into.common": {1: channels + static},
        "transport.into.by_band": {2: channels + static},
        "transport.out.common": {0: channels},
        "transport.out.by_band": {1: channels},
        "transport.relaxation": {0: channels},
        "transport.forcing": {0: ["constant", *static], 1: channels},
        "transport.cell_forcing": {0: channels},
        "memory.network.unet.stem.weight": {1: views + time + copies("miss", len(lags))},
        "memory.network.embedding.weight": {1: place},
        "memory.network.unet.head.weight": {0: copies("mode", MODES)},
        "memory.network.unet.head.bias": {0: copies("mode", MODES)},
        "memory.direct": {1: lags, 2: channels},
        "memory.calm": {0: lags, 1: channels},
        "noise.level": {1: channels},
        "noise.cells": {0: channels},
        "noise.spectrum": {1: channels},
        "noise.network.hidden.weight": {1: noise_inputs},
        "noise.network.head.weight": {0: channels},
    }


def _relabelled(weight: Tensor, axis: int, old: Sequence[Hashable], new: Sequence[Hashable]) -> Tensor:
    padded = torch.cat([weight, torch.zeros_like(weight.narrow(axis, 0, 1))], axis)
    return padded.index_select(axis, torch.tensor([old.index(label) if label in old else len(old) for label in new]))
