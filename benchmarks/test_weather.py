"""Forecasts, training steps and simulations, against eager float32 with the same weights."""

import copy
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import sdecast
from sdecast.config.stepping import Stepping
from sdecast.data.sqg import Physics
from sdecast.nets.precision import has_bfloat16
from sdecast.sqg.simulation import CPU_BATCH
from sdecast.sqg.solver import SQG
from sdecast.training.losses import Batch, matching_loss
from sdecast.verification.metrics import fair_crps
from sdesolve import matching
from tests.support import torch_threads

from . import eager
from .timing import finished
from .weather_jobs import untrained

PAPER_STEP = Stepping("euler", 1 / 64)
SAMPLED_STEPS = 16
"""A baseline of thousands of equal steps is timed on this many, and scaled."""
TRAINING_MINUTES = 1.5


def papers_model(device, members):
    """The paper's ERA5 set-up with random weights, in the precision that is faster on the device."""
    dynamics, z, context = untrained(device, members, "abcde", "paper-era5")
    dynamics.precision = "bfloat16" if has_bfloat16(device) else "float32"
    return dynamics, z, context


@torch.no_grad()
def solved(dynamics, z, context, hours, stepping, tree=False):
    (last,) = dynamics.solve(z, context, np.array([hours]), list(range(len(z))), stepping, tree)
    return last


def test_solver_step(race):
    dynamics, z, context = papers_model("cpu", 8)
    with torch.no_grad():
        ours = dynamics.drift(context)(z.new_zeros(()), z)
        with eager.plainly(dynamics):
            theirs = dynamics.drift(context)(z.new_zeros(()), z)
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    peers = {"eager": lambda: eager.euler(dynamics, z, context, 1, PAPER_STEP.hours)}
    race(lambda: solved(dynamics, z, context, PAPER_STEP.hours, PAPER_STEP), peers, 2)


def test_matching_step(race):
    """The baseline's posterior network sees the time, and autograd differentiates it by a double backward pass."""
    dynamics, z0, context = papers_model("cpu", 8)
    z1, optimiser = z0 + torch.randn_like(z0), torch.optim.AdamW(dynamics.parameters(), 1e-6)
    batch = Batch(torch.stack([z0, z1], 1), context, list(range(len(z0))), torch.ones(z0.shape[2], 1))

    def update(losses):
        optimiser.zero_grad()
        losses.mean().backward()
        optimiser.step()

    def corrections(x0, x1, a):
        network = dynamics.posterior.at_place(dynamics.conditioning.place(), "float32")
        time = dynamics.conditioning.time(context.clock) + a.view(-1, 1, 1, 1)
        mu, sigma, *_ = network(dynamics.normaliser.views((x0 + x1) / 2), time, x1 - x0).split(x0.shape[1], 1)
        return mu, functional.softplus(sigma)

    def baseline():
        with eager.plainly(dynamics):
            update(matching.loss(dynamics.sde(context), matching.Bridge(corrections, z0, z1)) / z0[0].numel())

    baseline()
    race(lambda: update(matching_loss(dynamics, batch, PAPER_STEP)), {"eager": baseline}, 4)


@pytest.fixture
def gfs():
    pytest.importorskip("netCDF4")
    if not (folder := os.environ.get("SDECAST_TEST_DATA")):
        pytest.skip("SDECAST_TEST_DATA does not name the folder of real weather files")
    return sdecast.open_data(Path(folder, "gfs/gfs_z500_t850_6h_5.625deg.nc"))


def test_trained_forecast(race, report, gfs):
    """24 h of 8 members by a U-Net that is trained here, at the scheme and step that its training chose."""
    model = sdecast.fit(
        gfs, minutes=TRAINING_MINUTES, transport=False, mirror=False, test_from="2021-05-01", device="cpu"
    )
    rmse = sdecast.score(model, gfs, leads="24h", max_starts=16)["rmse"].sel(channel="z500").squeeze()
    skill = float(rmse.sel(forecast="model") / rmse.sel(forecast="persistence"))

    dynamics, first, day = model.dynamics, model.split.test_from, np.timedelta64(24, "h")
    times = [time for time in gfs.time.values if time >= first and time + day in gfs.time.values]
    weights, crps = torch.from_numpy(model.layout.grid.weights()), {model.stepping: 0, PAPER_STEP: 0}
    for time in times[0], times[-1]:
        start, truth = torch.from_numpy(model.layout.read(gfs.sel(time=[time, time + day]))[0, 0])
        z, context = dynamics.started(start.expand(8, -1, -1, -1), np.full(8, time))
        for stepping in crps:
            members = dynamics.normaliser.decode(solved(dynamics, z, context, 24.0, stepping, tree=True))
            crps[stepping] += (fair_crps(members, truth) * weights).mean((1, 2))
    excess = float((crps[model.stepping] / crps[PAPER_STEP]).max() - 1)
    text = f"{model.stepping}: z500 RMSE {skill:.0%} of persistence's, CRPS {excess:+.2%} from the baseline's"
    report(text, met=skill < 0.6 and excess < 0.01)

    initial, scale = gfs.sel(time=times[-1:]).load(), 24 / PAPER_STEP.hours / SAMPLED_STEPS
    peers = {"eager": lambda: eager.euler(dynamics, z, context, SAMPLED_STEPS, PAPER_STEP.hours)}
    race(lambda: model.forecast(initial, "24h", members=8), peers, 20, scale)


@pytest.fixture
def one_thread():
    with torch_threads(1):
        yield


def test_sqg_simulation(race, one_thread):
    """Ten steps of one batch. The peers take one trajectory, and their time is scaled."""
    solver, theta = SQG(Physics()), torch.randn(CPU_BATCH, 2, 64, 64, generator=torch.Generator().manual_seed(0))
    steppers = {name: eager.sqg_stepper(Physics(), fft) for name, fft in eager.fft_libraries().items()}
    for advance in steppers.values():
        np.testing.assert_allclose(advance(theta[0].numpy(), 10), solver.advance(theta[:1], 10)[0], atol=1e-4)
    peers = {name: lambda advance=advance: advance(theta[0].numpy(), 10) for name, advance in steppers.items()}
    race(lambda: solver.advance(theta, 10), peers, 3, CPU_BATCH)


def test_five_days(race, report, benchmark, cuda):
    """24 members for 120 h by the paper's U-Net, in RK4 steps of an hour. Random weights say nothing of CRPS."""
    dynamics, z, context = papers_model(cuda, 24)
    plain, dynamics.compiler.wanted = copy.deepcopy(dynamics), True
    peers = {"eager": lambda: eager.euler(plain, z, context, SAMPLED_STEPS, PAPER_STEP.hours)}
    finished(peers["eager"])()
    race(
        lambda: solved(dynamics, z, context, 120.0, Stepping("rk4", 1.0)),
        peers,
        1,
        120 / PAPER_STEP.hours / SAMPLED_STEPS,
    )
    seconds = benchmark.extra_info.get("seconds", np.nan)
    report(f"{seconds:7.2f} s, against a target of 5 s", met=seconds < 5)


def test_thousand_members(race, cuda):
    """1,000 members for 5 days by the default global model, compiled, over eager float32 with the same scheme."""
    dynamics, z, context = untrained(cuda, 1000, "ab")
    stepping = Stepping("euler", 1.5)
    plain = copy.deepcopy(dynamics)
    dynamics.precision, dynamics.compiler.wanted = "bfloat16" if has_bfloat16(cuda) else "float32", True
    peers = {"eager": lambda: eager.euler(plain, z, context, 80, stepping.hours)}
    finished(peers["eager"])()
    race(lambda: solved(dynamics, z, context, 120.0, stepping), peers, 4)
