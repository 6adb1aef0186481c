"""A repeated solve skips its recording, and is never stale for that."""

import dataclasses
import functools
import gc
import math
import os
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import sdesolve
from sdesolve import SDE, sdeint
from sdesolve.integrate.problem import Problem
from tests.support import assert_close, assert_like_torch

F64 = torch.float64
Y0 = torch.linspace(0.5, 1.5, 6, dtype=F64).view(3, 2)
OPTIONS = {"dt": 1 / 64, "method": "euler"}
GAIN = 1.0
settings = types.ModuleType("settings")
settings.scale = 1.0


@pytest.fixture
def problems(monkeypatch):
    """Grows with each solve that is set up in full."""
    made = []
    monkeypatch.setattr("sdesolve.solve.Problem", lambda request: made.append(0) or Problem(request))
    monkeypatch.setattr("sdesolve.solve._MEMORY._entries", {})
    return made


def helper(y, factor=1.0):
    return y * factor


class Model(sdesolve.SDEIto):
    shared = 1.0

    def __init__(self):
        super().__init__("diagonal")
        self.net = nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(0.1)).double()
        self.log_scale = nn.Parameter(torch.zeros(2, dtype=F64))
        self.rate, self.table = 1.0, {"a": [1.0, (2.0,)]}
        self.order, self.limit, self.context = torch.tensor([0, 1]), torch.tensor(1.0), torch.ones(3, 2, dtype=F64)
        self.scaled = functools.partial(helper, factor=1.0)
        self.epoch = 0

    def f(self, t, y):
        numbers = self.rate * self.shared * GAIN * settings.scale * self.table["a"][1][0] * self.limit.item()
        return self.scaled(helper(self.net(y[:, self.order]))) * self.context * numbers - y

    def g(self, t, y):
        return self.log_scale.exp() * y.new_ones(2) * 0.1


CHANGES = {
    "attribute": lambda sde, patch: setattr(sde, "rate", 2.0),
    "number to tensor": lambda sde, patch: setattr(sde, "rate", torch.tensor(2.0)),
    "class attribute": lambda sde, patch: patch.setattr(Model, "shared", 2.0),
    "shadowed": lambda sde, patch: setattr(sde, "shared", 2.0),
    "global": lambda sde, patch: patch.setitem(globals(), "GAIN", 2.0),
    "module": lambda sde, patch: patch.setattr(settings, "scale", 2.0),
    "nested": lambda sde, patch: sde.table["a"].__setitem__(1, (3.0,)),
    "partial": lambda sde, patch: sde.scaled.keywords.update(factor=2.0),
    "default": lambda sde, patch: patch.setattr(helper, "__defaults__", (2.0,)),
    "method": lambda sde, patch: patch.setattr(Model, "g", lambda self, t, y: 0.2 * y),
    "new method": lambda sde, patch: setattr(sde, "after_step", lambda t, y: y.clamp(max=1)),
    "calculus": lambda sde, patch: setattr(sde, "noise_operator", lambda noise: 2 * noise),
    "layer's setting": lambda sde, patch: setattr(sde.net[1], "negative_slope", 0.5),
    "layer's code": lambda sde, patch: patch.setattr(nn.LeakyReLU, "forward", lambda self, x: x.tanh()),
    "new layer": lambda sde, patch: sde.net.append(nn.Tanh()),
    "hook": lambda sde, patch: sde.net[0].register_forward_hook(lambda module, inputs, output: 2 * output),
    "weights": lambda sde, patch: sde.net[0].weight.data.mul_(2),
    "derived weights": lambda sde, patch: sde.log_scale.data.add_(1),
    "new parameter": lambda sde, patch: setattr(sde, "log_scale", nn.Parameter(torch.ones(2, dtype=F64))),
    "frozen": lambda sde, patch: sde.net.requires_grad_(False),
    "context": lambda sde, patch: setattr(sde, "context", sde.log_scale.cos() * Y0),
    "context's shape": lambda sde, patch: setattr(sde, "context", torch.tensor([2.0, 3.0], dtype=F64)),
    "indices": lambda sde, patch: sde.order.data.copy_(torch.tensor([1, 0])),
    "tensor that is read": lambda sde, patch: sde.limit.data.fill_(2),
}


def results(solve, sde):
    ys = solve()
    inputs = [x for x in sde.parameters() if x.requires_grad]
    return ys, *torch.autograd.grad(ys.sum(), inputs, materialize_grads=True, retain_graph=True)


def assert_as_in_torch(solve, sde):
    expected = results(lambda: sdeint(sde, Y0, [0, 0.3], seed=1, backend="torch", **OPTIONS), sde)
    for pair in zip(results(solve, sde), expected, strict=True):
        assert_close(*pair, 2000)


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_between_repeats_takes_effect(change, problems, monkeypatch):
    sde = Model()
    for sde.epoch in range(4):
        sdeint(sde, Y0, [0, 0.3], seed=1, **OPTIONS)
    assert len(problems) == 2
    CHANGES[change](sde, monkeypatch)
    for _ in range(4):
        assert_as_in_torch(lambda: sdeint(sde, Y0, [0, 0.3], seed=1, **OPTIONS), sde)


def test_a_change_to_an_array_a_library_or_the_environment_takes_effect(monkeypatch):
    array, long, script = np.ones(1), np.ones(10_000), {"GAIN": 1.0, "names": {"rate": "GAIN"}}
    drifts = [
        (lambda t, y: -y * float(array[0]), lambda: array.fill(2)),
        (lambda t, y: -y * float(long[0]), lambda: long.fill(2)),
        (lambda t, y: -y * float(os.environ.get("RATE", "1")), lambda: monkeypatch.setenv("RATE", "2")),
        (eval('lambda t, y: -y * globals()[names["rate"]]', script), lambda: script.update(GAIN=2.0)),
        (lambda t, y: -y * math.e, lambda: monkeypatch.setattr(math, "e", 3.0)),
    ]
    for f, change in drifts:
        for _ in range(3):
            sdeint(SDE(f, lambda t, y: 0.1), Y0, [0, 1], **OPTIONS)
        change()
        found, expected = (
            sdeint(SDE(f, lambda t, y: 0.1), Y0, [0, 1], seed=1, backend=x, **OPTIONS) for x in ("auto", "torch")
        )
        assert_close(found, expected)


def test_a_dataclass_that_is_compared_counts_with_all_its_fields():
    @dataclasses.dataclass
    class Mode:
        sign: int

    mode, rising = Mode(1), Mode(1)
    sde = SDE(lambda t, y: y if mode == rising else -y, lambda t, y: 0)
    for sign in (1, 1, 1, -1):
        vars(mode)["sign"] = sign
        assert ((sdeint(sde, Y0, [0, 1], **OPTIONS)[1] - Y0).sign() == sign).all()


def test_a_drift_that_reads_a_dataclass_skips_its_set_up_when_repeated(problems):
    @dataclasses.dataclass(frozen=True)
    class Rates:
        decay: float

    rates = Rates(0.5)
    sde = SDE(lambda t, y: -rates.decay * y, lambda t, y: 0.1)
    for _ in range(6):
        sdeint(sde, Y0, [0, 1], **OPTIONS)
    assert len(problems) <= 3


def test_tensors_that_were_tied_may_come_apart(problems):
    def sde(a, b):
        return SDE(lambda t, y: -a * y, lambda t, y: b * y)

    a, b = torch.tensor(0.5, dtype=F64, requires_grad=True), torch.tensor(0.2, dtype=F64, requires_grad=True)
    for pair in [(a, a)] * 3 + [(a, b)] * 3:
        assert_like_torch(sde(*pair), Y0, [0, 1], [a, b], dt=1 / 64)


def test_a_repeat_draws_checks_and_reports_as_the_first_solve_does(problems):
    sde, runs = SDE(lambda t, y: y * y, lambda t, y: 0.1), []
    for _ in range(4):
        torch.manual_seed(1)
        runs.append(sdeint(sde, Y0 / 4, [0, 1], first_member=5, **OPTIONS))
    assert len(problems) == 2 and all(torch.equal(run, runs[0]) for run in runs)
    for y0, expectation in (
        (Y0 * math.nan, pytest.raises(ValueError, match="y0 holds NaN")),
        (Y0 * 100, pytest.warns(RuntimeWarning, match="became NaN")),
    ):
        for _ in range(3):
            sdeint(sde, Y0 / 4, [0, 1], **OPTIONS)
        with expectation:
            sdeint(sde, y0, [0, 1], **OPTIONS)


def test_a_prepared_solve_keeps_none_of_the_users_objects_alive(problems):
    sde = Model()
    for _ in range(3):
        sdeint(sde, Y0, [0, 0.3], **OPTIONS)
    references = [weakref.ref(x) for x in (sde, sde.net, sde.context, sde.log_scale)]
    del sde
    gc.collect()
    assert len(problems) == 2 and not any(reference() is not None for reference in references)


@pytest.mark.parametrize(
    "change", ["weights", "derived weights", "new parameter", "context", "context's shape", "indices"]
)
def test_compile_keeps_tensors_live(change, monkeypatch):
    sde = Model()
    solve = sdesolve.compile(sde, Y0, [0, 0.3], **OPTIONS)
    assert_as_in_torch(lambda: solve(Y0, seed=1), sde)
    CHANGES[change](sde, monkeypatch)
    assert_as_in_torch(lambda: solve(Y0, seed=1), sde)


def test_compile_fixes_python_values_and_sets_up_once_even_for_a_few_steps(problems):
    sde, state = Model(), torch.get_rng_state()
    solve = sdesolve.compile(sde, Y0, [0, 0.3], dt=0.1, method="euler")
    assert torch.equal(state, torch.get_rng_state())
    before = solve(Y0, seed=1)
    sde.rate = 5.0
    with torch.no_grad():
        assert torch.equal(solve(Y0, seed=1), before) and not torch.equal(solve(Y0), solve(Y0))
    assert len(problems) == 1


@pytest.mark.parametrize("options", [{"logqp": True}, {"adaptive": True}, {"backend": "torch"}, {}], ids=str)
def test_compile_takes_whatever_sdeint_takes(options):
    sde = SDE(lambda t, y: -y * math.cos(t), lambda t, y: 0.5, h=lambda t, y: -y)
    solve = sdesolve.compile(sde, Y0, [0, 0.3], dt=0.01, **options)
    for y0 in (Y0, Y0[:2]):
        torch.testing.assert_close(solve(y0, seed=2), sdeint(sde, y0, [0, 0.3], dt=0.01, seed=2, **options))


def test_compile_keeps_its_gradients_after_it_has_prepared_again_under_no_grad():
    sde = Model()
    solve = sdesolve.compile(sde, Y0, [0, 0.3], **OPTIONS)
    sde.context = sde.context[0]
    with torch.no_grad():
        solve(Y0), solve(Y0)
    assert_as_in_torch(lambda: solve(Y0, seed=1), sde)


def test_compile_finds_tensors_by_their_keys_and_follows_the_training_mode():
    sde, dropout = Model(), nn.Dropout().eval()
    sde.table = {0: torch.tensor(1.0, dtype=F64), 1: torch.tensor(2.0, dtype=F64)}
    sde.f = lambda t, y: sde.table[0] - sde.table[1] * dropout(y)
    solve = sdesolve.compile(sde, Y0, [0, 0.3], **OPTIONS)
    before = solve(Y0, seed=1)
    sde.table = dict(reversed(sde.table.items()))
    assert torch.equal(solve(Y0, seed=1), before)
    dropout.train()
    assert not torch.equal(solve(Y0, seed=1), before)


@pytest.mark.parametrize("marker", [lambda: type("Mode", (), {}), type("Mode", (), {})], ids=["class", "instance"])
def test_a_marker_that_is_told_by_its_identity_is_not_stale(marker):
    rising = marker()
    config = types.SimpleNamespace(mode=marker())
    sde = SDE(lambda t, y: y if config.mode is rising else -y, lambda t, y: 0)
    for _ in range(3):
        assert (sdeint(sde, Y0, [0, 1], **OPTIONS)[1] < Y0).all()
    config.mode = rising
    assert (sdeint(sde, Y0, [0, 1], **OPTIONS)[1] > Y0).all()


def test_a_layer_that_is_built_in_the_drift_sees_a_changed_global(monkeypatch):
    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = GAIN

        def forward(self, y):
            return self.gain * y

    sde = SDE(lambda t, y: -Gain()(y), lambda t, y: 0)
    for gain in (1.0, 1.0, 1.0, 2.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert_close(sdeint(sde, Y0, [0, 1], **OPTIONS)[1], Y0 * (1 - gain / 64) ** 64)


def test_a_drift_may_differentiate_its_parameters_in_a_repeated_solve_under_no_grad(problems):
    centre = torch.ones(2, dtype=F64, requires_grad=True)

    def f(t, y):
        with torch.enable_grad():
            return torch.autograd.grad(centre.square().sum(), centre)[0] - y

    with torch.no_grad():
        runs = [sdeint(SDE(f, lambda t, y: 0), Y0, [0, 1], **OPTIONS) for _ in range(3)]
    assert len(problems) == 2 and torch.equal(runs[0], runs[2])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_compiled_drift_that_sets_the_grad_mode_leaves_the_callers_as_it_was(mode):
    rate = torch.ones(2, dtype=F64, requires_grad=True)

    def f(t, y):
        with mode():
            scale = rate.exp()
        return -scale * y

    solve = sdesolve.compile(SDE(f, lambda t, y: 0), Y0, [0, 1], **OPTIONS)
    with torch.no_grad():
        assert not solve(Y0).requires_grad and not torch.is_grad_enabled()
    assert solve(Y0).requires_grad == (mode is torch.enable_grad)


@pytest.mark.parametrize("passed", [False, True])
def test_repeats_of_a_drift_by_torch_func_follow_its_parameter(passed, problems):
    rate = torch.tensor(0.5, dtype=F64, requires_grad=True)

    def f(t, y):
        if passed:
            return -torch.func.grad(lambda y, rate: (rate.exp() * y**4).sum())(y, rate)
        return -torch.func.vmap(torch.func.grad(lambda x: (rate * x**4).sum()))(y)

    for _ in range(4):
        rate.data.mul_(0.5)
        assert_like_torch(SDE(f, lambda t, y: 0.1), Y0, [0, 1], [rate], ulps=2000, dt=1 / 64)
