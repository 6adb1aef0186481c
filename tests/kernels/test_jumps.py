"""The loop of jumps and the skipping of stopped tiles, on graphs that are built by hand."""

import pytest
import torch

import sdekernels as k
from sdekernels.programs.launch import reference
from tests.support import BACKENDS, assert_close, device_of

MEMBERS, EVENTS = 37, 3


def trajectory():
    """y drifts and then jumps a random number of times, until it is above 1.5. The last number counts jumps left."""
    y, left = k.slot("state", 0, "f64", 3), k.slot("state", 3, "f64")
    shared, own, chance = k.slot("shared", 0, "f64", 3), k.slot("own", 0, "f64"), k.slot("chances", 0, "f64")
    running, pending = y[0] < 1.5, left > 0
    moved = y + k.call("sin", y * shared) * own * 0.1 + k.slot("noise0", 0, "f64", 3) * 0.1
    step = k.concat([k.where(running, moved, y), k.where(running, chance * 4 - 1, 0)])
    size = k.call("tanh", k.dense(y, k.slot("shared", 3, "f64", 9), 3, False) + k.slot("sizes", 0, "f64", 3) * own)
    jump = k.concat([k.where(pending, y + size * shared, y), k.where(pending, left - 0.5 - chance, left)])
    return k.Trajectory(step, 3, (3,), 1, jump=k.Jump(jump, pending, 3), running=running)


@pytest.mark.parametrize("backend", BACKENDS)
def test_jumps_and_their_gradients_are_those_of_torch(backend):
    device, kernels = device_of(backend), trajectory()
    rows = torch.arange(EVENTS, device=device)
    index = torch.stack([rows, rows, torch.full_like(rows, -1), torch.ones_like(rows)], 1)
    events = k.Events(torch.ones(EVENTS, 4, dtype=torch.float64, device=device), index, 0)
    shapes = (MEMBERS, 4), (12,), (MEMBERS, 1)
    state, shared, own = (torch.rand(shape, dtype=torch.float64, device=device) for shape in shapes)
    state[:32, 0] += 1.4  # most of the first tile has stopped at the start
    state[:, 3] = 0
    inputs = [x.requires_grad_() for x in (state, shared, own)]
    variant = kernels.variant(backend, MEMBERS, "one", "drawn")
    run = k.Run(backend, variant, k.Keys(3), events, EVENTS, False, 2, shared.detach(), lambda: [])
    results = []
    for _, out in (k.solve(kernels, run, *inputs), reference(kernels, run, inputs)):
        results.append([out, *torch.autograd.grad(out.sin().sum(), inputs)])
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_chances_have_their_laws_and_are_independent_of_the_normals_of_their_block(backend):
    steps, members = torch.arange(4, device=device_of(backend)), 5000
    chances = k.chances(backend, k.Keys(1), steps, 0, members, torch.float64).view(-1, 2)
    normals = k.normals(backend, k.Keys(1), steps, 0, members, 2, torch.float64).view(-1, 2)
    chances[:, 1] = (-chances[:, 1]).exp()
    assert 0 < chances.min() <= chances.max() <= 1
    quantiles = torch.linspace(0, 1, len(chances), device=steps.device)[:, None]
    assert (chances.sort(0).values - quantiles).abs().max() < 2 / len(chances) ** 0.5
    correlation = torch.cat([chances, normals, normals.square()], 1).T.corrcoef().triu(1)
    assert correlation.abs().max() < 5 / len(chances) ** 0.5
