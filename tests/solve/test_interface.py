import itertools
import math

import pytest
import torch

import sdesolve
from sdesolve import SDE, sdeint
from tests.support import assert_close, assert_like_torch

GBM = SDE(lambda t, y: 0.3 * y, lambda t, y: 0.5 * y)
ONES = torch.ones(4, 3)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_save_and_iteration_see_the_same_states(monkeypatch, backend):
    monkeypatch.setattr("sdesolve.solve._SAVE_CHUNK", 24)
    ts, options = [0, 0.01, 0.02, 0.03, 0.5, 1], {"dt": 0.05, "seed": 0, "backend": backend}
    ys = sdeint(GBM, ONES, ts, **options)
    saved = sdeint(GBM, ONES, ts, save=lambda t, y: {"t": t, "mean": y.mean(0)}, **options)
    assert_close(saved["mean"], ys.mean(1))
    times, states = zip(*sdesolve.trajectory(GBM, ONES, ts, **options), strict=True)
    assert_close(torch.stack(states), ys)
    assert torch.stack(times).tolist() == saved["t"].tolist() == torch.tensor(ts).tolist()


def test_iteration_is_lazy_and_sees_changes_to_the_sde():
    speed, found = [1.0], []
    sde = SDE(lambda t, y: speed[0], lambda t, y: 0)
    for _, y in sdesolve.trajectory(sde, torch.zeros(1).double(), [0, 1, 2]):
        found.append(y.item())
        speed[0] *= 2
    assert found == pytest.approx([0, 2, 6])


def test_a_progress_bar_changes_nothing_else(capsys):
    assert torch.equal(sdeint(GBM, ONES, [0, 1], seed=0, progress=True), sdeint(GBM, ONES, [0, 1], seed=0))
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("adaptive", [False, True, "member"])
def test_one_time_and_an_empty_batch_are_solved(adaptive):
    assert torch.equal(sdeint(GBM, ONES, [2.0], adaptive=adaptive), ONES[None])
    assert sdeint(GBM, ONES[:0], [0, 0.01], adaptive=adaptive).shape == (2, 0, 3)


def test_the_solver_works_in_inference_mode_and_inside_compiled_code():
    rate = torch.tensor(0.3, requires_grad=True)
    sde, options = SDE(lambda t, y: rate * y, lambda t, y: 0.5 * y.sin()), {"method": "milstein", "seed": 0, "dt": 0.01}
    with torch.inference_mode():
        results = [sdeint(sde, ONES * 1, [0, 0.77], backend=backend, **options) for backend in ("auto", "torch")]
    results.append(torch.compile(lambda y: sdeint(sde, y, [0, 0.77], **options), backend="eager")(ONES))
    expected = sdeint(sde, ONES, [0, 0.77], **options)
    expected.sum().backward()
    for result in results:
        assert_close(result, expected)


@pytest.mark.parametrize("method", ["euler", "rk4", "shark"])
def test_a_noise_operator_correlates_the_increments_and_gets_a_gradient(method):
    L = torch.tensor([[1.0, 0], [0.8, 0.6]], dtype=torch.float64, requires_grad=True)
    sde = SDE(lambda t, y: 0, lambda t, y: 2, additive=True, noise_operator=lambda dW: dW @ L.T)
    y0 = torch.zeros(20_000, 3, 2).double()
    y = sdeint(sde, y0, [0, 1], dt=0.25, method=method, seed=0)[1]
    torch.testing.assert_close(y.flatten(0, 1).T.cov(), 4 * L @ L.T, rtol=0.03, atol=0)
    for solver, tier in itertools.product((sdeint, sdesolve.sdeint_adjoint), (None, "step")):
        assert_like_torch(sde, y0[:5], [0, 0.07, 0.1], [L], method=method, solver=solver, tier=tier)
        y = solver(sde, y0[:5], [0, 0.07, 0.1], dt=0.05, method=method, tier=tier).sum()
        assert_close((torch.autograd.grad(y, L)[0] * L).sum(), y)  # y is linear in L


@pytest.mark.parametrize(
    ("noise_type", "g", "shift"),
    [
        ("diagonal", lambda t, y: y * y, lambda y: y**3),
        ("diagonal", lambda t, y: y * y.flip(1), lambda y: y * y.flip(1) ** 2 / 2),
        ("scalar", lambda t, y: (y.flip(1) * y.new_tensor([-1, 1]))[..., None], lambda y: -y / 2),
        ("general", lambda t, y: torch.stack([y, 2 * y.flip(1)], 2), lambda y: 2.5 * y),
    ],
)
def test_conversion_shifts_the_drift_by_the_closed_form(noise_type, g, shift):
    sde, t, y = SDE(lambda t, y: y.sin(), g, noise_type, "stratonovich"), torch.zeros(()), torch.rand(5, 2).double()
    ito = sdesolve.to_ito(sde)
    assert_close(ito.f(t, y), y.sin() + shift(y))
    assert sdesolve.to_stratonovich(ito) is sde and sdesolve.to_ito(ito) is ito
    assert_like_torch(ito, y, [0, 0.1], tier="trajectory")


def test_logqp_is_infinite_outside_the_range_of_a_matrix_g():
    direction = torch.tensor([3.0, 4.0])
    for noise_type, g in (
        ("scalar", direction[None, :, None]),
        ("general", torch.stack([direction, 0 * direction], 1)[None]),
    ):
        for gap, expected in ((2 * direction, 2.0), (direction.flip(0), math.inf)):
            sde = SDE(lambda t, y, gap=gap: gap + 0 * y, lambda t, y, g=g: g, noise_type, h=lambda t, y: 0)
            assert sdeint(sde, torch.zeros(1, 2), [0, 1], dt=0.5, logqp=True)[1].item() == pytest.approx(expected)


def with_g(g, noise_type="diagonal", **options):
    return SDE(lambda t, y: y, g, noise_type, **options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"sde": SDE(lambda t, y: y[:, :1], lambda t, y: y)}, ValueError, r"f returned shape \(4, 1\).*\(4, 3\)"),
        ({"sde": with_g(lambda t, y: y[:, :2])}, ValueError, r"g returned shape \(4, 2\).*noise_type='general'"),
        ({"sde": with_g(lambda t, y: y, "general")}, ValueError, r"general noise needs \(4, 3, m\)"),
        ({"sde": with_g(lambda t, y: torch.ones(4, 3, 2), "scalar")}, ValueError, r"scalar noise needs \(4, 3, 1\)"),
        ({"sde": with_g(lambda t, y: None)}, TypeError, "g must return a tensor"),
        ({"sde": with_g(lambda t, y: y[..., None], "additive")}, ValueError, "additive noise, but its g depends on y"),
        ({"sde": with_g(lambda t, y: y, noise_operator=lambda x: x), "method": "srk"}, ValueError, "correlated"),
        ({"sde": with_g(lambda t, y: y.diag_embed(), "general"), "method": "srk"}, ValueError, "methods are: 'euler'"),
        ({"sde": with_g(lambda t, y: 1 / 0)}, ZeroDivisionError, "division"),
        ({"sde": object()}, ValueError, "no attribute noise_type"),
        ({"sde": sdesolve.SDEIto("diagonal")}, ValueError, "no drift"),
        ({"method": "rk4"}, ValueError, "additive=True"),
        ({"method": "Euler"}, ValueError, "method must be one of 'euler'"),
        ({"y0": ONES.numpy()}, TypeError, "y0 must be a tensor"),
        ({"y0": ONES.long()}, TypeError, "y0 must be floating point"),
        ({"y0": ONES[0, 0]}, ValueError, "axis 0"),
        ({"y0": torch.tensor([1, math.nan])}, ValueError, r"y0 holds NaN or infinity in 1 of 2 members \(1\)"),
        ({"dt": -0.1}, ValueError, "dt must be positive.*decreasing ts"),
        ({"dt": math.nan}, ValueError, "dt must be positive"),
        ({"dt": 1e-12}, ValueError, r"2\^32 steps"),
        ({"ts": [0, math.inf]}, ValueError, r"ts\[1\] is inf"),
        ({"ts": [0, 1, 1]}, ValueError, "strictly, but at index 1"),
        ({"ts": []}, ValueError, "T > 0"),
        ({"ts": torch.zeros(1, 2)}, ValueError, r"4 members need"),
        ({"ts": torch.tensor([0.0, 1], requires_grad=True)}, ValueError, "ts must not require"),
        ({"ts": range(10**6), "y0": torch.ones(10**7), "method": "euler", "dt": 1}, MemoryError, "save="),
        ({"seed": 0.5}, TypeError, "seed must be an integer"),
        ({"seed": 2**64}, ValueError, "64 bits"),
        ({"seed": [1, 2]}, ValueError, "4 members"),
        ({"first_member": -1}, ValueError, "first_member"),
        ({"backend": "cuda"}, ValueError, "backend must be one of"),
        ({"options": {"gradfree": True}}, ValueError, "grad_free"),
        ({"names": {"drift": "mu"}}, ValueError, "no such method"),
        ({"logqp": True}, ValueError, "define h"),
        ({"bm": sdesolve.BrownianInterval(size=(4, 3))}, ValueError, "space-time"),
        ({"bm": sdesolve.BrownianInterval(size=(4, 2)), "method": "euler"}, ValueError, r"\(4, 2\).*needs \(4, 3\)"),
        ({"bm": sdesolve.BrownianInterval(size=(4, 3)), "seed": 1}, ValueError, "not both"),
        ({"sde": with_g(lambda t, y: y.mean()), "tier": "trajectory", "method": "euler"}, ValueError, "couples"),
    ],
)
def test_bad_input_gets_an_error_that_names_it(arguments, error, message):
    with pytest.raises(error, match=message):
        sdeint(**{"sde": GBM, "y0": ONES, "ts": [0, 1]} | arguments)
