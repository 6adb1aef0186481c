"""Inputs that other SDE libraries get wrong, refuse or hang on."""

import math
import pickle
import warnings

import numpy as np
import pytest
import torch

import sdesolve
from sdesolve import SDE, sdeint
from tests.support import assert_close, assert_like_torch, device_of, needs_triton

F64 = torch.float64
BROWNIAN = SDE(lambda t, y: 0, lambda t, y: 1)
GBM = SDE(lambda t, y: 0.3 * y, lambda t, y: 0.5 * y)
WAYS = pytest.mark.parametrize("way", [{"backend": "torch"}, {"tier": "step"}, {"tier": "trajectory"}], ids=str)


@WAYS
def test_outputs_inside_a_step_have_the_right_law_and_leave_the_grid_alone(way):
    y0, options = torch.zeros(100_000, 1), {"dt": 1, "method": "euler", "seed": 0} | way
    ys = sdeint(BROWNIAN, y0, [0, 0.25, 0.5, 1], **options)[1:, :, 0]
    times = torch.tensor([0.25, 0.5, 1])
    torch.testing.assert_close(ys.cov(), torch.minimum(times, times[:, None]), rtol=0.025, atol=0)
    assert torch.equal(ys[-1], sdeint(BROWNIAN, y0, [0, 1], **options)[1, :, 0])


@WAYS
@pytest.mark.parametrize("method", ["euler", "srk", "reversible_heun", "log_ode"])
def test_an_output_depends_on_neither_the_other_outputs_nor_the_last_time(way, method):
    general = SDE(lambda t, y: t * y, lambda t, y: torch.stack([y, y.flip(1)], 2), "general", "stratonovich")
    sde, options = GBM if method in ("euler", "srk") else general, {"dt": 0.3, "seed": 0, "method": method} | way
    ts = [0, 1e-7, 0.1, 0.15, 0.2, 0.3, 0.31, 0.55, 0.7]
    ys = sdeint(sde, torch.ones(3, 2), ts, **options)
    for chosen in ([0, 1], [0, 4], [0, 3, 4, 5], [0, 2, 7], [0, 6, 8]):
        assert torch.equal(sdeint(sde, torch.ones(3, 2), [ts[n] for n in chosen], **options), ys[chosen])


def test_a_solve_that_ends_inside_a_step_looks_no_further():
    times = []
    sdeint(SDE(lambda t, y: times.append(float(t)) or y, lambda t, y: 1), torch.ones(1), [0, 1.25], dt=1, method="srk")
    assert max(times) == 1.25


@pytest.mark.parametrize(
    ("ts", "dt", "steps"), [([0, 1], 0.01, 100), (torch.linspace(0, 0.7, 8), 0.01, 70), ([0.1, 0.4], 0.1, 3)]
)
def test_rounding_adds_no_sliver_of_a_step(ts, dt, steps):
    calls = []
    sdeint(SDE(lambda t, y: calls.append(t) or y, lambda t, y: 1), torch.ones(1), ts, dt=dt, method="euler")
    assert len(calls) == steps


def test_long_solves_and_tiny_intervals_need_no_recursion():
    bm = sdesolve.BrownianInterval(0, 1, (4, 1), F64)
    assert_close(sdeint(BROWNIAN, torch.zeros(4, 1).double(), [0, 1], bm, "euler", 1 / 20_000)[1], bm(0, 1), 2000)
    assert sdesolve.BrownianTree(0, torch.zeros(5))(0.5, 0.5 + 2e-7).isfinite().all()
    assert sdesolve.BrownianInterval(0, 1, (40_000,))(0.5, 0.5 + 2e-7).var() == pytest.approx(2e-7, rel=0.03)


def test_large_float32_times_and_half_precision_are_solved_and_a_zero_step_is_refused():
    decay = SDE(lambda t, y: -y, lambda t, y: 0 * y)
    assert sdeint(decay, torch.ones(1), torch.tensor([1e5, 1e5 + 1]))[1] == pytest.approx(math.exp(-1), rel=1e-4)
    y = sdeint(decay, torch.ones(1, dtype=torch.bfloat16), [0, 1], method="euler")
    assert y.dtype == torch.bfloat16 and float(y[1]) == pytest.approx(math.exp(-1), rel=2**-7)
    with pytest.raises(ValueError, match="dt must be positive"):
        sdeint(decay, torch.ones(1), [0, 1], dt=0)


def test_a_float32_bound_is_inside_the_path():
    with warnings.catch_warnings(action="error"):
        for built, asked in ((14.614643, torch.tensor(14.614643)), (torch.tensor(14.614643), 14.614643)):
            tree = sdesolve.BrownianTree(0, torch.zeros(3), built)
            assert_close(tree(0, asked), tree(0, built), 1e4)


@pytest.mark.parametrize("backend", ["torch", "numba", pytest.param("triton", marks=needs_triton)])
def test_a_member_has_the_same_noise_in_any_batch_dtype_and_back_end(backend):
    options = {"ts": [0, 0.05, 0.2], "dt": 0.1, "method": "euler"}
    whole = sdeint(BROWNIAN, torch.zeros(40, 3), seed=8, backend="torch", **options)
    y0 = torch.zeros(5, 3, dtype=F64, device=device_of(backend))
    assert_close(sdeint(BROWNIAN, y0, seed=8, first_member=21, backend=backend, **options).float(), whole[:, 21:26], 4)
    assert_close(sdeint(BROWNIAN, y0, seed=[1, 8, 2, 3, 4], backend=backend, **options)[:, 1].float(), whole[:, 0], 4)
    assert torch.equal(*(sdesolve.BrownianInterval(size=(n, 3), entropy=1)(0.2, 0.3)[1] for n in (2, 50)))


def test_torch_manual_seed_repeats_an_unseeded_solve():
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(sdeint(GBM, torch.ones(2, 2), [0, 1]))
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[0], runs[2])
    assert not torch.equal(runs[2], sdeint(GBM, torch.ones(2, 2), [0, 1]))


@WAYS
def test_brownian_objects_pickle_and_a_resumed_solve_equals_an_unbroken_one(way):
    bm = sdesolve.BrownianTree(0, torch.zeros(3, 2))
    assert torch.equal(pickle.loads(pickle.dumps(bm))(0.3), bm(0.3))
    sde, options = SDE(lambda t, y: t.sin() * y, lambda t, y: 0.5 * y), {"dt": 0.01} | way
    first, state = sdeint(sde, torch.ones(3, 2), [0, 1], seed=4, extra=True, **options)
    second = sdeint(sde, first[-1], [1, 2], extra_solver_state=pickle.loads(pickle.dumps(state)), **options)
    assert torch.equal(second[-1], sdeint(sde, torch.ones(3, 2), [0, 2], seed=4, **options)[-1])


def test_later_solves_never_share_noise_with_earlier_ones():
    y0, options = torch.zeros(20_000, 1), {"dt": 0.4, "method": "euler"}
    first, state = sdeint(BROWNIAN, y0, [0, 1], seed=4, extra=True, **options)
    others = [sdeint(BROWNIAN, y0, ts, seed=4, **options) for ts in ([1, 2], [0, -1])]
    others.append(sdeint(BROWNIAN, y0, [1, 2], extra_solver_state=state, **options))
    assert (torch.stack([ys[1, :, 0] for ys in (first, *others)]).cov() - torch.eye(4)).abs().max() < 0.04
    with pytest.raises(ValueError, match="ended at t=1"):
        sdeint(BROWNIAN, y0, [3, 4], extra_solver_state=state, **options)


def rotation_errors(calculus, **options):
    turn = torch.tensor([[0, 1.0], [-1, 0]]).double()
    sde = SDE(lambda t, y: -0.5 * y * (calculus == "ito"), lambda t, y: (y @ turn)[..., None], "scalar", calculus)
    bm, y0 = sdesolve.BrownianInterval(0, 1, (500, 1), F64), torch.eye(2).double()[:1].repeat(500, 1)
    exact = torch.cat([bm(0, 1).cos(), bm(0, 1).sin()], 1)
    return [(sdeint(sde, y0, [0, 1], bm, "milstein", dt, **options)[1] - exact).norm() for dt in (2**-4, 2**-8)]


@WAYS
def test_milstein_has_order_one_to_the_exact_rotation(way):
    coarse, fine = rotation_errors("ito", **way)
    assert math.log(coarse / fine, 16) == pytest.approx(1, abs=0.1)


def test_derivative_free_stratonovich_milstein_has_order_one():
    coarse, fine = rotation_errors("stratonovich", options={"grad_free": True})
    assert math.log(coarse / fine, 16) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("traceable", [True, False])
def test_a_coupled_diagonal_g_gets_the_right_process_or_a_refusal(traceable):
    sde = SDE(lambda t, y: 0, lambda t, y: y.flip(1) if traceable else y.flip(1) * math.cos(0 * t))
    for method in ("milstein", "srk"):
        with pytest.raises(ValueError, match=r"depends on other components.*'euler'"):
            sdeint(sde, torch.zeros(2, 2), [0, 1], method=method)
    y = sdeint(sde, torch.ones(50_000, 2), [0, 1], dt=0.01, seed=0)[1]
    assert y.mean(0).tolist() == pytest.approx([1, 1], abs=0.025)
    assert y.var(0).tolist() == pytest.approx([math.e - 1] * 2, rel=0.1)


@WAYS
def test_the_adjoint_reaches_a_closed_over_encoder_and_is_exact_at_a_long_step(way):
    encoder, data = torch.nn.Linear(3, 2).double(), torch.randn(4, 3).double()
    context = encoder(data)
    sde = SDE(lambda t, y: (y * context).sin(), lambda t, y: 0.5 * y)
    gradients = [
        torch.autograd.grad(
            solver(sde, data[:, :2], [0, 1], dt=0.1, seed=0, **x)[1].sum(), encoder.weight, retain_graph=True
        )[0]
        for solver, x in ((sdesolve.sdeint_adjoint, way), (sdeint, {"backend": "torch"}))
    ]
    assert gradients[0].abs().min() > 0
    assert_close(*gradients)


def test_images_and_numpy_times_are_solved():
    y0 = torch.rand(2, 3, 4, 5)
    flat = sdeint(GBM, y0.flatten(1), [0, 0.5, 1], seed=0)
    assert_close(sdeint(GBM, y0, np.linspace(0, 1, 3), seed=0), flat.view(3, *y0.shape))


@WAYS
def test_falling_times_run_the_sde_backwards(way):
    sde, bm = (
        SDE(lambda t, y: t * y, lambda t, y: 0.5 * y, sde_type="stratonovich"),
        sdesolve.BrownianInterval(0, 2, (9, 1), F64),
    )
    ys = sdeint(sde, torch.ones(9, 1).double(), [2, 0.7003, 0], bm, dt=2**-10, **way)
    exact = [(-(4 - t * t) / 2 - 0.5 * bm(t, 2)).exp() for t in (2, 0.7003, 0)]
    torch.testing.assert_close(ys, torch.stack(exact), rtol=1e-3, atol=0)


@pytest.mark.parametrize("adaptive", [False, True])
def test_members_can_have_times_of_their_own(adaptive):
    sde = SDE(lambda t, y: t * y, lambda t, y: 0.5 * y)
    ts = torch.tensor([[0, 0.5, 0.1], [0.33, 0.6, 1.0], [1.0, 0.65, 1.5]]).double()
    y0, options = torch.ones(3, 2).double(), {"dt": 0.02, "adaptive": adaptive}
    bm = sdesolve.BrownianInterval(0, 1.5, (3, 2), F64, levy_area_approximation="space-time")
    for row, found in zip(ts, sdeint(sde, y0, ts, bm, **options), strict=True):
        for n, (start, t) in enumerate(zip(ts[0], row, strict=True)):
            exact = ((t * t - start * start) / 2 - (t - start) / 8 + 0.5 * bm(start, t)[n]).exp()
            torch.testing.assert_close(found[n], exact, rtol=3e-3, atol=0)
    together = sdeint(sde, y0, ts, seed=3, **options)
    assert_close(sdeint(sde, y0[1:], ts[:, 1:], seed=3, first_member=1, **options), together[:, 1:])
    many = sdeint(BROWNIAN, torch.zeros(30_000, 1), ts.repeat(1, 10_000), dt=0.3, adaptive=adaptive, seed=0)
    torch.testing.assert_close(many.view(3, -1, 3).var(1).double(), ts - ts[0], rtol=0.06, atol=0)


@WAYS
def test_logqp_follows_the_same_path_and_is_infinite_without_noise(way):
    sde = SDE(lambda t, y: 1 - y, lambda t, y: 0.5, h=lambda t, y: -y)
    y0, options = torch.zeros(4, 3).double(), {"ts": [0, 0.5, 2], "dt": 0.1, "method": "euler"} | way
    for noise in ({"seed": 1}, {"bm": sdesolve.BrownianInterval(0, 2, (4, 3), F64)}):
        ys, divergence = sdeint(sde, y0, logqp=True, **options, **noise)
        assert_close(ys, sdeint(sde, y0, **options, **noise))
        assert_close(divergence, torch.tensor([[3.0], [9.0]]).double().expand(2, 4))
    sde.g = lambda t, y: 0.0
    assert (sdeint(sde, y0, logqp=True, **options)[1] == math.inf).all()
    sde.h = sde.f
    assert not sdeint(sde, y0, logqp=True, **options)[1].any()


def test_the_sde_owns_its_calculus():
    sde, y0 = SDE(lambda t, y: 0, lambda t, y: y), torch.ones(100_000, 1)
    with pytest.raises(ValueError, match=r"'euler', 'milstein', 'srk'.*to_stratonovich"):
        sdeint(sde, y0, [0, 1], method="heun")
    converted = sdesolve.to_stratonovich(sde)
    assert sdesolve.explain(converted, y0, [0, 1], method="heun").tier == "trajectory"
    assert sdeint(converted, y0, [0, 1], method="heun", dt=0.01, seed=0)[1].mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("adaptive", [True, "member"])
def test_every_member_meets_the_tolerance_on_a_path_that_rejections_keep(adaptive):
    rate = torch.tensor([-0.1] * 99 + [-30.0]).double()[:, None]  # one stiff member would hide in a batch norm
    sde, y0 = SDE(lambda t, y: rate * y, lambda t, y: 0.5 * y), torch.ones(100, 1).double()
    options = {"dt": 0.25, "adaptive": adaptive, "atol": 1e-12}
    bm = sdesolve.BrownianInterval(0, 0.25, (100, 1), F64, levy_area_approximation="space-time")
    exact = ((rate - 0.125) * 0.25 + 0.5 * bm(0, 0.25)).exp()
    loose, tight = (
        (sdeint(sde, y0, [0, 0.25], bm, rtol=rtol, **options)[1] / exact - 1).abs().max() for rtol in (1e-3, 1e-5)
    )
    assert loose < 1e-2 and tight < 1e-3 and tight < loose / 5
    loose, tight = (sdeint(sde, y0, [0, 0.25], seed=1, rtol=rtol, **options)[1] for rtol in (1e-3, 1e-5))
    torch.testing.assert_close(loose, tight, rtol=1e-2, atol=0)


def test_adaptive_steps_are_the_same_on_every_tier():
    sde = SDE(lambda t, y: -30 * t * y**3, lambda t, y: 0.5 * y)
    results = [
        sdeint(sde, torch.ones(9, 2).double(), [0, 0.3, 0.3001, 1], adaptive=True, seed=0, **way)
        for way in ({"backend": "torch"}, {"tier": "step"}, {"tier": "trajectory"})
    ]
    assert_close(torch.stack(results[1:]), results[0].expand(2, -1, -1, -1))


def test_a_member_with_its_own_step_does_not_feel_the_others():
    def solve(*rates):
        sde = SDE(lambda t, y: torch.tensor(rates).double()[:, None] * y, lambda t, y: 0.5 * y)
        return sdeint(sde, torch.ones(len(rates), 2).double(), [0, 0.3], adaptive="member", seed=0)

    assert_close(solve(-1.0)[:, 0], solve(-1.0, -40.0)[:, 0])


@pytest.mark.parametrize("adaptive", [True, "member"])
def test_adaptive_gradients_are_the_same_by_backpropagation_and_by_the_adjoint(adaptive):
    rate = torch.tensor(-1.0, dtype=F64, requires_grad=True)
    sde, y0 = SDE(lambda t, y: rate * y, lambda t, y: 0.5 * y), torch.ones(3, 1).double()
    assert_like_torch(sde, y0, [0, 0.2, 0.5], [rate], solver=sdesolve.sdeint_adjoint, method="srk", adaptive=adaptive)
    y = sdeint(sde, y0, [0, 0.5], adaptive=adaptive)[1].sum()
    assert torch.autograd.grad(y, rate)[0] == pytest.approx(0.5 * y.item(), rel=2e-3)


def test_a_mistyped_keyword_is_an_error_and_a_blow_up_says_who_and_when():
    y0, ts, sde = torch.tensor([0.1, 0.1, 2.0, 0.1]), [0, 0.25, 1, 2], SDE(lambda t, y: y * y, lambda t, y: 0)
    for solver in (sdeint, sdesolve.sdeint_adjoint, sdesolve.trajectory, sdesolve.explain):
        with pytest.raises(TypeError, match="metod"):
            solver(sde, y0, ts, metod="euler")
    with pytest.warns(RuntimeWarning, match=r"1 of 4 members \(2\), first seen at output 2, t=1\b"):
        assert sdeint(sde, y0, ts)[:, [0, 1, 3]].isfinite().all()
    with pytest.raises(FloatingPointError, match=r"members \(12\)"):
        sdeint(sde, y0, ts, on_nonfinite="raise", first_member=10, save=lambda t, y: y[0])
