"""Functions that would bias a fit in silence are refused on first use, and sound ones are not."""

import functools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from sdesolve import matching

KNOTS = torch.linspace(0, 1, 11)


@pytest.fixture(params=[torch.float32, torch.float64], autouse=True)
def precision(request, seeded_float64):
    torch.set_default_dtype(request.param)


def looked_up(t, table):
    return table[torch.searchsorted(KNOTS.to(t), t.contiguous()).clamp(0, 10)]


def interpolated(t, table, weight=lambda x: x):
    index = (10 * t).long().clamp(0, 9)
    return torch.lerp(table[index], table[index + 1], weight(10 * t - index)[:, None])


LOST = {
    "searchsorted": lambda t: looked_up(t, 3 * KNOTS[:, None].to(t)),
    "embedding": lambda t: nn.functional.embedding((999 * t).long(), torch.linspace(0, 3, 1000)[:, None]),
    "detach": lambda t: 3 * t.detach()[:, None],
    "numpy": lambda t: torch.from_numpy(np.sin(t.detach().numpy()))[:, None],
    "first time": lambda t: 3 * t[0].reshape(1, 1),
    "mean time": lambda t: (t - t.mean())[:, None],
    "a lookup beside a smooth part": lambda t: t[:, None].sin() + 0.1 * looked_up(t, KNOTS[:, None].to(t)),
    "one component detached": lambda t: torch.stack([t.sin(), 0.3 * t.detach()], 1),
    "one switch": lambda t: (t + (t > 0.7))[:, None],
    "detached weights": lambda t: interpolated(t, KNOTS[:, None].to(t).square(), torch.detach),
    "far from zero": lambda t: 100 + t.detach()[:, None].sin(),
}


@pytest.mark.parametrize("place", ["mean", "scale", "flow", "corrections"])
@pytest.mark.parametrize("fault", LOST)
def test_a_posterior_that_hides_its_dependence_on_time_is_refused(fault, place, make_sde):
    curve, x = LOST[fault], torch.zeros(8, 2)
    posterior = {
        "mean": matching.Affine(lambda t: (curve(t), 1.0), like=x),
        "scale": matching.Affine(lambda t: (0.0, 2 + curve(t)), like=x),
        "flow": matching.Flow(lambda eps, t: eps + curve(t), like=x),
        "corrections": matching.Bridge(lambda x0, x1, a: (curve(a), 1.0), x, x),
    }[place]
    for _ in range(2):
        with pytest.raises(ValueError, match=r"jumps as|autograd does not see|mixes members"):
            matching.loss(make_sde(), posterior)


def sound_curves():
    table, net = torch.randn(11, 2), nn.Sequential(nn.Linear(1, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 2))

    def in_half_precision(t):
        with torch.autocast("cpu", torch.bfloat16):
            return net(t[:, None])

    return {
        "kinks": lambda t: interpolated(t, table),
        "steep steps": lambda t: torch.sigmoid(300 * (t[:, None] - KNOTS.to(t))).sum(1, keepdim=True),
        "fast waves": lambda t: torch.sin(t[:, None] * torch.tensor([3000.0, 0.1])),
        "a root": lambda t: t[:, None].sqrt(),
        "dropout": lambda t: net(t[:, None]),
        "bfloat16": in_half_precision,
        "far from zero": lambda t: 1e5 + t[:, None],
        "constant but for rounding": lambda t: (t.sin() ** 2 + t.cos() ** 2)[:, None],
    }


@pytest.mark.parametrize("name", sound_curves())
def test_a_sound_posterior_passes_and_the_check_draws_nothing(name, make_sde):
    curve = sound_curves()[name]
    posterior, losses = matching.Affine(lambda t: (curve(t), 1.0), like=torch.zeros(256, 2)), []
    for _ in range(2):
        torch.manual_seed(1)
        losses.append((matching.loss(make_sde(), posterior), torch.rand(1)))
    assert_close(*losses)


def test_a_fault_that_a_network_of_zeros_hides_is_found_once_it_learns(make_sde):
    weight, run = torch.zeros(()), str(torch.get_default_dtype())
    posterior = matching.Affine(lambda t, run=run: (weight * t.detach()[:, None], 1.0), like=torch.zeros(4, 1))
    with pytest.raises(ValueError, match="autograd does not see"):
        for _ in range(16):
            matching.loss(make_sde(), posterior)
            weight += 0.1


def sinh_flow(size, **faults):
    gain = torch.tensor(0.5, requires_grad=True)
    parts = {
        "F": lambda eps, t, gain: torch.sinh(gain * eps).cumsum(1) + t[:, None],
        "inverse": lambda z, t, gain: torch.asinh((z - t[:, None]).diff(prepend=0 * z[:, :1])) / gain,
        "log_det": lambda eps, t, gain: (gain * torch.cosh(gain * eps)).log().sum(1),
    }
    parts |= {name: functools.partial(fault, parts[name]) for name, fault in faults.items()}
    F, inverse, log_det = (functools.partial(part, gain=gain) for part in parts.values())
    return matching.Flow(F, inverse, like=torch.zeros(6, size), log_det=log_det)


@pytest.mark.parametrize("size", [3, 40])
@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({"log_det": lambda f, eps, t, gain: -f(eps, t, gain)}, "log_det is not"),
        ({"log_det": lambda f, eps, t, gain: 0 * t}, "log_det is not"),
        ({"log_det": lambda f, eps, t, gain: f(eps, t, gain) + 5}, "log_det is not"),
        ({"log_det": lambda f, eps, t, gain: f(eps.detach(), t, gain)}, "log_det is not"),
        ({"inverse": lambda f, z, t, gain: 1.1 * f(z, t, gain)}, "does not invert"),
        ({"inverse": lambda f, z, t, gain: f(z.detach(), t, gain)}, "differentiable"),
        ({"inverse": lambda f, z, t, gain: f((z + z.detach()) / 2, t, gain)}, "differentiable"),
        ({"inverse": lambda f, z, t, gain: f(z, t, gain.detach())}, "gradients to its parameters"),
        ({"F": lambda f, eps, t, gain: f((eps + eps.detach()) / 2, t, gain)}, "changes with eps"),
    ],
)
def test_a_flow_whose_parts_disagree_is_refused(faults, message, size, make_sde):
    assert matching.loss(make_sde(), sinh_flow(size)).isfinite().all()
    with pytest.raises(ValueError, match=message):
        matching.loss(make_sde(), sinh_flow(size, **faults))


@pytest.mark.parametrize(
    ("forward", "inverse", "message"),
    [
        (lambda x, L: x @ L.T, lambda x, L: x @ L.inverse(), "does not invert"),
        (lambda x, L: x @ L.T, lambda x, L: x, "does not invert"),
        (lambda x, L: x @ L.T, lambda x, L: x @ L.detach().inverse().T, "gradients to its parameters"),
        (lambda x, L: x + 1, lambda x, L: x - 1, "must be linear"),
        (lambda x, L: x.sinh(), lambda x, L: x.asinh(), "must be linear"),
        (lambda x, L: x + x.detach(), lambda x, L: x / 2, "differentiable"),
        (lambda x, L: x.roll(1, 0), lambda x, L: x.roll(-1, 0), "mixes members"),
    ],
)
def test_a_wrong_noise_operator_is_refused(forward, inverse, message, make_sde, mixing):
    matrix = mixing.matrix.to(torch.get_default_dtype()).requires_grad_()

    def operator(x):
        return forward(x, matrix)

    operator.inverse = lambda x: inverse(x, matrix)
    with pytest.raises(ValueError, match=message):
        matching.loss(make_sde(noise_operator=operator), matching.Affine(lambda t: (0.0, 1.0), like=torch.zeros(4, 3)))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"g": lambda t, y: 2 + y.detach().sin()}, "g changes with the state"),
        ({"g": lambda t, y: torch.where(y > 0, 1.0, 2.0)}, "g jumps as the state"),
        ({"g": lambda t, y: 1 + y.mean(0).square().expand_as(y)}, "g mixes members"),
        ({"f": lambda t, y: t[0] * y}, "The SDE mixes members"),
    ],
)
def test_an_sde_that_matching_would_misread_is_refused(keywords, message, make_sde):
    with pytest.raises(ValueError, match=message):
        matching.loss(make_sde(**keywords), matching.Affine(lambda t: (0.0, 1.0), like=torch.zeros(8, 3)))


@pytest.mark.parametrize("kind", ["affine", "flow", "bridge"])
def test_a_float32_state_far_from_time_zero_has_the_loss_of_one_near_it(kind, make_sde):
    net, x = nn.Linear(3, 2).float(), torch.randn(16, 2).float()

    def loss(t0):
        def wave(t):
            return torch.sin(2 * math.pi * (t - t0) / 60).reshape(-1, 1)

        posterior = {
            "affine": matching.Affine(lambda t: (net(torch.cat([x, wave(t)], 1)), 1.0), t0, t0 + 60, like=x),
            "flow": matching.Flow(lambda eps, t: eps + wave(t), None, t0, t0 + 60, like=x),
            "bridge": matching.Bridge(lambda x0, x1, a: (0.0, 1.0), x, -x, t0, t0 + 60),
        }[kind]
        sde = make_sde(lambda t, y: net(torch.cat([y, wave(t)], 1)))
        return matching.loss(sde, posterior, generator=torch.Generator().manual_seed(0))

    assert_close(loss(1.7e9), loss(0.0), rtol=1e-4, atol=1e-4)
