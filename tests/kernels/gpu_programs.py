"""Compiles a sample of every kind of Triton kernel for real architectures. This needs no GPU, and no interpreter."""

import json

import torch

import sdesolve
from benchmarks.workloads import LORENZ, MLP, OTHERS
from sdekernels.gpu.kernel import Kernel
from sdekernels.programs import tree, walk
from sdekernels.programs.layout import Runs
from sdesolve.integrate.problem import Problem
from sdesolve.integrate.request import Request
from sdesolve.integrate.sources import source_for
from sdesolve.tiers.choice import choose


def tier(sde, y0, **options):
    problem = Problem(Request(sde, y0, [0, 1], **{"method": "euler"} | options))
    return choose(problem, source_for(problem))[0]


def trajectories(sde, y0, noise="drawn", **options):
    trajectory = tier(sde, y0, **options).trajectory
    variant = trajectory.variant("triton", len(y0), "one", noise)
    return [trajectory.build("triton", variant), trajectory.build("triton", variant, ("shared",))]


def fields():
    for dtype, runs in ((torch.float32, Runs(4, False, True)), (torch.float64, Runs(4, False, False))):
        step = tier(LORENZ.sde("cpu"), torch.ones(2, 3, dtype=dtype), tier="step")._plan(True)[1][-1][1]
        for kernel in (step, step._pullback((True, True, True))[0]):
            yield kernel.build("triton", ("full", "shared", "member")[: len(kernel.reads)], "one", runs)
        for parts in (1, 2):
            yield walk.build("triton", step.dtype, parts, "each" if parts == 2 else "one", runs)
            yield tree.build("triton", step.dtype, parts, "one", parts == 2, runs)


def closed_forms():
    yield from trajectories(LORENZ.sde("cpu"), torch.ones(99, 3))
    yield from trajectories(LORENZ.sde("cpu"), torch.ones(99, 3, dtype=torch.float64), "mixed", method="srk")
    for workload in OTHERS[0], OTHERS[3]:
        yield from trajectories(workload.sde("cpu"), torch.tensor(workload.y0(99)))


def networks():
    yield from trajectories(MLP.sde("cpu"), torch.tensor(MLP.y0(99)))


def too_wide():
    for width in (128, 256):
        net = torch.nn.Sequential(*(torch.nn.Linear(*pair) for pair in [(8, width), (width, width), (width, 8)]))
        yield trajectories(sdesolve.SDE(lambda t, y, net=net: net(y), lambda t, y: 0.1), torch.ones(99, 8))[1]


def main(group, architecture):
    kernels = [Kernel(program) for program in globals()[group]()]
    spills = [
        kernel.resources(architecture).local_bytes if kernel.fits_on(architecture) else None for kernel in kernels
    ]
    print(json.dumps(spills))
