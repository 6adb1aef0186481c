"""The losses. Each gives one value for each window of states, which depends on that window and its seed alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

import sdesolve
from sdesolve import matching

from ..config.stepping import EVALUATIONS, Stepping
from ..nets.dynamics import Dynamics
from ..nets.flow import Flow
from ..nets.given import Context
from ..verification.metrics import fair_crps
from ..verification.spectra import power_along_x

MEMBERS = 2  # The fair CRPS is unbiased from two members on.
KEPT_CELLS = 2**21  # cells times evaluations of the drift, up to which a solve keeps all for its backward pass
FIRST_WAVENUMBER = 4  # Longer waves are too few for one state's power to say much, and the CRPS sees them.
NEGLIGIBLE = 1e-4  # a variance in the state's unit, over all wavenumbers. Data may have no power at some.


@dataclass(frozen=True)
class Batch:
    """Normalised states one interval apart, (window, time, channel, y, x), with the first ones' context.

    The `weights` of the cells broadcast to (window, channel, y, x).
    """

    states: Tensor
    context: Context
    seeds: list[int]
    weights: Tensor
    generators: list[torch.Generator] | None = None


def matching_loss(dynamics: Dynamics, batch: Batch, stepping: Stepping) -> Tensor:
    """The path KL in nats per value. It takes no steps."""
    z0, z1 = batch.states.unbind(1)
    sde = dynamics.sde(batch.context, for_bridge=True)
    bridge = dynamics.bridge(z0, z1, batch.context, sde)
    return matching.loss(sde, bridge, weights=batch.weights, generator=batch.generators) / z0[0].numel()


def crps_loss(dynamics: Dynamics, batch: Batch, stepping: Stepping) -> Tensor:
    """The fair CRPS of a forecast at each later state, over its lead in intervals, so that all leads count.

    It cannot see small scales, which hold little of the variance, so the members' error in log power is added.
    """
    z0 = batch.states[:, 0].repeat(MEMBERS, 1, 1, 1)
    seeds = [seed + member for member in range(MEMBERS) for seed in batch.seeds]
    ts = dynamics.interval_hours * np.arange(batch.states.shape[1])
    cells = z0[:, 0].numel() * ts[-1] / stepping.hours * EVALUATIONS[stepping.method]
    kept = KEPT_CELLS if dynamics.network else 4 * KEPT_CELLS
    solve = sdesolve.sdeint if cells <= kept else sdesolve.sdeint_adjoint
    context = batch.context.repeated(MEMBERS)
    sde = dynamics.sde(context)
    zs = solve(sde, z0, ts, dt=stepping.hours, method=stepping.method, seed=seeds, on_nonfinite="ignore")
    settled = [dynamics.settled(z, context, t)[0] for t, z in zip(ts[1:].tolist(), zs[1:], strict=True)]
    return crps_of(dynamics, batch, torch.stack(settled))


def crps_of(dynamics: Dynamics, batch: Batch, settled: Tensor) -> Tensor:
    """The part of `crps_loss` that follows the solve, for states shaped (lead, member * window, channel, y, x)."""
    truth = dynamics.normaliser.censored(batch.states[:, 1:].transpose(0, 1))
    members = dynamics.normaliser.censored(settled.unflatten(1, (MEMBERS, -1)).transpose(0, 1))
    crps = (fair_crps(members, truth) * batch.weights).mean((2, 3, 4))
    losses = crps / torch.arange(1, len(crps) + 1, device=crps.device)[:, None]
    if weight := dynamics.blueprint.config.spectral_weight:
        ours, true = (short_waves(z, batch.weights, dynamics.normaliser.periodic[1]) for z in (members, truth))
        errors = (ours.mean(0) / true).log().abs().mean(-1)
        losses = losses + weight * (errors * batch.weights.mean((-2, -1))).mean(-1)
    return losses.mean(0)


def short_waves(z: Tensor, weights: Tensor, wraps: bool) -> Tensor:
    """The power of states (..., y, x) at the wavenumbers that the spectral term sees, with a floor under it."""
    spectrum = power_along_x(z, weights, wraps)
    return spectrum[..., min(FIRST_WAVENUMBER, spectrum.shape[-1] - 1) :] + NEGLIGIBLE / spectrum.shape[-1]


def flow_loss(flow: Flow, batch: Batch, stepping: Stepping) -> Tensor:
    """The squared error of the velocity, at one point on the line from a draw of noise to the true change."""
    z0, z1 = batch.states.unbind(1)
    generators: Sequence[torch.Generator | None] = batch.generators or [None] * len(z0)
    s = torch.stack([torch.rand(1, 1, 1, generator=own, device=z0.device) for own in generators])
    noise = torch.stack([torch.randn(z0.shape[1:], generator=own, device=z0.device) for own in generators])
    change = z1 - z0
    error = flow.velocity(z0, batch.context)(s, noise.lerp(change, s)) - (change - noise)
    return (error.square() * batch.weights).mean((1, 2, 3))
