"""The adjoint gives the gradient of the solve that ran, or raises."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import sdesolve
from sdesolve import SDE, sdeint, sdeint_adjoint
from tests.solve.test_purity import IMPURITIES, next_draws, seed_all, solved
from tests.support import assert_close

WAYS = pytest.mark.parametrize(
    "way",
    [{}, {"backend": "torch"}, {"tier": "step"}, {"adaptive": True}, {"adaptive": "member", "rtol": 1e-2}],
    ids=str,
)
Y0 = torch.linspace(0.5, 1.5, 6, dtype=torch.float64).view(3, 2)


class Contextual(sdesolve.SDEIto):
    def __init__(self):
        super().__init__("diagonal")
        self.rate = nn.Parameter(torch.tensor(0.7, dtype=torch.float64))
        self.ctx = torch.ones(2, dtype=torch.float64)

    def f(self, t, y):
        return -self.rate * y * self.ctx

    def g(self, t, y):
        return 0.2 * y

    def forward(self, solver, **options):
        return solver(self, Y0, [0, 63 / 64], dt=1 / 64, seed=0, **options)[-1].sum()


def assert_same_gradient(gradient):
    assert_close(gradient(sdeint_adjoint), gradient(sdeint), 2000)


@WAYS
def test_each_solve_keeps_its_own_context_until_one_backward_pass(way):
    def gradient(solver):
        sde, total = Contextual(), 0
        for scale in (1.0, 3.0):
            sde.ctx = torch.full((2,), scale, dtype=torch.float64)
            total = total + sde(solver, **way)
        context = sde.ctx
        total.backward()
        assert sde.ctx is context
        return sde.rate.grad

    assert_same_gradient(gradient)


@WAYS
def test_the_adjoint_works_under_functional_call(way):
    def gradient(solver):
        rate = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
        return torch.autograd.grad(torch.func.functional_call(Contextual(), {"rate": rate}, (solver,), way), rate)[0]

    assert_same_gradient(gradient)


@pytest.mark.parametrize("name", [name for name in IMPURITIES if name not in ("delay", "stored feature")][9:])
def test_an_impure_drift_is_repeated_as_it_ran_and_left_as_the_solve_left_it(name):
    results = []
    for solver in (sdeint, sdeint_adjoint):
        seed_all()
        rate = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
        inner = IMPURITIES[name](lambda t, y: -y)
        f = lambda t, y, inner=inner, rate=rate: rate * inner(t, y).sin()  # noqa: E731
        y = solved(f, lambda t, y: 0.1, Y0, solver=solver, backend="torch")
        (gradient,) = torch.autograd.grad(y.sum(), rate)
        results.append((gradient, f(Y0.new_tensor(0.25), Y0), torch.tensor(next_draws())))
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, 2000)


@pytest.mark.parametrize("name", ["delay", "stored feature"])
def test_the_gradient_passes_through_states_that_the_drift_has_stored(name):
    def gradient(solver):
        y0 = Y0.clone().requires_grad_()
        f = IMPURITIES[name](lambda t, y: -y.sin())
        return torch.autograd.grad(solved(f, lambda t, y: 0.1, y0, solver=solver).sum(), y0)[0]

    assert_same_gradient(gradient)


@pytest.mark.parametrize("kind", ["tensor", "array"])
def test_a_small_buffer_that_is_overwritten_before_the_backward_pass_does_not_change_the_gradient(kind):
    sde, array = Contextual(), np.ones(2)
    (expected,) = torch.autograd.grad(sde(sdeint), sde.rate)
    sde.ctx = torch.from_numpy(array)
    loss = sde(sdeint_adjoint, backend="torch")
    sde.ctx.fill_(5) if kind == "tensor" else array.fill(5)
    assert_close(torch.autograd.grad(loss, sde.rate)[0], expected, 2000)
    assert (sde.ctx == 5).all()


@pytest.mark.parametrize("edit", [lambda x: x.detach().add_(1e-6), lambda x: x.data.add_(1e-6)])
def test_a_parameter_that_is_changed_before_the_backward_pass_is_an_error(edit):
    sde = Contextual()
    loss = sde(sdeint_adjoint, backend="torch")
    edit(sde.rate)
    with pytest.raises(RuntimeError, match="changed since the solve"):
        loss.backward()


@pytest.mark.parametrize("way", [{}, {"backend": "torch"}], ids=str)
@pytest.mark.parametrize("by", ["func", "autograd"])
def test_the_drift_may_take_a_derivative_of_its_own(by, way):
    def gradient(solver):
        rate = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)

        def energy(y):
            return (rate * y**4).sum()

        def f(t, y):
            if by == "func":
                return -torch.func.grad(energy)(y)
            with torch.enable_grad():
                y = y if y.requires_grad else y.detach().requires_grad_()
                return -torch.autograd.grad(energy(y), y, create_graph=True)[0]

        return torch.autograd.grad(solved(f, lambda t, y: 0.1, Y0, solver=solver, **way).sum(), rate)[0]

    assert_same_gradient(gradient)


def test_second_derivatives_and_a_second_backward_pass_are_right():
    def derivatives(solver):
        sde = Contextual()
        loss = sde(solver, backend="torch")
        (again,) = torch.autograd.grad(loss, sde.rate, retain_graph=True)
        (first,) = torch.autograd.grad(loss, sde.rate, create_graph=True)
        return torch.stack([again, first, *torch.autograd.grad(first, sde.rate)])

    assert_same_gradient(derivatives)


def test_a_solve_under_autocast_is_repeated_under_autocast():
    net = nn.Linear(2, 2)

    def gradient(solver):
        with torch.autocast("cpu", torch.bfloat16):
            y = solved(lambda t, y: net(y).tanh(), lambda t, y: 0.1, Y0.float(), solver=solver, backend="torch")
        return torch.autograd.grad(y.sum(), net.weight)[0]

    assert_same_gradient(gradient)


def test_a_parameter_that_is_not_used_gets_a_gradient_of_zero_as_in_torchsde():
    sde = Contextual().requires_grad_(False)
    sde.unused = nn.Parameter(torch.ones(3))
    sde(sdeint_adjoint).backward()
    assert torch.equal(sde.unused.grad, torch.zeros(3))


@pytest.mark.parametrize("solver", [sdeint, sdeint_adjoint])
def test_a_module_may_skip_its_initialiser(solver):
    class Bare(nn.Module):
        noise_type, sde_type = "diagonal", "ito"

        def __init__(self):
            pass

        def f(self, t, y):
            return -y

        g = f

    for dt in (0.1, 0.01):
        found = solver(Bare(), Y0, [0, 1], dt=dt, seed=0)
        assert_close(found, sdeint(SDE(Bare().f, Bare().g), Y0, [0, 1], dt=dt, seed=0))


def test_fresh_entropy_that_cannot_be_drawn_again_is_an_error():
    y0 = Y0.clone().requires_grad_()
    y = solved(lambda t, y: (y * np.random.default_rng().random()).sin(), lambda t, y: 0.1, y0, solver=sdeint_adjoint)
    with pytest.raises(RuntimeError, match="source of entropy"):
        y.sum().backward()


def test_a_result_that_is_stored_on_the_sde_does_not_keep_earlier_ones_alive():
    sde, references = Contextual(), []
    for _ in range(3):
        sde.latest = sde(sdeint_adjoint, backend="torch")
        references.append(weakref.ref(sde.latest))
    gc.collect()
    assert [reference() is None for reference in references] == [True, True, False]


@pytest.mark.parametrize("frozen", [(0, 1), (0,)])
def test_layers_may_be_thawed_between_the_solve_and_its_backward_pass(frozen):
    def gradient(solver):
        torch.manual_seed(0)
        net, y0 = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).double(), Y0.clone().requires_grad_()
        for n, layer in enumerate(net):
            layer.requires_grad_(n not in frozen)
        y = solved(lambda t, y: net(y).tanh(), lambda t, y: 0.1, y0, solver=solver, backend="torch")
        for n, layer in enumerate(net):
            layer.requires_grad_(n in frozen)
        y.sum().backward()
        assert net[0].weight.requires_grad
        return y0.grad

    assert_same_gradient(gradient)


def test_a_large_ring_buffer_that_the_drift_writes_to_keeps_its_gradient():
    def gradient(solver):
        y0, ring, calls = Y0.clone().requires_grad_(), torch.zeros(3000, 3, 2, dtype=torch.float64), []

        def f(t, y):
            delayed = ring[len(calls) % 7].clone()
            ring[len(calls) % 7] = y.detach()
            calls.append(0)
            return -(y * delayed).sin()

        return torch.autograd.grad(solved(f, lambda t, y: 0.1, y0, solver=solver).sum(), y0)[0]

    assert_same_gradient(gradient)
