"""Time reaches f in the precision of ts, and no step has length zero."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import sdesolve
from sdesolve import SDE, sdeint
from tests.support import assert_close

F64 = torch.float64
EPOCH = 1.7e9
GBM = SDE(lambda t, y: -y, lambda t, y: y / 2)


@pytest.mark.parametrize("spelled", [lambda x: torch.tensor(x, dtype=F64), np.array, list, lambda x: list(map(int, x))])
@pytest.mark.parametrize("way", [{}, {"backend": "torch"}, {"tier": "step"}, {"adaptive": "member"}], ids=str)
@pytest.mark.parametrize("cos", [torch.cos, math.cos])
def test_a_float32_state_sees_every_digit_of_a_large_time(spelled, way, cos):
    sde = SDE(lambda t, y: cos(2 * math.pi * (t - EPOCH) / 60) + 0 * y, lambda t, y: 0)
    y = sdeint(sde, torch.zeros(1, 1), spelled([EPOCH, EPOCH + 15]), dt=0.125, **way)[-1]
    assert y.dtype == torch.float32 and y.item() == pytest.approx(30 / math.pi, rel=1e-4)


@pytest.mark.parametrize("way", [{}, {"backend": "torch"}, {"logqp": True}, {"method": "milstein"}], ids=str)
def test_a_float64_time_can_still_be_fed_to_a_float32_network(way):
    net, embedding = nn.Linear(3, 2), nn.Linear(1, 2)

    def f(t, y):
        return net(torch.cat([t.expand(len(y), 1), y], 1)) + embedding(t.view(1, 1)) + torch.full_like(y, t) * t

    sde, y0 = SDE(f, lambda t, y: 1 + t * y.tanh() / 2, h=lambda t, y: -t * y), torch.rand(4, 2)
    found, expected = (
        sdeint(sde, y0, ts, dt=1 / 64, seed=0, **{"method": "euler"} | way) for ts in (np.array([0.0, 1.0]), [0, 1])
    )
    torch.testing.assert_close(found, expected)


def test_the_times_that_are_yielded_have_the_precision_of_ts():
    ts = torch.tensor([EPOCH, EPOCH + 0.5], dtype=F64)
    assert [t.item() for t, _ in sdesolve.trajectory(GBM, torch.ones(1, 1), ts, dt=0.25)] == ts.tolist()


@pytest.mark.parametrize("nested", [False, True])
def test_a_time_that_needs_a_gradient_is_refused_in_a_list_too(nested):
    horizon = torch.tensor(1.0, requires_grad=True)
    with pytest.raises(ValueError, match="ts must not require a gradient"):
        sdeint(GBM, torch.ones(1, 1), [[0.0], [horizon]] if nested else [0.0, horizon])
    with pytest.raises(ValueError, match="ts must not require a gradient"):
        torch.func.jvp(lambda end: sdeint(GBM, torch.ones(1, 1), [0.0, end]), (torch.ones(()),), (torch.ones(()),))


@pytest.mark.parametrize("adaptive", [True, "member"])
def test_adaptive_steps_leave_no_sliver_before_an_output(adaptive):
    options = {"method": "milstein", "options": {"grad_free": True}, "dt": 0.05, "rtol": 1e-3, "backend": "torch"}
    for seed in range(12):
        ts = torch.linspace(0, 0.3, 5, dtype=F64)
        assert sdeint(GBM, torch.ones(1, 1, dtype=F64), ts, adaptive=adaptive, seed=seed, **options).isfinite().all()
    ts = [0, 0.1, np.nextafter(0.1, 1), 0.3]
    ys = sdeint(GBM, torch.ones(2, 1, dtype=F64), ts, adaptive=adaptive, seed=0, **options)
    torch.testing.assert_close(ys[1], ys[2])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", [lambda y: y.clamp_(max=0.5), lambda y: y.numpy().fill(0), lambda y: y.data.neg_()])
def test_editing_a_yielded_state_in_place_is_an_error(edit, mode):
    with mode():
        states = sdesolve.trajectory(GBM, torch.ones(2, 1), [0, 0.01, 0.02])
        edit(next(states)[1].clone())
        edit(next(states)[1])
        with pytest.raises(RuntimeError, match="changed in place"):
            next(states)


def test_unseeded_continuations_of_one_state_are_independent():
    brownian, y0, options = SDE(lambda t, y: 0, lambda t, y: 1), torch.zeros(20_000, 1), {"dt": 0.5, "method": "euler"}
    first, state = sdeint(brownian, y0, [0, 1], extra=True, **options)
    later = [sdeint(brownian, y0, [1, 2], extra_solver_state=state, **options) for _ in range(2)]
    assert (torch.stack([ys[1, :, 0] for ys in (first, *later)]).cov() - torch.eye(3)).abs().max() < 0.04


@pytest.mark.parametrize("way", [{"backend": "torch"}, {"tier": "step"}], ids=str)
def test_outputs_between_steps_reuse_the_evaluations_of_the_whole_step(way):
    calls, ts = [], torch.linspace(0, 1, 38)
    options = {"dt": 0.1, "method": "euler", "seed": 0}
    found = sdeint(SDE(lambda t, y: calls.append(0) or -y, GBM.g), torch.ones(3, 1), ts, **options, **way)
    assert len(calls) == 10
    assert_close(found, sdeint(GBM, torch.ones(3, 1), ts, tier="trajectory", **options))


@pytest.mark.parametrize("way", [{}, {"backend": "torch"}], ids=str)
@pytest.mark.parametrize(
    "column", [lambda t, y: t.to(y.device).expand(len(y), 1), lambda t, y: torch.ones(len(y), 1).to(t)]
)
def test_a_float64_time_that_is_moved_to_a_device_is_still_rounded_for_a_network(column, way):
    net, y0 = nn.Linear(3, 2), torch.rand(4, 2)
    sde = SDE(lambda t, y: net(torch.cat([column(t, y), y], 1)), lambda t, y: 0.1)
    found, expected = (sdeint(sde, y0, ts, dt=1 / 64, seed=0, **way) for ts in (np.array([0.0, 1.0]), [0, 1]))
    torch.testing.assert_close(found, expected)


def test_a_short_continuation_gets_its_times_as_the_unbroken_solve_does():
    sde, y0, options = SDE(lambda t, y: (7.3 * t).cos() - y, lambda t, y: 0.1), torch.ones(4, 1), {"dt": 0.1}
    first, state = sdeint(sde, y0, [0, 100], seed=0, extra=True, tier="trajectory", **options)
    rest = sdeint(sde, first[-1], [100, 101], extra_solver_state=state, tier="trajectory", **options)
    assert torch.equal(rest[-1], sdeint(sde, y0, [0, 101], seed=0, tier="trajectory", **options)[-1])
