"""A solve inside torch.compile(fullgraph=True) is the eager solve."""

import gc
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter, EagerAndRecordGraphs
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sdesolve
from sdesolve import SDE, BrownianInterval, Jumps, operation, sdeint, sdeint_adjoint
from sdesolve.tiers import launcher, prepared

Y0 = torch.linspace(0.5, 1.5, 8).view(4, 2)
TS = [0.0, 0.25, 0.5]
QUICK = {"dt": 0.125, "backend": "torch"}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def whole(function, backend="eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


class Neural(sdesolve.SDEIto):
    def __init__(self):
        super().__init__("diagonal")
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
        self.unused = nn.Parameter(torch.ones(1))
        self.sigma = 0.3

    def f(self, t, y):
        return self.net(torch.cat([t.expand(len(y), 1), y], 1))

    def g(self, t, y):
        return self.sigma * y

    def h(self, t, y):
        return -y


def assert_same(compiled, eager, *arguments, by=()):
    """In values, and in the gradients by some tensors."""
    outcomes = []
    for function in (compiled, eager):
        torch.manual_seed(1)
        random.seed(1)
        result = function(*arguments)
        loss = sum(x.square().sum() for x in (result if isinstance(result, tuple) else [result]))
        outcomes.append((result, torch.autograd.grad(loss, by) if by else ()))
    assert_close(*outcomes)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_values_and_gradients_are_eagers(backend):
    sde, y0, theta = Neural(), Y0.clone().requires_grad_(), torch.tensor([0.1, -1.0], requires_grad=True)
    ready = sdesolve.compile(sde, y0, TS, **QUICK)

    def program(y0):
        rate, scale = theta.exp()  # two views of one tensor, made in the graph
        closure = SDE(lambda t, y: -rate * y, lambda t, y: scale * y.sin())
        first = sdeint(closure, 2 * y0, TS, method="milstein", **QUICK)
        second = sdeint_adjoint(sde, first[-1], TS, seed=3, **QUICK)
        return ready(second[-1], seed=4) + second + first

    assert_same(whole(program, backend), program, y0, by=[y0, theta, *sde.parameters()])


def test_the_time_loop_is_one_kernel_and_one_node(monkeypatch):
    sde, recorder, launches = Neural(), EagerAndRecordGraphs(), []
    for module in (launcher, prepared):
        monkeypatch.setattr(module, "launch", lambda *a, launch=module.launch: launches.append(1) or launch(*a))

    def program(dt):
        return sdeint(sde, Y0, TS, method="euler", dt=dt, seed=0)

    for dt in (0.005, 0.0005):
        torch.compiler.reset()
        compiled = whole(program, recorder)
        for _ in range(2):
            assert_same(compiled, program, dt, by=[*sde.net.parameters()])
            with torch.no_grad():
                sde.net[0].weight.mul_(0.5)
        launches.clear()
        compiled(dt)
        assert len(launches) == 1
    short, long = (len(module.graph.nodes) for module in recorder.graphs)
    assert short == long


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_nothing_is_stale_and_numbers_do_not_compile_again(backend):
    sde = Neural().requires_grad_(False)

    def program(y0, ts, dt, seed):
        return sdeint(sde, y0, ts, method="euler", dt=dt, seed=seed, first_member=seed)

    compiled = whole(program, backend)
    for n in range(1, 12):  # which is past Dynamo's limit of compiles
        sde.sigma = 0.1 * n
        sde.net[0].weight = nn.Parameter(sde.net[0].weight * 0.9, requires_grad=False)
        sde.net[2].bias.add_(0.1)
        assert_same(compiled, program, torch.rand(n + 3, 2), torch.linspace(0, n / 10, n + 2), 0.001 * n, n + 1)
    sde.net[1] = nn.Identity()
    assert_same(compiled, program, Y0, [0, 0.3], 0.01, 0)


def test_a_repeat_is_prepared_and_takes_in_a_changed_number(monkeypatch):
    sde = Neural().requires_grad_(False)

    def program():
        return sdeint(sde, Y0, TS, method="euler", dt=0.005)

    compiled = whole(program)
    for sde.sigma in (0.1, 0.1, 0.2, 0.2, 0.3, 0.2):
        assert_same(compiled, program)
    monkeypatch.delattr(sdesolve.solve, "Problem")
    assert compiled().isfinite().all()


class Latent(Neural):
    def f(self, t, y):
        times, context = self.context
        i = min(torch.searchsorted(times, t, right=True), len(times) - 1)
        return context[i] - torch.func.grad(lambda y: (y**4).sum())(y)

    def g(self, t, y):
        return 0.3 * math.cos(float(t)) * y

    def forward(self, xs):
        times = torch.tensor(TS)
        self.context = times, self.net(xs)
        return sdeint(self, Y0, times, method="euler", dt=0.01, tier="trajectory")


def test_lookups_numbers_of_t_and_derivatives_still_fuse():
    model = Latent()
    assert_same(whole(model, "aot_eager"), model, torch.rand(3, 4, 3), by=[*model.net.parameters()])


def test_a_checkpoint_solves_again_with_the_same_noise():
    y0 = Y0.clone().requires_grad_()

    def program(y0):
        return checkpoint(lambda y0: sdeint(PLAIN, y0, TS, **QUICK).sin(), y0, use_reentrant=False)

    assert_same(whole(program, "aot_eager"), program, y0, by=[y0])


def test_unseeded_solves_draw_new_noise_and_follow_the_generator():
    sde = SDE(lambda t, y: -y, lambda t, y: 1.0)

    def program():
        return sdeint(sde, Y0, TS, **QUICK), sdeint(sde, Y0, TS, **QUICK)

    compiled = whole(program, "aot_eager")
    assert torch.stack([*compiled(), *compiled()])[:, -1, 0, 0].unique().numel() == 4
    assert_same(compiled, program)


class Products(nn.Module):
    noise_type, sde_type = "general", "stratonovich"

    def mu(self, t, y):
        return -y

    def g(self, t, y):
        return y[..., None] * torch.arange(3.0)

    def g_prod(self, t, y, v):
        return y * (v @ torch.arange(3.0))[:, None]


def reflect(t, y):
    y[y < 1] = 1
    return y


def drift(t, y):
    return t.cos() - y


def diffusion(t, y):
    return 0.3 * y


PLAIN = SDE(drift, diffusion)
CASES = {
    "logqp": (Neural(), TS, {"logqp": True}),
    "float64 times": (Neural(), np.array(TS), {"seed": 2**64 - 1}),
    "own times": (PLAIN, torch.tensor(TS)[:, None] * torch.arange(1, 5), {"seed": [1, 2, 3, 4]}),
    "one time": (PLAIN, [0.0], {}),
    "adaptive": (PLAIN, TS, {"adaptive": True, "rtol": 0.01, "atol": 0.01}),
    "names and products": (Products(), TS[::-1], {"names": {"drift": "mu"}}),
    "converted": (sdesolve.to_stratonovich(PLAIN), TS, {}),
    "jumps": (SDE(drift, diffusion, after_step=reflect, jumps=Jumps(3.0, lambda t, y, z: 0.1 * y * z)), TS, {}),
    "operator": (SDE(drift, diffusion, noise_operator=lambda x: x.cumsum(1)), TS, {}),
    "dropout": (SDE(lambda t, y: nn.functional.dropout(y), diffusion), TS, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_options_give_what_they_give_eagerly(case):
    sde, ts, options = CASES[case]
    y0 = Y0.clone().requires_grad_()

    def program(y0):
        return sdeint(sde, y0, ts, **QUICK, **options)

    assert_same(whole(program), program, y0, by=[y0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_modes_reach_the_solve(mode):
    sde = Neural()

    def program(y0):
        with mode():
            return sdesolve.compile(sde, y0, TS, method="milstein", **QUICK)(y0)

    assert_same(whole(program, "aot_eager"), program, Y0)


def test_a_solves_graph_lives_as_long_as_its_result_needs_it():
    y0 = Y0.clone().requires_grad_()
    compiled = whole(lambda y0: sdeint(PLAIN, y0, TS, **QUICK).sum(), "eager")
    gc.collect()
    before = len(operation._graphs)
    kept, dropped = compiled(y0), compiled(y0)
    del dropped
    assert len(operation._graphs) == before + 1
    assert_close(torch.autograd.grad(kept, y0, retain_graph=True), torch.autograd.grad(kept, y0))
    assert len(operation._graphs) == before


class Counting(Neural):
    calls = 0

    def f(self, t, y):
        self.calls += 1
        return -y


class Straight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return y.round()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent


MEAN, VARIANCE = torch.zeros(2), torch.ones(2)
REFUSED = {
    "counter": (Counting(), {}, "f has a side effect"),
    "statistics": (
        SDE(lambda t, y: nn.functional.batch_norm(y, MEAN, VARIANCE, training=True), diffusion),
        {},
        "f has a side effect",
    ),
    "random": (SDE(lambda t, y: random.random() * y, diffusion), {}, "f has a side effect"),
    "branch": (SDE(drift, lambda t, y: y if t < 0.2 else -y), {}, "g has a side effect or cannot be traced"),
    "function": (SDE(lambda t, y: Straight.apply(y), diffusion), {}, "autograd.Function"),
    "bm": (PLAIN, {"bm": BrownianInterval(0, 1, (4, 2), entropy=0)}, "given bm"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_one_graph_is_refused_and_works_with_a_break(case):
    sde, options, reason = REFUSED[case]

    def program(y0):
        return 2 * sdeint(sde, y0, TS, method="euler", **QUICK, **options)

    with pytest.raises(torch._dynamo.exc.Unsupported, match=f"{reason}.* without fullgraph=True"):
        whole(program)(Y0)
    counter = CompileCounter()
    assert_same(torch.compile(program, backend=counter), program, Y0)
    assert counter.frame_count


def test_trajectory_is_refused():
    with pytest.raises(torch._dynamo.exc.Unsupported, match="trajectory yields"):
        whole(lambda y0: list(sdesolve.trajectory(PLAIN, y0, TS)))(Y0)


def test_a_second_derivative_raises_rather_than_being_zero():
    y0 = Y0.clone().requires_grad_()
    ys = whole(lambda y0: sdeint(PLAIN, y0, TS, **QUICK))(y0)
    (gradient,) = torch.autograd.grad(ys.sum(), y0, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        (gradient.sum() + y0.sum()).backward()


def test_unused_parameters_get_zeros_from_the_adjoint_across_a_break():
    sde = Neural()
    torch.compile(lambda y0: sdeint_adjoint(sde, y0, TS, **QUICK).sum(), backend="eager")(Y0).backward()
    assert sde.unused.grad == 0


@pytest.mark.parametrize("strict", [False, True])
def test_export_is_refused(strict):
    class Model(nn.Module):
        def forward(self, y0):
            return sdeint(PLAIN, y0, TS, **QUICK)

    with pytest.raises(RuntimeError, match="cannot hold a solve"):
        torch.export.export(Model(), (Y0,), strict=strict)
