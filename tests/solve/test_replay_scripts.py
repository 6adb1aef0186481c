"""Solves that replay a script have the values and gradients of plain torch, on a card and on its stand-in."""

import functools
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import sdesolve
from sdesolve.tiers.cuda_graph import player
from sdesolve.tiers.cuda_graph.capture import Unreplayable
from sdesolve.tiers.cuda_graph.rehearsal import rehearse
from tests.support import assert_close

SOLVERS = [sdesolve.sdeint, sdesolve.sdeint_adjoint]
TS = [0, 0.01, 0.02, 0.3, 0.5, 0.97]


class Latent(nn.Module):
    """The context is looked up by time, and comes from an encoder that shares a layer with the drift."""

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, device):
        super().__init__()
        self.shared, self.out, self.prior, self.unused = (nn.Linear(n, 3) for n in (3, 6, 3, 1))
        self.scale = nn.Parameter(torch.rand(3))
        self.register_buffer("knots", torch.linspace(0, 1, 5))
        self.gain = 1.0
        self.to(device, torch.float64)

    def f(self, t, y):
        i = min(torch.searchsorted(self.knots, t, right=True), len(self.knots) - 1)
        return self.gain * self.out(torch.cat([self.shared(y).tanh(), self.context[i]], 1))

    def g(self, t, y):
        return 0.2 + self.scale * y.sigmoid()

    def h(self, t, y):
        return self.prior(y)

    def loss(self, seed=0, solver=sdesolve.sdeint, ts=TS, **options):
        data = torch.randn(5, 4, 3, generator=torch.Generator().manual_seed(seed)).to(self.knots)
        self.context = self.shared(data).sin()
        options = {"dt": 1 / 16, "method": "euler", "logqp": True} | options
        ys, divergence = solver(self, self.context[0], ts, seed=seed, **options)
        return ys.cos().sum() + divergence.sum()

    def gradients(self, loss, **options):
        return torch.autograd.grad(loss, list(self.parameters()), materialize_grads=True, **options)


def assert_as_plain(run, ulps=500):
    """`run(**options)` gives tensors."""
    for found, expected in zip(run(), run(backend="torch"), strict=True):
        assert_close(found, expected, ulps)


def trained(model, **options):
    loss = model.loss(**options)
    return loss, *model.gradients(loss)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_training_loop_captures_once_and_sees_each_new_context_weight_and_seed(card, caplog, solver):
    model = Latent(card.device)
    for seed in range(3):
        card.replays = 0
        assert_as_plain(lambda seed=seed, **options: trained(model, seed=seed, solver=solver, **options))
        for parameter in model.parameters():
            parameter.data.mul_(0.9)
    assert card.captures == 2 and card.replays == 19 * (2 if solver is sdesolve.sdeint else 3), caplog.text


@pytest.mark.parametrize("solver", SOLVERS)
def test_activations_that_would_fill_the_card_are_computed_again_to_the_same_gradient(card, monkeypatch, solver):
    model = Latent(card.device)
    saving = trained(model, solver=solver)
    monkeypatch.setattr("sdesolve.tiers.cuda_graph.scripted._SAVED_SHARE", 0)
    assert all(map(torch.equal, trained(model, solver=solver), saving)) and card.captures == 4
    much, little = (player.bytes_of(script.saved()) for script in player._players)
    assert little == 8 * (4 + 16 + 16) < much / 3  # the clock, the noise and the state


def test_a_seed_gives_the_same_bits_before_and_after_the_capture(card, monkeypatch):
    monkeypatch.setattr(player, "_CAPTURE_AFTER", 30)
    model = Latent(card.device)
    before = trained(model)
    assert not card.captures
    trained(model)
    assert all(map(torch.equal, before, trained(model))) and card.captures == 2


@pytest.mark.parametrize("solver", SOLVERS)
def test_several_solves_share_a_graph_before_one_backward_pass_which_can_be_repeated(card, solver):
    model = Latent(card.device)

    def run(**options):
        loss = model.loss(1, solver, **options) * model.loss(2, solver, **options)
        first = model.gradients(loss, retain_graph=True)
        model.loss(3, solver, **options).backward()
        second = model.gradients(loss)
        with pytest.raises(RuntimeError, match="a second time"):
            model.gradients(loss)
        return *first, *second

    assert_as_plain(run)
    assert card.captures == 2


@pytest.mark.parametrize("solver", SOLVERS)
def test_higher_derivatives_come_from_the_sde_as_it_was_in_the_solve(card, solver):
    model = Latent(card.device)

    def run(**options):
        model.gain = 1.0
        loss = model.loss(1, solver, **options)
        model.gain = 2.0
        loss = loss + model.loss(2, solver, **options)
        first = model.gradients(loss, create_graph=True)
        return *first, *model.gradients(sum(x.square().sum() for x in first))

    assert_as_plain(run)
    assert card.replays


def test_a_higher_derivative_refuses_weights_that_have_changed(card):
    model = Latent(card.device)
    loss = model.loss()
    model.out.weight.data.add_(1e-6)
    with pytest.raises(RuntimeError, match="has changed since the solve"):
        model.gradients(loss, create_graph=True)


def test_the_gradient_is_that_of_the_solve_whatever_is_overwritten_after_it(card):
    weight, label = torch.ones(3, device=card.device, requires_grad=True), torch.ones(3, device=card.device)
    sde = sdesolve.SDE(lambda t, y: (weight * (y + label)).sin(), lambda t, y: 0.1)

    def run(**options):
        y0 = torch.ones(2, 3, device=card.device)
        label.fill_(1)
        ys = sdesolve.sdeint(sde, y0, TS, dt=1 / 16, seed=0, method="euler", **options)
        label.fill_(2), y0.fill_(2), ys.mul_(2)
        return torch.autograd.grad(ys.sum(), weight)

    assert_as_plain(run)
    assert card.captures == 2


def test_hooks_fire_once_and_unused_parameters_get_no_gradient(card):
    model, seen = Latent(card.device), []
    model.out.weight.register_hook(seen.append)
    model.loss().backward()
    assert len(seen) == 1 and torch.equal(seen[0], model.out.weight.grad)
    assert model.unused.weight.grad is None and card.captures == 2


def test_a_solve_replays_under_a_checkpoint_and_a_vectorised_jacobian(card):
    net = nn.Linear(3, 3, device=card.device)
    sde, y0 = sdesolve.SDE(lambda t, y: net(y).tanh(), lambda t, y: 0.1 * y), torch.ones(2, 3, device=card.device)

    def run(**options):
        def solve(y):
            return sdesolve.sdeint(sde, y, TS, dt=1 / 16, seed=0, method="euler", **options)[-1]

        gradient = torch.autograd.grad(checkpoint(solve, y0, use_reentrant=False).sum(), net.weight)
        return *gradient, torch.autograd.functional.jacobian(solve, y0, vectorize=True)

    assert_as_plain(run)
    assert card.captures == 2


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_branch_that_turns_in_the_last_step_leaves_that_step_to_torch(card, caplog, solver):
    model = Latent(card.device)
    assert_as_plain(lambda **options: trained(model, solver=solver, ts=[0, 0.3, 0.99, 1], method="srk", **options))
    assert "from t=0.9375 on" in caplog.text and card.captures == 2


def noisy(kind, sde_type, device):
    net, mix = nn.Linear(4, 3, device=device), nn.Parameter(torch.rand(3, 2, device=device))
    diffusions = {
        "diagonal": lambda t, y: mix[:, 0] * y.cos(),
        "scalar": lambda t, y: (mix[:, 0] * y.cos()).unsqueeze(-1),
        "additive": lambda t, y: (mix * t).expand(len(y), 3, 2),
        "general": lambda t, y: mix * y.cos().unsqueeze(-1),
    }

    def f(t, y):
        return net(torch.cat([t.expand(len(y), 1), y], 1)).tanh()

    return sdesolve.SDE(f, diffusions[kind], kind, sde_type), [mix, *net.parameters()]


def solved(sde, inputs, device, ts=TS, solver=sdesolve.sdeint, **options):
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    y0 = torch.rand(4, 3, device=device, requires_grad=True)
    ys = solver(sde, y0, ts, **{"dt": 1 / 16, "method": "euler", "seed": 1} | options)
    return ys, *torch.autograd.grad(ys.cos().sum(), [y0, *inputs], materialize_grads=True)


@pytest.mark.parametrize(
    ("method", "kind", "sde_type"),
    [
        ("milstein", "diagonal", "ito"),
        ("milstein", "scalar", "stratonovich"),
        ("srk", "diagonal", "ito"),
        ("shark", "additive", "ito"),
        ("heun", "general", "stratonovich"),
        ("log_ode", "general", "stratonovich"),
        ("reversible_heun", "general", "stratonovich"),
        ("reversible_heun", "additive", "stratonovich"),
    ],
)
def test_every_kind_of_scheme_replays(card, caplog, method, kind, sde_type):
    sde, inputs = noisy(kind, sde_type, card.device)
    assert_as_plain(lambda **options: solved(sde, inputs, card.device, method=method, **options))
    assert card.captures == 2, caplog.text


@pytest.mark.parametrize("feature", ["after_step", "skrock", "antithetic", "operator", "to_ito", "stop", "jumps"])
def test_other_features_replay_or_are_left_to_plain_steps(card, caplog, feature):
    sde, inputs = noisy("diagonal", "stratonovich" if feature == "to_ito" else "ito", card.device)
    sde = sdesolve.to_ito(sde) if feature == "to_ito" else sde
    sde.after_step = (lambda t, y: y.abs()) if feature == "after_step" else None
    sde.noise_operator = (lambda dW: dW.cumsum(1) * inputs[0][0, 0]) if feature == "operator" else None
    sde.jumps = sdesolve.Jumps(lambda t, y: 2.0, lambda t, y, z: 0.1 * z) if feature == "jumps" else None
    more = {"skrock": {"method": "skrock"}, "antithetic": {"antithetic": True}}.get(feature, {})
    if feature == "stop":
        more["solver"] = lambda *args, **options: sdesolve.sdeint(
            *args, stop=lambda t, y: (0.6 - t).expand(4), **options
        )[0]
    assert_as_plain(lambda **options: solved(sde, inputs, card.device, **more, **options))
    assert (card.captures > 0) == (feature not in ("stop", "jumps")), caplog.text


def test_any_times_and_noise_replay(card):
    sde, inputs = noisy("general", "stratonovich", card.device)
    bm = sdesolve.BrownianInterval(0, 2, (4, 2), device=card.device)

    @settings(max_examples=12)
    @given(
        st.lists(st.integers(1, 63), max_size=6, unique=True),
        st.sampled_from([list, reversed, np.array]),
        st.sampled_from(SOLVERS),
        st.sampled_from([{}, {"seed": [1, 2, 3, 4]}, {"seed": None, "bm": bm}, {"save": lambda t, y: t * y}]),
    )
    def check(ticks, kind, solver, more):
        ts = kind([0, *(tick / 64 for tick in sorted(ticks)), 1.01])
        ts, card.replays = list(ts) if kind is reversed else ts, 0
        assert_as_plain(
            lambda **options: solved(sde, inputs, card.device, ts, solver, method="heun", **more, **options)
        )
        assert card.replays > 25

    check()


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, cotangent: -cotangent)


def drifts(device):
    """Each with the reason why it has no graph, or None."""
    w, table = nn.Parameter(torch.rand(3, device=device)), nn.Parameter(torch.rand(2, 5, 3, device=device))
    net, cell, norm = (
        nn.Linear(3, 3, device=device),
        nn.GRUCell(3, 3, device=device),
        nn.InstanceNorm1d(4, device=device),
    )
    count, mean, variance = (torch.ones(n, device=device) for n in (1, 3, 3))
    state, power = {"calls": 0}, functools.cache(lambda n: w**n)
    power(1)

    def force(t, y):
        return torch.autograd.grad(net(y).cos().sum(), y, create_graph=True)[0]

    def halved(t, y):
        with torch.autocast(device, torch.bfloat16):
            return net(y)

    def written(t, y):
        out = torch.zeros_like(y)
        out[:, 1:] = y[:, :2] * w[0]
        out[:, 0] += t
        out[0] = 1.0
        return out.relu_()

    def counting(t, y):
        state["calls"] += 1
        return y * state["calls"] / 20

    def hooked(t, y):
        z = y * w
        z.register_hook(lambda gradient: 2 * gradient)
        return z

    def through_a_lookup(t, y):
        out = y * w
        out[(3 * t).long()].zero_()
        return out

    return {
        "layers": (lambda t, y: cell(y, norm(y[None])[0]), None),
        "force": (force, None),
        "func.grad": (lambda t, y: torch.func.grad(lambda x: net(x).cos().sum())(y), None),
        "autocast": (halved, None),
        "detach": (lambda t, y: y.detach() * w - w.detach() * y, None),
        "written": (written, None),
        "complex": (lambda t, y: torch.fft.irfft(torch.fft.rfft(y * w).conj() * torch.fft.rfft(y), 3), None),
        "lookup": (lambda t, y: y * table[..., (4 * t).long() - 5, :][(t > 0.5).long(), None], None),
        "lists": (lambda t, y: y * y.new_tensor([1, 2, float("-0")]) * w, None),
        "filled": (lambda t, y: torch.full_like(y, fill_value=t) * w + torch.full((4, 1), t, device=device), None),
        "checked": (lambda t, y: torch.distributions.Normal(w, 1.0).log_prob(y), None),
        "branch": (lambda t, y: y * w if t < 0.5 else -y, "from t=0.5 on"),
        "branch on y": (lambda t, y: y.abs() if y.max() < 1.3 else -y * w, "reads another value"),
        "branch and index": (lambda t, y: y * table[0, (8 * t).long()[None]] if t < 0.5 else y, "in range"),
        "float(t)": (lambda t, y: y * float(t), "changes from step to step"),
        "list of t": (lambda t, y: y * torch.tensor([t > 0.5], device=device), "on the host"),
        "tolist": (lambda t, y: y * (t > 0.5).tolist(), "on the host"),
        "kernel": (lambda t, y: y * bool(y.data_ptr()), "memory"),
        "mask": (lambda t, y: y * y[y > 0].mean(), "on the host"),
        "dropout": (lambda t, y: F.dropout(y * w), "random"),
        "random": (lambda t, y: -y if random.random() < 0.1 else y, "random"),
        "counter": (counting, "changes 'calls'"),
        "cache": (lambda t, y: y * power(2), "fills a cache"),
        "in place": (lambda t, y: y + count.add_(0.01), "writes to"),
        "running mean": (lambda t, y: mean + F.batch_norm(y, mean, variance, training=True), "writes to"),
        "write to a lookup": (through_a_lookup, "writes to"),
        "hook": (hooked, "hooks"),
        "Function": (lambda t, y: y * Reversed.apply(w), "runs Python"),
        "compiled": (torch.compile(lambda t, y: y * w, backend="eager"), "torch.compile"),
    }, [w, table, *net.parameters(), *cell.parameters()]


@pytest.mark.parametrize("name", drifts("cpu")[0])
def test_a_drift_replays_or_says_why_not(card, caplog, name):
    def run(**options):
        torch.manual_seed(0)
        table, inputs = drifts(card.device)
        return solved(sdesolve.SDE(table[name][0], lambda t, y: 0.1), inputs, card.device, **options)

    assert_as_plain(run, 1e5 if name == "autocast" else 500)
    if reason := drifts("cpu")[0][name][1]:
        assert reason in caplog.text
    else:
        assert card.captures == 2 and not caplog.text


def test_a_number_on_the_host_is_part_of_a_script_and_other_data_there_are_refused():
    """The meta device plays the card, since for the stand-in the host is the card."""

    def script(x):
        return rehearse(lambda y: (y * x.exp().to(y.device if x.dim() else "cpu"),), [], [y], True).script

    y = torch.ones(2, device="meta")
    assert script(torch.tensor(1.0)) == script(torch.tensor(1.0)) != script(torch.tensor(2.0))
    with pytest.raises(Unreplayable, match="to or from the host"):
        script(torch.ones(2))
    with pytest.raises(Unreplayable, match="on another device"):
        script(torch.tensor(1.0, requires_grad=True))


@pytest.mark.parametrize("method", ["forward", "backward"])
def test_a_script_that_disagrees_with_torch_is_not_used(card, caplog, monkeypatch, method):
    right = getattr(player.Player, method)

    def wrong(*arguments):
        results = right(*arguments)
        (results[0][0][1:] if method == "forward" else results[-1]).mul_(1.1)
        return results

    monkeypatch.setattr(player.Player, method, wrong)
    model = Latent(card.device)
    assert_as_plain(lambda **options: trained(model, **options))
    assert "its script gave another" in caplog.text


@pytest.mark.parametrize("fault", ["capturing it raised", "its graph gave another result"])
def test_a_script_runs_without_a_graph_that_fails(card, caplog, monkeypatch, fault):
    right = player.capture

    def wrong(function, device):
        if "raised" in fault:
            return right(lambda: torch.cuda.synchronize(), device)
        return right(lambda: tuple(2 * x for x in function()), device)

    monkeypatch.setattr(player, "capture", wrong)
    model = Latent(card.device)
    assert_as_plain(lambda **options: trained(model, **options))
    assert caplog.text.count(fault) == 2 and card.replays <= 2


def sample(device, width=3, rate=1, **options):
    """New objects each time."""
    torch.manual_seed(width)
    net = nn.Linear(width, width, device=device)
    sde = sdesolve.SDE(lambda t, y: rate * net(y), lambda t, y: 0.1)
    return sdesolve.sdeint(sde, torch.ones(2, width, device=device), [0, 1], dt=1 / 8, method="euler", **options)


def test_short_solves_share_a_graph_across_objects_and_modes_but_not_across_numbers_or_precisions(card):
    for mode in (torch.inference_mode, torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(sample(card.device), sample(card.device, backend="torch"))
    assert card.captures == 1
    with torch.no_grad():
        assert_close(sample(card.device, rate=2), sample(card.device, rate=2, backend="torch"))
        assert card.captures == 2
        with torch.backends.cudnn.flags(enabled=False):
            sample(card.device)
        assert card.captures == 3


def test_kept_graphs_are_bounded_in_number_and_memory(card, monkeypatch):
    with torch.no_grad():
        for width in range(1, 12):
            sample(card.device, width)
        gc.collect()
        assert card.captures == 11 and len(card.graphs) == 8
        monkeypatch.setattr(
            player, "MOST_BYTES", 2 * max(player.bytes_of(script.storages) for script in player._players)
        )
        sample(card.device, 11)
        gc.collect()
        assert card.captures == 11 and len(card.graphs) == 2


def test_neither_graphs_nor_a_kept_loss_keep_the_users_objects_alive(card):
    model = Latent(card.device)
    loss = model.loss()
    loss.backward()
    references = [weakref.ref(x) for x in (model, model.context, model.knots, model.knots.untyped_storage())]
    weight = weakref.ref(model.out.weight.untyped_storage())
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
    del loss
    gc.collect()
    assert weight() is None and len(card.graphs) == 2
