"""CUDA graphs give the plain result or are not used. What decides that is tested without a GPU too."""

import functools
import itertools
import logging
import random
import sys
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

import sdesolve
from sdesolve.tiers.capture import Unreplayable, frozen_state, watched_call
from tests.support import assert_close

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
RATE = 1.0


class Settings:
    rate = 1.0

    def scaled(self, y):
        return y * self.rate * RATE * sys.modules[__name__].RATE


class Slotted:
    __slots__ = ("rate",)


def test_the_frozen_state_changes_with_whatever_a_function_can_read_and_with_nothing_else(monkeypatch):
    net, settings, slotted = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0)), Settings(), Slotted()
    table, generator, module = {"a": [np.ones(2)]}, np.random.default_rng(0), types.ModuleType("constants")
    scale, module.rate, slotted.rate = torch.ones(()), 1, 1
    compiled = torch.compile(net, backend="eager")
    f = functools.partial(lambda x, y: (compiled(settings.scaled(y)), slotted, x, generator, module.rate, scale), table)
    changes = [
        net.eval,
        lambda: net[0].register_forward_hook(print),
        lambda: setattr(net[0].bias, "data", torch.zeros(2)),
        lambda: net.requires_grad_(False),
        lambda: monkeypatch.setattr(Settings, "rate", 2.0),
        lambda: monkeypatch.setitem(globals(), "RATE", 2.0),
        lambda: setattr(slotted, "rate", 2),
        lambda: setattr(module, "rate", 2),
        lambda: table["a"][0].fill(2),
        lambda: scale.data.mul_(2),
        generator.random,
    ]
    f(torch.ones(2))
    before = frozen_state([f])
    f(torch.ones(2))
    assert before.change() is None
    for n, change in enumerate(changes):
        before = frozen_state([f])
        assert before.change() is None
        change()
        assert before.change(), n
    for unbounded in (itertools.count(), [[] for _ in range(300_000)], np.zeros(10**7)):
        with pytest.raises(Unreplayable):
            frozen_state([unbounded])


def faults(device):
    counter, generator = torch.zeros((), device=device), torch.Generator(device).manual_seed(0)
    return {
        "float(t)": (lambda t, y: y * float(t), "host"),
        "branch": (lambda t, y: y if t < 0.5 else -y, "host"),
        "mask": (lambda t, y: y * y[y > 0].mean(), "host"),
        "randn": (lambda t, y: torch.randn_like(y), "random"),
        "generator": (lambda t, y: torch.randn(y.shape, generator=generator, device=device), "random"),
        "dropout": (lambda t, y: nn.functional.dropout(y), "random"),
        "random": (lambda t, y: -y if random.random() < 0.1 else y, "random"),
        "numpy.random": (lambda t, y: -y if np.random.rand() < 0.1 else y, "random"),
        "in place": (lambda t, y: y * counter.add_(0.01), "writes to a tensor from outside"),
    }


@pytest.mark.parametrize("name", faults("cpu"))
def test_the_watch_finds_what_a_graph_would_freeze(name):
    f, reason = faults("cpu")[name]
    _, watch = watched_call(lambda: f(torch.zeros(()), torch.ones(3)), [f], torch.device("cpu"))
    assert reason in watch.fault


@pytest.fixture
def replays(monkeypatch):
    """The graph behind each replay."""
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(graph) or replay(graph))
    monkeypatch.setattr("sdesolve.tiers.capture._LEAST_OPERATIONS", 0)
    return graphs


def solve(sde, ts=(0, 0.4, 0.41, 1), **options):
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    y0 = torch.rand(3, 4, 8, 8, device="cuda")
    options = {"dt": 1 / 32, "method": "euler", "seed": [5, 6, 7], "tier": "step", "on_nonfinite": "ignore"} | options
    with torch.no_grad():
        for _, y in sdesolve.trajectory(sde, y0, ts, **options):
            yield y


def plainly(sde, *args, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sdesolve.tiers.capture._LEAST_OPERATIONS", float("inf"))
        return torch.stack(list(solve(sde, *args, **options)))


def field_sde(kind):
    layers = nn.Conv2d(4, 8, 3, padding=1, padding_mode="circular"), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 4, 1)
    net, gain = nn.Sequential(*layers).cuda(), torch.rand(8, 5, device="cuda")
    compiled = torch.compile(net)

    def filtered(x):
        return torch.fft.irfft2(torch.fft.rfft2(x) * gain)

    def f(t, y):
        with torch.autocast("cuda", torch.bfloat16, enabled=kind == "bf16"):
            return (compiled if kind == "compiled" else net)(y) * t.cos() - filtered(y)

    return sdesolve.SDE(f, lambda t, y: 0.5 + t, additive=True, noise_operator=filtered if kind == "operator" else None)


@needs_gpu
@pytest.mark.parametrize(
    ("method", "kind"),
    [("euler", "plain"), ("shark", "operator"), ("rk4", "bf16"), ("euler", "compiled"), ("reversible_heun", "plain")],
)
def test_a_cuda_graph_gives_the_uncaptured_result_and_lasts_across_outputs(replays, caplog, method, kind):
    caplog.set_level(logging.INFO, "sdesolve")
    sde, ts = field_sde(kind), np.linspace(0, 1, 21)
    found = torch.stack(list(solve(sde, ts, method=method)))
    assert len(replays) >= 44 and len(set(replays)) <= 2, caplog.text
    assert torch.equal(found, plainly(sde, ts, method=method))
    assert_close(found, plainly(sde, ts, method=method, backend="torch", tier=None), 1e5 if kind == "bf16" else 5e3)


@needs_gpu
def test_cuda_graphs_follow_an_outer_autocast_inference_mode_and_a_brownian_object(replays):
    net = nn.Linear(8, 8).cuda()
    sde = sdesolve.SDE(lambda t, y: net(y), lambda t, y: y.sin())
    options = {"bm": sdesolve.BrownianInterval(0, 1, (3, 4, 8, 8), device="cuda"), "seed": None, "method": "milstein"}
    for context in (lambda: torch.autocast("cuda", torch.bfloat16), torch.inference_mode):
        replays.clear()
        with context():
            assert torch.equal(torch.stack(list(solve(sde, **options))), plainly(sde, **options))
        assert len(replays) > 25


@needs_gpu
def test_replayed_cuda_steps_never_wait_for_the_device(replays):
    states = solve(field_sde("operator"), np.linspace(0, 1, 21), method="rk4")
    for _ in range(5):
        next(states)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(states)) == 16 and len(replays) > 40
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_a_change_between_outputs_reaches_a_cuda_graph(replays):
    def run(**options):
        settings, weight, states = Settings(), torch.ones((), device="cuda"), []
        sde = sdesolve.SDE(lambda t, y: settings.scaled(y) * weight, lambda t, y: 0.1)
        for n, y in enumerate(solve(sde, np.linspace(0, 2, 9), **options)):
            states.append(y)
            settings.rate = -2.0 if n >= 3 else 1.0
            weight.data.mul_(0.9)
        return torch.stack(states)

    assert_close(run(), run(backend="torch", tier=None))
    assert len(set(replays)) == 2


def more_faults():
    calls = types.SimpleNamespace(inner=types.SimpleNamespace(count=0))

    def counting(t, y):
        calls.inner.count += 1
        return y if calls.inner.count < 20 else -y

    def synchronising(t, y):
        torch.cuda.current_stream().synchronize()
        return y

    return faults("cuda") | {
        "counter": (counting, "changes 'count'"),
        "clock": (lambda t, y: y + 0 * (y * time.perf_counter()), "clock"),
        "list": (lambda t, y: y * y.new_tensor([1.0]), "host"),
        "tolist": (lambda t, y: y * t.tolist(), "host"),
        "synchronize": (synchronising, "capturing it raised"),
        "solve": (lambda t, y: torch.linalg.solve(torch.eye(8, device="cuda") + t, y), "capturing it raised"),
    }


@needs_gpu
@pytest.mark.parametrize("name", [*faults("cpu"), "counter", "clock", "list", "tolist", "synchronize", "solve"])
def test_what_a_cuda_graph_would_freeze_runs_plainly(replays, caplog, name):
    caplog.set_level(logging.INFO, "sdesolve")
    sdes = [sdesolve.SDE(more_faults()[name][0], lambda t, y: 0.1) for _ in range(2)]
    found = torch.stack(list(solve(sdes[0])))
    assert not replays and more_faults()[name][1] in caplog.text
    assert_close(found, plainly(sdes[1], backend="torch", tier=None))
    list(solve(field_sde("plain")))
    assert replays


@needs_gpu
def test_a_gradient_on_cuda_is_not_lost_to_a_graph(replays):
    rate = torch.ones((), device="cuda", requires_grad=True)
    sde, y0 = sdesolve.SDE(lambda t, y: rate * y, lambda t, y: 0), torch.ones(2, 200, device="cuda")
    y = sdesolve.sdeint(sde, y0, [0, 1], dt=1 / 32, method="euler")[1]
    assert torch.autograd.grad(y.mean(), rate)[0].item() == pytest.approx((33 / 32) ** 31, rel=1e-5) and not replays
