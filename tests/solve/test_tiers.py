"""Every tier and back end gives backpropagation's values and gradients."""

import itertools

import pytest
import torch
from torch import nn

import sdesolve
from sdesolve.schemes import SCHEMES
from tests.support import BACKENDS, assert_close, assert_like_torch, device_of

TS = [0, 0.02, 0.03, 0.1, 0.22]  # two outputs inside one step, one on the grid, and a short last step
TIERS = ["step", "trajectory"]
F32, F64 = torch.float32, torch.float64


class Model(nn.Module):
    def __init__(self, noise_type, shape, sde_type="ito"):
        super().__init__()
        self.noise_type, self.sde_type = noise_type, sde_type
        self.rate = nn.Parameter(torch.rand(shape))
        self.scale = nn.Parameter(torch.rand(*shape, {"diagonal": 1, "scalar": 1}.get(noise_type, 3)))

    def f(self, t, y):
        return t - self.rate * y * y

    def g(self, t, y):
        g = self.scale * (1 + t if self.noise_type == "additive" else y.unsqueeze(-1))
        return g[..., 0] if self.noise_type == "diagonal" else g.expand(*y.shape, -1)


@pytest.mark.parametrize(
    ("noise_type", "shape", "dtype"),
    [
        ("diagonal", (1, 1), F32),
        ("diagonal", (19,), F64),
        ("diagonal", (35, 3, 1, 5), F32),
        ("scalar", (17, 2, 3), F64),
        ("additive", (3, 11), F32),
        ("general", (33, 5), F64),
    ],
    ids=str,
)
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_euler_agrees_with_torch_on_awkward_shapes(backend, tier, noise_type, shape, dtype):
    sde, y0 = Model(noise_type, shape[1:]).to(device_of(backend), dtype), torch.rand(shape)
    assert_like_torch(sde, y0.to(sde.rate), TS, list(sde.parameters()), backend=backend, tier=tier)


@pytest.mark.parametrize("method", [name for name in SCHEMES if name != "euler"])
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_scheme_fuses_on_both_tiers(backend, tier, method):
    scheme = SCHEMES[method]
    matrix = "general" if "general" in scheme.orders else "additive"
    kinds = [matrix] if backend == "triton" or "diagonal" not in scheme.orders else [matrix, "diagonal"]
    for noise_type in ["diagonal"] if (backend, method) == ("triton", "milstein") else kinds:
        sde = Model(noise_type, (2,), scheme.calculi[0]).to(device_of(backend), F64)
        y0 = torch.rand(5, 2).to(sde.rate)
        assert_like_torch(sde, y0, [0, 0.02, 0.1], list(sde.parameters()), backend=backend, tier=tier, method=method)


@pytest.mark.parametrize("g_shape", [(), (6, 1, 1), (3, 1), (1, 3, 7), (6, 1, 7)], ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_fused_step_broadcasts_g_and_takes_strided_tensors(backend, g_shape):
    g = torch.rand(g_shape, device=device_of(backend), requires_grad=True)
    y0 = torch.rand(7, 3, 6, device=g.device).permute(2, 1, 0)
    sde = sdesolve.SDE(lambda t, y: y.mT.sin().mT, lambda t, y: g)
    assert_like_torch(sde, y0, [0, 0.1], [g], backend=backend, tier="step", seed=[3, 1, 4, 1, 5, 9])


@pytest.mark.parametrize(("widths", "dtype"), [((7, 37, 7), F32), ((20, 9, 3, 20), F64), ((64, 256, 64), F32)], ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_networks_fuse_with_gradients_for_weights_and_closed_over_tensors(backend, widths, dtype):
    if backend == "triton" and widths[0] == 64:
        pytest.skip("too wide for a GPU's registers")
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.Tanh())]
    net, encoder = (x.to(device_of(backend), dtype) for x in (nn.Sequential(*layers), nn.Linear(2, widths[0])))
    data = torch.rand(21, 2).to(encoder.weight)
    sde = sdesolve.SDE(lambda t, y: net(y + encoder(data)), lambda t, y: encoder.bias * y)
    inputs = [*net.parameters(), *encoder.parameters()]
    y0 = torch.rand(21, widths[0]).to(data)
    assert_like_torch(sde, y0, [0, 0.1, 0.25], inputs, backend=backend, tier="trajectory", seed=list(range(21)))


@pytest.mark.parametrize("tier", TIERS)
def test_second_derivatives_and_vectorised_jacobians_are_right(tier):
    rate, y0 = torch.tensor(0.7, dtype=F64), torch.rand(3, 2, dtype=F64)

    def solver(**options):
        def solve(y0, rate):
            sde = sdesolve.SDE(lambda t, y: -rate * y**3, lambda t, y: rate * y.sin())
            return sdesolve.sdeint(sde, y0 * rate, TS, dt=0.05, seed=0, method="euler", **options).square().sum((0, 1))

        return solve

    for derivative in (
        lambda solve: torch.autograd.functional.hessian(lambda *x: solve(*x).sum(), (y0, rate)),
        lambda solve: torch.autograd.functional.jacobian(solve, (y0, rate), vectorize=True),
    ):
        torch.testing.assert_close(
            derivative(solver(tier=tier)), derivative(solver(backend="torch")), rtol=1e-12, atol=0
        )


def test_torch_func_transforms_see_through_the_solver():
    def solve(y0):
        sde = sdesolve.SDE(lambda t, y: -y * y, lambda t, y: y)
        return sdesolve.sdeint(sde, y0, [0, 0.1], seed=0, method="euler")[-1]

    y0 = torch.rand(2, 2, dtype=F64)
    expected = torch.autograd.functional.jacobian(solve, y0)
    assert_close(torch.func.jacfwd(solve)(y0), expected)
    assert_close(torch.func.jacrev(solve)(y0), expected)
    assert_close(torch.vmap(solve)(torch.stack([y0, 2 * y0]))[1], solve(2 * y0))


@pytest.mark.parametrize("options", [{"backend": "torch"}, {"tier": "step"}, {"tier": "trajectory"}], ids=str)
def test_the_adjoint_is_exact_and_keeps_about_the_root_of_the_steps(options):
    sde, y0 = Model("diagonal", (2,)).double(), torch.rand(5, 2, dtype=F64)
    inputs = list(sde.parameters())
    assert_like_torch(sde, y0, TS, inputs, solver=sdesolve.sdeint_adjoint, method="milstein", **options)

    def kept(steps):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            sdesolve.sdeint_adjoint(sde, y0, [0, 1], dt=1 / steps, method="euler", **options)
        return sum(sizes)

    assert 0 < kept(1600) <= 4.1 * kept(100)


def test_gradients_cross_the_joins_between_launches(monkeypatch):
    monkeypatch.setattr("sdesolve.integrate.grid.MAX_EVENTS", 3)
    sde = Model("diagonal", (2,)).double()
    ts = [0, 0.01, 0.02, 0.03, 0.04, 0.045, 0.2, 0.31]
    y0 = torch.rand(5, 2, dtype=F64)
    split = sdesolve.sdeint(sde, y0, ts, dt=0.05, seed=1, method="srk", tier="trajectory")
    assert_like_torch(sde, y0, ts, list(sde.parameters()), tier="trajectory", method="srk")
    monkeypatch.undo()
    assert_close(split, sdesolve.sdeint(sde, y0, ts, dt=0.05, seed=1, method="srk", backend="torch"))


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_nan_and_infinity_propagate_as_in_torch(backend, tier):
    nan, inf = float("nan"), float("inf")
    y0 = torch.tensor([[1, 2, 3], [nan, 1, 1], [1, inf, -1], [-inf, 0, 0], [-1, -2, nan]], device=device_of(backend))

    def f(t, y):
        first = [y[:, 0].clamp(0, 1) + y[:, 1].sqrt(), torch.maximum(y[:, 1], y[:, 2]).relu(), y.amax(1).tanh()]
        return torch.stack(first, 1)

    solves = [
        sdesolve.sdeint(
            sdesolve.SDE(f, lambda t, y: 0 * y), y0, [0, 0.1], dt=0.1, method="euler", on_nonfinite="ignore", **x
        )
        for x in ({"backend": backend, "tier": tier}, {"backend": "torch"})
    ]
    assert_close(*solves)


def test_auto_chooses_from_the_problem_and_explains():
    sde, y0 = Model("diagonal", (2,)), torch.rand(5, 2)
    state = torch.get_rng_state()
    default = sdesolve.explain(sde, y0, [0, 1])
    assert (default.tier, default.backend, default.method) == ("trajectory", "numba", "srk")
    assert "fused trajectory" in str(default) and torch.equal(state, torch.get_rng_state())
    assert sdesolve.explain(sde, y0, [0, 1], dt=1 / 40).tier == "trajectory"
    assert sdesolve.explain(sde, y0, [0, 1], dt=1 / 4).tier == "torch"
    with torch.no_grad():
        assert sdesolve.explain(sde, y0, [0, 1], dt=1 / 40).tier == "step"
        layer = nn.Linear(2, 2)
        network = sdesolve.SDE(lambda t, y: layer(y), sde.g)
        assert sdesolve.explain(network, y0, [0, 1], dt=1 / 40, method="euler").tier == "trajectory"
    assert "cache" in sdesolve.explain(Model("diagonal", (2,)), torch.rand(2, 2500, 2), [0, 1]).reason
    assert sdesolve.explain(sde, y0.cfloat(), [0, 1], method="euler").tier == "torch"
    with pytest.raises(ValueError, match=r"no kernels for torch\.complex64"):
        sdesolve.sdeint(sde, y0.cfloat(), [0, 1], method="euler", backend="numba")


def test_a_wrong_kernel_is_caught_before_its_result_is_used(monkeypatch):
    from sdesolve.tracing.rules import RULES

    monkeypatch.setitem(RULES, "asinh", RULES["cos"])
    sde, y0 = sdesolve.SDE(lambda t, y: y.asinh() * 3, lambda t, y: 0.01), torch.rand(9, 1)
    with pytest.warns(UserWarning, match="disagreed"):
        assert_like_torch(sde, y0, [0, 0.1], dt=1e-3)


def test_the_check_of_a_new_kernel_allows_a_gradient_that_cancels():
    shift = torch.tensor(0.37, requires_grad=True)
    sde = sdesolve.SDE(lambda t, y: (y + shift).log_softmax(1), lambda t, y: 0.1)
    sdesolve.sdeint(sde, torch.randn(50, 5), [0, 1], dt=0.25, tier="trajectory").sum().backward()
    assert abs(shift.grad) < 1e-4
