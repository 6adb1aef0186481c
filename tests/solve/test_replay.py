"""Graphs of the fused step give the plain result or are not used, on a card and on its stand-in."""

import functools
import gc
import itertools
import random
import sys
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

import sdesolve
from sdesolve.tiers.cuda_graph.capture import Unreplayable, frozen_state
from tests.solve.cpu_graphs import needs_gpu
from tests.support import assert_close

CUDA = torch.device("cuda", 0)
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
    before = frozen_state([f], CUDA)
    f(torch.ones(2))
    assert before.change() is None
    for n, change in enumerate(changes):
        before = frozen_state([f], CUDA)
        assert before.change() is None
        change()
        assert before.change(), n
    for unbounded in (itertools.count(), [[] for _ in range(300_000)], np.zeros(10**7)):
        with pytest.raises(Unreplayable):
            frozen_state([unbounded], CUDA)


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
        "numpy.random": (lambda t, y: -y if np.random.rand() < 0.1 else y, "andom"),
        "in place": (lambda t, y: y * counter.add_(0.01), "writes to a tensor from outside"),
    }


@torch.no_grad()
def solve(card, sde, ts=(0, 0.4, 0.41, 1), **options):
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    y0 = torch.rand(3, 4, 8, 8, device=card.device)
    options = {"dt": 1 / 32, "method": "euler", "seed": [5, 6, 7], "tier": "step", "on_nonfinite": "ignore"} | options
    for _, y in sdesolve.trajectory(sde, y0, ts, **options):
        yield y


def plainly(*args, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sdesolve.tiers.cuda_graph.capture._LEAST_OPERATIONS", float("inf"))
        return torch.stack(list(solve(*args, **options)))


def field_sde(kind, device):
    layers = nn.Conv2d(4, 8, 3, padding=1, padding_mode="circular"), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 4, 1)
    net, gain = nn.Sequential(*layers).to(device), torch.rand(8, 5, device=device)
    if kind == "compiled":  # the stand-in would not see the launches of Inductor's kernels
        net = torch.compile(net, backend="inductor" if device == "cuda" else "eager")

    def filtered(x):
        return torch.fft.irfft2(torch.fft.rfft2(x) * gain)

    def f(t, y):
        with torch.autocast(device, torch.bfloat16, enabled=kind == "bf16"):
            return net(y) * t.cos() - filtered(y)

    return sdesolve.SDE(f, lambda t, y: 0.5 + t, additive=True, noise_operator=filtered if kind == "operator" else None)


def linear_sde(device):
    net = nn.Linear(8, 8, device=device)
    return sdesolve.SDE(lambda t, y: net(y), lambda t, y: y.sin())


@pytest.mark.parametrize(
    ("method", "kind"),
    [("euler", "plain"), ("shark", "operator"), ("rk4", "bf16"), ("euler", "compiled"), ("reversible_heun", "plain")],
)
def test_a_graph_gives_the_uncaptured_result_and_lasts_across_outputs(card, caplog, method, kind):
    sde, ts = field_sde(kind, card.device), np.linspace(0, 1, 21)
    found = torch.stack(list(solve(card, sde, ts, method=method)))
    assert card.replays >= 44 and card.captures <= 2, caplog.text
    assert torch.equal(found, plainly(card, sde, ts, method=method))
    in_torch = plainly(card, sde, ts, method=method, backend="torch", tier=None)
    assert_close(found, in_torch, 1e5 if kind == "bf16" else 5e3)


def test_graphs_follow_an_outer_autocast_inference_mode_and_a_brownian_object(card):
    sde, bm = linear_sde(card.device), sdesolve.BrownianInterval(0, 1, (3, 4, 8, 8), device=card.device)
    options = {"bm": bm, "seed": None, "method": "milstein", "save": lambda t, y: y}
    for context in (lambda: torch.autocast(card.device, torch.bfloat16), torch.inference_mode):
        card.replays = 0
        with context():
            assert torch.equal(torch.stack(list(solve(card, sde, **options))), plainly(card, sde, **options))
        assert card.replays > 25


@needs_gpu
@pytest.mark.parametrize("card", ["cuda"], indirect=True)
def test_replayed_steps_never_wait_for_the_device(card):
    states = solve(card, field_sde("operator", "cuda"), np.linspace(0, 1, 21), method="rk4")
    for _ in range(5):
        next(states)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(states)) == 16 and card.replays > 40
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_graph_outlives_an_older_one_that_needed_the_cublas_workspace_first(card):
    sde, ts = linear_sde(card.device), [0, 0.5, 1]
    older, younger = solve(card, sde, ts), solve(card, sde, ts)
    next(older), next(older)
    states = [next(younger), next(younger)]
    assert len(card.graphs) == 2
    del older
    gc.collect()
    torch.cuda.empty_cache()
    assert len(card.graphs) == 1
    assert torch.equal(torch.stack([*states, *younger]), plainly(card, sde, ts))


def test_a_graph_keeps_what_a_cache_lent_it(card):
    ramp = functools.cache(functools.partial(torch.arange, 8.0, device=card.device))
    sde, states = sdesolve.SDE(lambda t, y: -y * ramp(), lambda t, y: 0.1), []
    for y in solve(card, sde, [0, 0.5, 1]):
        states.append(y)
        ramp.cache_clear()
    assert card.captures == 1
    assert torch.equal(torch.stack(states), plainly(card, sde, [0, 0.5, 1]))


def test_a_change_between_outputs_reaches_a_graph(card):
    def run(**options):
        settings, weight, states = Settings(), torch.ones((), device=card.device), []
        sde = sdesolve.SDE(lambda t, y: settings.scaled(y) * weight, lambda t, y: 0.1)
        for n, y in enumerate(solve(card, sde, np.linspace(0, 2, 9), **options)):
            states.append(y)
            settings.rate = -2.0 if n >= 3 else 1.0
            weight.data.mul_(0.9)
        return torch.stack(states)

    assert_close(run(), run(backend="torch", tier=None))
    assert card.captures == 2


def more_faults(device):
    calls = types.SimpleNamespace(inner=types.SimpleNamespace(count=0))

    def counting(t, y):
        calls.inner.count += 1
        return y if calls.inner.count < 20 else -y

    def synchronising(t, y):
        torch.cuda.synchronize()
        return y

    return faults(device) | {
        "counter": (counting, "changes 'count'"),
        "clock": (lambda t, y: y + 0 * (y * time.perf_counter()), "clock"),
        "list": (lambda t, y: y * y.new_tensor([1.0]), "host"),
        "tolist": (lambda t, y: y * t.tolist(), "host"),
        "synchronize": (synchronising, "capturing it raised"),
        "solve": (lambda t, y: torch.linalg.solve(torch.eye(8, device=device) + t, y), "capturing it raised"),
    }


@pytest.mark.parametrize("name", more_faults("cpu"))
def test_what_a_graph_would_freeze_runs_plainly(card, caplog, name):
    if (name, card.device) == ("tolist", "cpu"):
        pytest.skip("only from a card is this a copy")
    (f, reason), (twin, _) = more_faults(card.device)[name], more_faults(card.device)[name]
    found = torch.stack(list(solve(card, sdesolve.SDE(f, lambda t, y: 0.1))))
    assert not card.replays and reason in caplog.text
    assert_close(found, plainly(card, sdesolve.SDE(twin, lambda t, y: 0.1), backend="torch", tier=None))
    list(solve(card, linear_sde(card.device)))
    assert card.replays


def test_a_gradient_is_not_lost_to_a_graph_of_the_fused_step(card):
    rate = torch.ones((), device=card.device, requires_grad=True)
    sde, y0 = sdesolve.SDE(lambda t, y: rate * y, lambda t, y: 0), torch.ones(2, 200, device=card.device)
    y = sdesolve.sdeint(sde, y0, [0, 1], dt=1 / 32, method="euler", tier="step")[1]
    assert torch.autograd.grad(y.mean(), rate)[0].item() == pytest.approx((33 / 32) ** 31, rel=1e-5)
    assert not card.replays
