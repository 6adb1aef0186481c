"""What depends on t alone is evaluated ahead, and the rest fuses."""

import contextvars
import functools
import math
import os
import threading

import numpy as np
import pytest
import torch
from torch import nn

import sdesolve
from sdesolve import SDE, sdeint
from tests.support import BACKENDS, assert_close, assert_like_torch, device_of

F64 = torch.float64
TS = [0, 0.33, 1.0]


class Inputs(nn.Module):
    def __init__(self, members=5):
        super().__init__()
        self.register_buffer("knots", torch.linspace(0, 1, 7))
        self.context = nn.Parameter(torch.randn(7, members, 3))
        self.gain = nn.Parameter(torch.rand(3))
        self.embedding = nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 3))
        self.levels = [0.1 * n for n in range(11)]


def interpolated(t, y, p):
    i = torch.bucketize(t.detach(), p.knots).clamp(1, 6)
    weight = (t - p.knots[i - 1]) / (p.knots[i] - p.knots[i - 1])
    return torch.lerp(p.context[i - 1], p.context[i], weight) - y


def in_place(t, y, p):
    scale = torch.special.i0(t * p.gain)
    scale *= 2
    scale[0] = t
    return -scale * y


DRIFTS = {
    "context": lambda t, y, p: p.context[min(torch.searchsorted(p.knots, t, right=True), 6)] * y.cos(),
    "context by item": lambda t, y, p: p.context[torch.searchsorted(p.knots, t).item()] - y,
    "interpolation": interpolated,
    "embedding": lambda t, y, p: p.embedding(t.view(1, 1)) * y.cos(),
    "no rule": lambda t, y, p: torch.special.bessel_j0(t.detach() * 5) * p.gain - y,
    "in place": in_place,
    "math": lambda t, y, p: math.sin(t) * y + p.gain * math.exp(-float(t)),
    "full": lambda t, y, p: torch.full((len(y), 1), float(t), dtype=y.dtype, device=y.device) * y * p.gain,
    "list": lambda t, y, p: p.levels[int(t * 10)] - p.gain * y,
    "numpy": lambda t, y, p: y.new_tensor(np.sin(t.cpu().numpy() * np.arange(3))) - p.gain * y,
    "ufunc": lambda t, y, p: np.sin(t.cpu()) * y + float(np.interp(t.cpu(), [0, 1], [1, 2])) * p.gain,
    "a number": lambda t, y, p: math.cos(t),
    "branch": lambda t, y, p: -p.gain * y if t < 0.5 else y.sin(),
    "branch in Python": lambda t, y, p: -p.gain * y * math.sqrt(0.51 - t) if float(t) < 0.51 else y.sin(),
}


def problem(name, device="cpu", members=5):
    p = Inputs(members).to(device, F64)
    sde = SDE(lambda t, y: DRIFTS[name](t, y, p), lambda t, y: 0.3 * y)
    return sde, torch.rand(members, 3, dtype=F64, device=device), list(p.parameters())


@pytest.mark.filterwarnings("ignore:__array_wrap__")
@pytest.mark.parametrize("name", DRIFTS)
def test_each_use_of_time_fuses_and_has_the_values_and_gradients_of_torch(name, monkeypatch):
    sde, y0, inputs = problem(name)
    assert_like_torch(sde, y0, TS, inputs, tier="trajectory", dt=0.025)
    monkeypatch.setattr("sdesolve.tiers.choice._stepwise", None)
    sdeint(sde, y0, TS, dt=0.025, method="euler", tier="trajectory")  # which takes no step in torch


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("name", "method"), [("context", "srk"), ("math", "milstein"), ("branch", "srk")])
def test_a_scheme_gets_each_function_at_each_of_its_times(name, method, backend):
    sde, y0, inputs = problem(name, device_of(backend))
    assert_like_torch(sde, y0, TS, inputs, tier="trajectory", backend=backend, method=method)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_context_gets_its_gradient_from_both_stages_of_a_side_step(backend):
    tensors = {"dtype": F64, "device": device_of(backend)}
    knots, y0 = torch.linspace(0, 1, 7, **tensors), torch.rand(5, 3, **tensors)
    context = torch.randn(7, 5, 3, **tensors, requires_grad=True)
    network = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 3)).to(**tensors)  # worth evaluating only once

    def f(t, y):
        return network(torch.special.i0(context[min(torch.searchsorted(knots, t), 6)] + t) * y.cos())

    sde = SDE(f, lambda t, y: 0.3 * y, sde_type="stratonovich")
    assert_like_torch(sde, y0, TS, [context], tier="trajectory", backend=backend, method="heun", dt=0.25)


@pytest.mark.parametrize("members", [1, 3, 7])
def test_a_context_is_right_when_the_batch_is_as_long_as_another_axis(members):
    sde, y0, inputs = problem("context", members=members)
    assert_like_torch(sde, y0, TS, inputs, tier="trajectory")


@pytest.mark.parametrize("name", ["context", "branch"])
def test_tables_serve_adaptive_steps_falling_times_and_several_segments(name, monkeypatch):
    sde, y0, inputs = problem(name)
    assert_like_torch(sde, y0, TS[::-1], inputs, tier="trajectory")
    with torch.no_grad():
        options = {"adaptive": True, "seed": 0, "dt": 0.05, "rtol": 1e-3, "atol": 1e-3}
        assert_close(sdeint(sde, y0, TS, **options), sdeint(sde, y0, TS, backend="torch", **options), 1e4)
    monkeypatch.setattr("sdesolve.integrate.grid.MAX_EVENTS", 9)
    assert_like_torch(sde, y0, TS, inputs, tier="trajectory", dt=0.02)


def test_a_context_is_held_once_however_many_steps_read_it():
    sde, y0, _ = problem("context", members=200)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        sdeint(sde, y0, [0, 1], dt=1 / 2500, method="euler")
    assert max(sizes) <= 50 * y0.numel()  # the checkpoints


def test_a_diffusion_that_reads_time_fuses_with_its_derivative():
    gain = torch.tensor(0.5, dtype=F64, requires_grad=True)
    sde = SDE(lambda t, y: -y, lambda t, y: gain * y.sin() * math.cos(t))
    assert_like_torch(sde, torch.rand(4, 2, dtype=F64), TS, [gain], tier="trajectory", method="milstein")


def test_python_values_of_time_are_not_stale_after_any_change():
    state = {"w": 1.0, "nested": ([2.0], np.ones(2)), "tensor": torch.ones((), dtype=F64), "wave": math.sin}

    def f(t, y):  # each change leaves the value at t = 0 as it was
        rate = state["w"] * state["nested"][0][0] * state["nested"][1][0] * state["tensor"].item()
        return state["wave"](rate * float(t)) - y

    changes = [
        lambda: None,
        lambda: state.update(w=2.0),
        lambda: state["nested"][0].insert(0, 3.0),
        lambda: state["nested"][1].fill(0.5),
        lambda: state["tensor"].data.fill_(0.3),
        lambda: state.update(wave=math.tanh),
        lambda: state.update(wave=lambda x: x * x),
        lambda: state.update(wave=lambda x: x * x * x),
        *(lambda k=k: state.update(wave=lambda x, k=k: k * x) for k in (2.0, 3.0)),
    ]
    for change in changes:
        change()
        assert_like_torch(SDE(f, lambda t, y: 0.1), torch.rand(2, 1, dtype=F64), TS, tier="trajectory")


def written(t, y):
    scale = torch.zeros(3, dtype=y.dtype)
    scale[0] += math.sin(t)
    return -scale * y


def overwritten(t, y):
    scale = torch.full((3,), float(t), dtype=y.dtype)
    result = -scale * y
    scale.zero_()
    return result


UNFUSED = {
    "an index of y": lambda t, y: y[:, [int(t * 2.9)]] - y,
    "an index tensor of y": lambda t, y: y[:, torch.tensor([int(t * 2.9)])] - y,
    "a write": written,
    "a later write": overwritten,
    "read again": lambda t, y: float(torch.tensor(float(t)).exp()) - y,
    "branch on it": lambda t, y: -y if t * float(t) < 0.3 else y,
    "changing shape": lambda t, y: torch.arange(1 + int(t * 5), dtype=y.dtype).sum() - y,
    "many courses": lambda t, y: sum(y.sin() for _ in range(1 + int(t * 30))) / 30,
    "dropout later": lambda t, y: nn.functional.dropout(y, float(t) / 2),
}


@pytest.mark.parametrize("name", UNFUSED)
def test_a_use_of_time_that_cannot_be_tabulated_is_still_right(name):
    results = []
    for backend in ("auto", "torch"):
        torch.manual_seed(0)
        sde = SDE(UNFUSED[name], lambda t, y: 0.1)
        results.append(sdeint(sde, torch.rand(2, 3, dtype=F64), TS, dt=1 / 64, method="euler", backend=backend))
    assert_close(*results)


def test_a_lookup_beyond_its_table_raises_as_in_torch():
    context = torch.rand(4, 5000, 1)
    with pytest.raises(IndexError, match="out of bounds"):
        sdeint(SDE(lambda t, y: context[(t * 5).long()], lambda t, y: 1), torch.ones(5000, 1), [0, 1], dt=0.01)


def test_explain_names_every_obstacle_with_its_line():
    calls = []

    def f(t, y):
        calls.append(t)
        centred = y - y.mean(0)
        return torch.from_numpy(centred.numpy()) * math.sin(t)

    def g(t, y):
        return torch.special.i0(y)

    how = sdesolve.explain(SDE(f, g), torch.rand(5, 2), [0, 1], dt=0.1, method="euler")
    first = f.__code__.co_firstlineno
    for words, line in (("'calls'", 0), ("couples", 2), ("NumPy", 3), ("i0", 6)):
        assert [x for x in how.obstacles if words in x and x.endswith(f"({__file__}:{first + line})")], words
    assert len(how.obstacles) == 5 and "10 small steps" in str(how) and "use torch's functions" in str(how)


def test_a_float64_time_is_rounded_in_a_table_where_torch_rounds_it():
    knots, layer = torch.linspace(0, 1, 11), nn.Linear(2, 3)

    def f(t, y):
        return knots[torch.searchsorted(knots, t)] * layer(torch.stack([t.sin(), t.cos()])) - y

    sde = SDE(f, lambda t, y: 0.1)
    assert_like_torch(sde, torch.rand(4, 3), np.array([0, 1.0]), [layer.weight], tier="trajectory", dt=0.1)


def test_a_context_of_another_length_is_not_read_at_the_old_indices():
    for length in (5, 9):
        context = torch.arange(length, dtype=F64)
        sde = SDE(lambda t, y, context=context: context[int(float(t) * (len(context) - 1))] - y, lambda t, y: 0.1)
        assert_like_torch(sde, torch.rand(2, 1, dtype=F64), TS, tier="trajectory")


def test_a_memo_of_tensors_by_time_is_left_with_the_right_ones():
    @functools.cache
    def level(t):
        return torch.tensor(math.sin(t), dtype=F64)

    sde, y0 = SDE(lambda t, y: level(float(t)) - y, lambda t, y: 0.1), torch.ones(2, 1, dtype=F64)
    for ts in ([0, 1], [0, 1], [2, 3]):
        sdeint(sde, y0, ts, dt=1 / 64, method="euler")
    assert level(2.5).item() == math.sin(2.5)


def test_python_values_of_time_follow_settings_that_libraries_hold(monkeypatch):
    variable, event = contextvars.ContextVar("rate", default=1.0), threading.Event()

    def f(t, y):
        return math.sin((variable.get() + event.is_set() + float(os.getenv("RATE", "0"))) * float(t)) - y

    for change in (lambda: None, lambda: variable.set(2.0), event.set, lambda: monkeypatch.setenv("RATE", "1")):
        change()
        assert_like_torch(SDE(f, lambda t, y: 0.1), torch.rand(2, 1, dtype=F64), TS, tier="trajectory")
