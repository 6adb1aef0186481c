"""The programs behind the benchmarks' kernels, as a GPU would get them. Building them needs no GPU."""

import torch

from sdekernels.programs import walk
from sdekernels.programs.layout import Runs
from sdesolve.integrate.problem import Problem
from sdesolve.integrate.request import Request
from sdesolve.integrate.sources import source_for
from sdesolve.tiers.choice import choose

from .workloads import Workload, layers, network, sigmoid


def timed_softplus(xp, p, t, y):
    x = xp.concatenate([xp.broadcast_to(t, (len(y), 1)), y], 1)
    return network(xp, p, "f", x, torch.nn.functional.softplus if xp is torch else lambda z: xp.logaddexp(z, 0))


def oscillators(xp, p, t, y):
    position, velocity = y[:, :11], y[:, 11:]
    springs = xp.roll(position, 1, 1) + xp.roll(position, -1, 1) - 2 * position
    return xp.concatenate([velocity, springs - position**3 - 0.1 * velocity], 1)


UNTUNED = [
    Workload("oscillators, 22 wide", [0.5] * 22, oscillators, lambda xp, p, t, y: 0.1 * xp.ones_like(y)),
    Workload(
        "general noise, 6 x 4",
        [0.3] * 6,
        lambda xp, p, t, y: network(xp, p, "f", y, xp.tanh),
        lambda xp, p, t, y: sigmoid(xp, network(xp, p, "g", y, None)).reshape(-1, 6, 4),
        layers("f", 6, 20, 6) | layers("g", 6, 24),
        noise=4,
    ),
    Workload(
        "MLP 11-48-48-10",
        [0.3] * 10,
        timed_softplus,
        lambda xp, p, t, y: 0.2 * sigmoid(xp, y),
        layers("f", 11, 48, 48, 10),
    ),
]
WIDE = Workload(
    "MLP 8-128-128-8",
    [0.3] * 8,
    lambda xp, p, t, y: network(xp, p, "f", y, xp.tanh),
    lambda xp, p, t, y: 0.1 * y,
    layers("f", 8, 128, 128, 8),
)


def tier(sde, y0, **options):
    """The tier that the CPU would run. Its graphs are the same on every device."""
    problem = Problem(Request(sde, y0, [0, 1], **{"method": "euler"} | options))
    return choose(problem, source_for(problem))[0]


def trajectory_programs(sde, y0, members, noise="drawn", **options):
    """The forward and the backward program of a solve with this many members."""
    with torch.no_grad():
        trajectory = tier(sde, y0, tier="trajectory", **options).trajectory
    variant = trajectory.variant("triton", members, "one", noise)
    return trajectory.build("triton", variant), trajectory.build("triton", variant, ("shared",))


def workload_programs(workload, members):
    return trajectory_programs(workload.sde("cpu"), torch.tensor(workload.y0(3)), members)


def wiener_program():
    return walk.build("triton", "f32", 1, "one", Runs(4, single=False, whole=True))
