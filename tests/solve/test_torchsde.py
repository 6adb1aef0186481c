"""torchsde as an oracle: the same interface, and on one Brownian path the same numbers."""

import importlib
import inspect
import warnings

import pytest
import torch

import sdesolve
from tests.support import assert_close, python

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


@pytest.mark.parametrize("name", ["METHODS", "NOISE_TYPES", "SDE_TYPES", "LEVY_AREA_APPROXIMATIONS", "METHOD_OPTIONS"])
def test_settings_hold_torchsde_s_constants(name):
    ours, theirs = getattr(sdesolve.settings, name), getattr(torchsde.settings, name)
    for key in dir(theirs):
        if not key.startswith("_"):
            assert getattr(ours, key) == getattr(theirs, key)
            assert getattr(ours, key) in ours
    assert set(ours.all()) >= set(theirs.all())
    assert "other" not in ours


def test_every_public_name_of_torchsde_is_here():
    def public(thing):
        return {name for name in dir(thing) if not name.startswith("_")}

    assert public(torchsde) | {"__version__"} <= set(dir(sdesolve))
    assert public(torchsde.types) - {"torch"} <= public(sdesolve.types)
    for make in (
        lambda library: library.BrownianInterval(size=(1,)),
        lambda library: library.BrownianTree(0, torch.zeros(1), entropy=2**127),
        lambda library: library.BrownianPath(0, torch.zeros(1)),
        lambda library: library.ReverseBrownian(library.BrownianInterval(size=(1,))),
    ):
        assert public(make(torchsde)) <= public(make(sdesolve))


@pytest.mark.parametrize("steps", [1, 12])
@pytest.mark.parametrize("name", ["CosineDPMSolverMultistepScheduler", "DPMSolverSDEScheduler"])
def test_diffusers_samples_with_sdesolve_in_place_of_torchsde(name, steps, monkeypatch):
    """The denoiser is exact for normal data, so what is left of the noise shows in the samples' spread."""
    diffusers = pytest.importorskip("diffusers")
    module = importlib.import_module("diffusers.schedulers.scheduling_dpmsolver_sde")

    def sample(library):
        monkeypatch.setattr(module, "torchsde", library)
        scheduler = getattr(diffusers, name)()
        scheduler.set_timesteps(steps)
        x = torch.randn(2, 4, 64, 64) * scheduler.init_noise_sigma
        for t in scheduler.timesteps:
            scaled = scheduler.scale_model_input(x, t)
            sigma = scheduler.sigmas[scheduler.step_index]
            output = 0 * scaled if name.startswith("Cosine") else scaled * sigma / (1 + sigma**2).sqrt()
            x = scheduler.step(output, t, x).prev_sample
        return x

    with warnings.catch_warnings(action="ignore"):  # torchsde warns of the query beyond its ends
        expected = sample(torchsde)
    assert float(sample(sdesolve).std()) == pytest.approx(float(expected.std()), rel=0.03)


def test_k_diffusion_may_ask_for_its_bounds_through_their_logarithms():
    for low, high in torch.tensor([[0.0292, 14.614643], [0.002, 80], [0.3, 500], [0.03, 700]]):
        tree = sdesolve.BrownianTree(low, torch.zeros(1000), high)
        torch.testing.assert_close(tree(low.log().exp(), high.log().exp()), tree(low, high), rtol=0, atol=0.05)


def test_sdesolve_can_be_registered_as_torchsde():
    code = """
import sys, sdesolve
sys.modules["torchsde"] = sdesolve
from torchsde import BrownianTree
from torchsde.settings import LEVY_AREA_APPROXIMATIONS
from torchsde.types import Optional, Scalar
print(BrownianTree is sdesolve.BrownianTree, LEVY_AREA_APPROXIMATIONS.space_time)
"""
    assert python(code) == "True space-time"


def test_a_brownian_object_may_count_on_tensors_as_times():
    class Smooth:
        shape, levy_area_approximation = (5, 3), "none"

        def __call__(self, ta, tb):
            return (torch.sin(tb) - ta.sin()).expand(5, 3)

    sde, y0 = Model("diagonal"), torch.randn(5, 3).double()
    options = {"bm": Smooth(), "method": "euler", "dt": DT, "adaptive": None}
    assert_close(sdesolve.sdeint(sde, y0, TS, **options), torchsde.sdeint(sde, y0, TS, **options))


def test_adaptive_steps_may_have_no_least_size():
    options = {"adaptive": True, "rtol": 0.1, "atol": 0.1, "seed": 0, "backend": "torch"}
    sde, y0 = Model("diagonal"), torch.randn(5, 3).double()
    assert torch.equal(sdesolve.sdeint(sde, y0, TS, dt_min=0, **options), sdesolve.sdeint(sde, y0, TS, **options))
