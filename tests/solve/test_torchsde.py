"""torchsde as an oracle: the same interface, and on one Brownian path the same numbers."""

import inspect

import pytest
import torch

import sdesolve
from tests.support import assert_close

torchsde = pytest.importorskip("torchsde")

NOISES = ["diagonal", "scalar", "additive", "general"]
COMBINATIONS = [("euler", "ito", noise) for noise in NOISES]
COMBINATIONS += [
    (*pair, noise)
    for pair in (("milstein", "ito"), ("milstein", "stratonovich"), ("srk", "ito"))
    for noise in NOISES[:3]
]
COMBINATIONS += [
    (m, "stratonovich", noise)
    for m in ("midpoint", "heun", "euler_heun", "reversible_heun", "log_ode")
    for noise in NOISES
]
TS, DT = torch.tensor([0, 0.25, 0.5]).double(), 2.0**-4


class Model(sdesolve.BaseSDE):
    def __init__(self, noise_type, sde_type="ito"):
        super().__init__(noise_type, sde_type)
        self.m = {"diagonal": 3, "scalar": 1}.get(noise_type, 4)
        self.drift, self.mix = torch.nn.Linear(3, 3).double(), torch.nn.Linear(3, 12).double()

    def f(self, t, y):
        return self.drift(y).tanh() + t

    def h(self, t, y):
        return -y

    def g(self, t, y):
        if self.noise_type == "general":
            return self.mix(y).sin().view(-1, 3, 4) + torch.eye(3, 4)
        if self.noise_type == "additive":
            return (self.mix.bias.view(3, 4) * (1 + t)).expand(len(y), 3, 4)
        g = 0.3 * (y + t).cos() + 0.5
        return g if self.noise_type == "diagonal" else g[..., None]


def brownian(library, sde, extra=0):
    return library.BrownianInterval(
        0.0, 0.5, (5, sde.m + extra), torch.float64, entropy=1, levy_area_approximation="foster"
    )


def test_there_are_33_combinations():
    assert len(set(COMBINATIONS)) == 33


@pytest.mark.parametrize(("method", "calculus", "noise_type"), COMBINATIONS)
def test_each_combination_matches_torchsde_on_the_same_path(method, calculus, noise_type):
    sde, y0 = Model(noise_type, calculus), torch.randn(5, 3).double()
    for library, backend in ((torchsde, "torch"), (sdesolve, "numba")):
        bm = brownian(library, sde)
        with torch.no_grad():
            expected = torchsde.sdeint(sde, y0, TS, bm, method, DT)
            found = sdesolve.sdeint(sde, y0, TS, bm, method, DT, backend=backend)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "name",
    [
        "sdeint",
        "sdeint_adjoint",
        "BrownianInterval",
        "BrownianTree",
        "BrownianPath",
        "ReverseBrownian",
        "brownian_interval_like",
        "BaseSDE",
        "SDEIto",
        "SDEStratonovich",
    ],
)
def test_signatures_and_defaults_are_torchsde_s(name):
    def positional(library):
        parameters = inspect.signature(getattr(library, name)).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]

    assert positional(sdesolve) == positional(torchsde)


@pytest.mark.parametrize("calculus", ["ito", "stratonovich"])
@pytest.mark.parametrize("noise_type", NOISES)
def test_default_methods_are_torchsde_s(noise_type, calculus):
    sde, y0 = Model(noise_type, calculus), torch.randn(5, 3).double()
    bm = brownian(torchsde, sde)
    assert_close(sdesolve.sdeint(sde, y0, TS, bm, dt=DT, backend="torch"), torchsde.sdeint(sde, y0, TS, bm, dt=DT))


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("noise_type", ["diagonal", "additive", "general"])
def test_logqp_and_its_gradient_match_torchsde(noise_type, backend):
    sde, y0, results = Model(noise_type), torch.randn(5, 3).double(), []
    bm = brownian(torchsde, sde, extra=noise_type == "diagonal")
    for library, options in ((sdesolve, {"backend": backend}), (torchsde, {})):
        ys, divergence = library.sdeint(sde, y0, TS, bm, dt=DT, logqp=True, **options)
        results.append((ys, divergence, *torch.autograd.grad(divergence.sum(), sde.drift.weight)))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("options", [{"backend": "torch"}, {"tier": "step"}, {"tier": "trajectory"}], ids=str)
@pytest.mark.parametrize("methods", [("f_and_g",), ("f", "g_prod"), ("f_and_g_prod",)], ids=str)
def test_combined_methods_and_other_names(methods, options):
    sde, y0 = Model("general", "stratonovich"), torch.randn(5, 3).double()

    def g_prod(t, y, v):
        return torch.bmm(sde.g(t, y), v[..., None])[..., 0]

    functions = {"f": sde.f, "g_prod": g_prod, "f_and_g": lambda t, y: (sde.f(t, y), sde.g(t, y))}
    functions["f_and_g_prod"] = lambda t, y, v: (sde.f(t, y), g_prod(t, y, v))
    other, bm = sdesolve.SDEStratonovich("general"), brownian(sdesolve, sde)
    vars(other).update({name: functions[name] for name in methods})
    assert_close(sdesolve.sdeint(other, y0, TS, bm, dt=DT, **options), torchsde.sdeint(sde, y0, TS, bm, dt=DT))
    other.h, other.sigma, names = sde.h, sde.g, {"drift": "h", "diffusion": "sigma"}
    expected = torchsde.sdeint(sde, y0, TS, bm, dt=DT, names={"drift": "h"})
    assert_close(sdesolve.sdeint(other, y0, TS, bm, dt=DT, names=names, **options), expected)


def test_extra_state_is_torchsde_s():
    sde, y0 = Model("general", "stratonovich"), torch.randn(5, 3).double()
    options = {"bm": brownian(torchsde, sde), "method": "reversible_heun", "dt": DT}
    ys, theirs = torchsde.sdeint(sde, y0, TS[:2], extra=True, **options)
    torch.testing.assert_close(tuple(sdesolve.sdeint(sde, y0, TS[:2], extra=True, **options)[1]), theirs)
    resumed = sdesolve.sdeint(sde, ys[-1], TS[1:], extra_solver_state=theirs, **options)
    assert_close(resumed[-1], torchsde.sdeint(sde, y0, TS, **options)[-1])
