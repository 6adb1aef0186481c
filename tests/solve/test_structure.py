"""Nothing is assumed of g from its values near y0."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import sdesolve
from sdesolve import SDE, sdeint
from sdesolve.schemes import SCHEMES
from tests.support import assert_close

F64 = torch.float64


def late(y):
    """Constant near zero, and coupled beyond."""
    return (1 + torch.tanh(torch.relu(y.sum(1, keepdim=True) - 0.5))).expand_as(y)


def late_shift(y):
    return 0.5 * late(y) * (y.sum(1, keepdim=True) > 0.5) * (1 - (late(y) - 1) ** 2)


SPELLINGS = {
    "traced": lambda t, y: late(y),
    "reads t": lambda t, y: late(y) * math.cos(0 * t),
    "reads y": lambda t, y: late(y) if y.sum(1).max() > 0.5 else 1 + 0 * y,
    "no rule": lambda t, y: late(torch.fft.ifft(torch.fft.fft(y)).real),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_g_that_is_coupled_only_far_from_y0_changes_calculus_rightly(spelling):
    stratonovich, y0 = SDE(lambda t, y: 0, SPELLINGS[spelling], sde_type="stratonovich"), torch.zeros(20, 2, dtype=F64)
    by_hand = SDE(lambda t, y: late_shift(y), SPELLINGS["traced"])
    options = {"dt": 1 / 32, "seed": 0, "method": "euler"}
    found = sdeint(sdesolve.to_ito(stratonovich), y0, [0, 2], **options)
    assert_close(found, sdeint(by_hand, y0, [0, 2], backend="torch", **options), 1e5)


def test_the_converted_process_has_the_mean_of_the_original():
    sde, y0 = SDE(lambda t, y: 0, SPELLINGS["traced"], sde_type="stratonovich"), torch.zeros(40_000, 2)
    means = [sdeint(x, y0, [0, 2], dt=1 / 256, seed=0)[-1].mean().item() for x in (sde, sdesolve.to_ito(sde))]
    assert means == pytest.approx([0.206, 0.206], abs=0.025)


@pytest.mark.parametrize("grad_free", [False, True])
@pytest.mark.parametrize("spelling", ["reads t", "reads y", "no rule"])
def test_stratonovich_milstein_takes_the_true_diagonal_of_a_g_that_is_not_shown_to_be_elementwise(spelling, grad_free):
    sde, y, dt = (
        SDE(lambda t, y: 0, SPELLINGS[spelling], sde_type="stratonovich"),
        torch.zeros(20, 2, dtype=F64),
        1 / 32,
    )
    found = sdeint(sde, y, [0, 1], dt=dt, seed=0, method="milstein", options={"grad_free": grad_free})[-1]
    for dW in sdesolve.wiener_paths(np.arange(33) * dt, y.shape, seed=0, dtype=F64).diff(dim=0):
        y = y + late(y) * dW + late_shift(y) * dW**2
    assert_close(found, y, 1e5)


def test_a_wide_elementwise_g_changes_calculus_in_one_pass():
    calls = []
    for g in (lambda t, y: calls.append(0) or y.sin(), lambda t, y: y.sin()):
        sde, y0 = SDE(lambda t, y: 0, g, sde_type="stratonovich"), torch.rand(1, 100_000, dtype=F64)
        by_hand = SDE(lambda t, y: 0.5 * y.sin() * y.cos(), lambda t, y: y.sin())
        found, expected = (
            sdeint(x, y0, [0, 0.1], dt=0.1, seed=0, method="euler") for x in (sdesolve.to_ito(sde), by_hand)
        )
        assert_close(found, expected)
    assert len(calls) < 10


@pytest.mark.parametrize(
    ("g", "reason"),
    [
        (lambda t, y: torch.from_numpy(np.sin(y.detach().numpy())), "out of autograd"),
        (lambda t, y: y.detach().sin(), "out of autograd"),
        (lambda t, y: y.std(0).expand_as(y), "couples the members"),
    ],
)
def test_a_derivative_that_autograd_would_get_wrong_is_refused(g, reason):
    sde = SDE(lambda t, y: 0, g, sde_type="stratonovich")
    with pytest.raises(ValueError, match=reason):
        sdeint(sdesolve.to_ito(sde), torch.rand(5, 2), [0, 1])


@pytest.mark.parametrize("width", [2, 10_000])
def test_additive_noise_that_depends_on_y_only_far_from_y0_is_refused(width):
    with pytest.raises(ValueError, match="its g depends on y"):
        sdeint(SDE(lambda t, y: 0, SPELLINGS["traced"], additive=True), torch.zeros(2, width), [0, 1])


@pytest.mark.parametrize("method", [None, *SCHEMES])
def test_torch_func_transforms_work_with_every_method(method):
    scheme = SCHEMES[method or "srk"]
    additive = "diagonal" not in scheme.orders

    def solve(y0):
        sde = SDE(lambda t, y: -y * y, lambda t, y: 0.3 if additive else y.sin(), "diagonal", scheme.calculi[0])
        sde.additive = additive
        options = {"stages": 3} if method == "skrock" else None
        return sdeint(sde, y0, [0, 0.1], dt=0.05, seed=0, method=method, options=options)[-1]

    y0 = torch.rand(2, 2, dtype=F64)
    expected = torch.autograd.functional.jacobian(solve, y0)
    assert_close(torch.func.jacrev(solve)(y0), expected)
    assert_close(torch.func.grad(lambda y: solve(y).sum())(y0), expected.sum((0, 1)))
    assert_close(torch.func.jvp(solve, (y0,), (torch.ones_like(y0),))[1], expected.sum((2, 3)))
    assert_close(torch.vmap(solve)(torch.stack([y0, 2 * y0]))[1], solve(2 * y0))


def test_the_default_method_for_a_network_g_is_the_same_under_torch_func():
    net = nn.Linear(2, 2).double()

    def solve(y0):
        return sdeint(SDE(lambda t, y: -y, lambda t, y: net(y).tanh()), y0, [0, 0.1], dt=0.05, seed=0)[-1]

    y0 = torch.rand(3, 2, dtype=F64)
    assert_close(torch.vmap(solve)(y0[None])[0], solve(y0))


@pytest.mark.parametrize("adaptive", [True, "member"])
def test_adaptive_euler_gives_way_to_a_scheme_that_converges_to_the_right_process(adaptive):
    sde, y0 = SDE(lambda t, y: 0 * y, lambda t, y: y[..., None], "general"), torch.ones(8, 1, dtype=F64)
    bm = sdesolve.BrownianInterval(0, 0.5, (8, 1), F64, entropy=0)
    assert sdesolve.explain(sde, y0, [0, 0.5], bm, adaptive=adaptive).method == "heun"
    found = sdeint(sde, y0, [0, 0.5], bm, adaptive=adaptive, dt=0.1, rtol=1e-4, atol=1e-6)[-1]
    torch.testing.assert_close(found, (bm(0, 0.5) - 0.25).exp(), rtol=5e-3, atol=0)
    correlated = SDE(lambda t, y: 0, lambda t, y: y, noise_operator=lambda x: x)
    with pytest.raises(ValueError, match="converges to another process"):
        sdeint(correlated, y0, [0, 0.5], adaptive=adaptive)


def test_additive_noise_may_take_its_shape_from_a_product_with_zero():
    found, expected = (
        sdeint(SDE(lambda t, y: -y, g, additive=True), torch.ones(3, 2), [0, 1], dt=0.25, seed=0)
        for g in (lambda t, y: 0 * y + 0.3, lambda t, y: 0.3)
    )
    assert_close(found, expected)


def sharing_a_feature(sde_type, left_over):
    """Geometric Brownian motion, whose g reads the state from where f has stored it."""
    stored = {"h": torch.ones(4, 1, dtype=F64)} if left_over else {}

    def f(t, y):
        stored["h"] = y
        return 0 * y

    return SDE(f, lambda t, y: 0.5 * stored["h"], sde_type=sde_type)


@pytest.mark.parametrize("left_over", [False, True])
@pytest.mark.parametrize(("sde_type", "method"), [("ito", "euler"), ("stratonovich", "midpoint")])
def test_the_default_scheme_is_right_for_a_g_that_reads_what_f_has_stored(sde_type, method, left_over):
    y0, options = torch.ones(4, 1, dtype=F64), {"dt": 0.1, "seed": 0}
    plain = SDE(lambda t, y: 0 * y, lambda t, y: 0.5 * y, sde_type=sde_type)
    found = sdeint(sharing_a_feature(sde_type, left_over), y0, [0, 1], **options)
    assert_close(found, sdeint(plain, y0, [0, 1], method=method, **options))


@pytest.mark.parametrize("left_over", [False, True])
@pytest.mark.parametrize(
    ("sde_type", "convert", "options"),
    [
        ("ito", sdesolve.to_ito, {"method": "srk"}),
        ("ito", sdesolve.to_ito, {"adaptive": True}),
        ("ito", sdesolve.to_stratonovich, {}),
        ("stratonovich", sdesolve.to_ito, {}),
        ("stratonovich", sdesolve.to_stratonovich, {"method": "milstein"}),
        ("stratonovich", sdesolve.to_stratonovich, {"method": "euler_heun"}),
    ],
)
def test_what_needs_g_by_itself_refuses_one_that_reads_what_f_has_stored(sde_type, convert, options, left_over):
    with pytest.raises(ValueError, match="that f has stored"):
        sdeint(convert(sharing_a_feature(sde_type, left_over)), torch.ones(4, 1, dtype=F64), [0, 1], **options)


@pytest.mark.parametrize(("convert", "method"), [(sdesolve.to_ito, "milstein"), (sdesolve.to_stratonovich, "heun")])
def test_the_gradient_through_the_derivative_of_a_layer_norm_is_that_of_finite_differences(convert, method):
    net = nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.Linear(5, 3)).double()
    y0 = torch.rand(2, 3, dtype=F64)

    def solve(gain):
        sde = SDE(lambda t, y: -y, lambda t, y: net(gain * y)[..., None], "scalar")
        return sdeint(convert(sde), y0, [0, 0.1], dt=0.05, seed=0, method=method)[-1].sum()

    assert torch.autograd.gradcheck(solve, torch.ones(3, dtype=F64, requires_grad=True))


def test_a_drift_that_stores_nothing_for_g_is_not_tried(monkeypatch):
    sigma, tried = torch.ones(3, 2), []
    monkeypatch.setattr("sdesolve.equations.structure.trial", lambda *arguments: tried.append(0))
    assert sdesolve.explain(SDE(lambda t, y: -y, lambda t, y: sigma), sigma, [0, 1], backend="torch").method == "srk"
    assert not tried
