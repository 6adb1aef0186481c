"""What fuses gives torch's result, what cannot says why, and no trace is ever stale."""

import random

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import distributions, nn
from torch.nn import functional as F

import sdesolve
from sdekernels.ir.evaluate import evaluator
from sdekernels.runtime import backends
from sdesolve.tracing.graphs import graphs_of
from sdesolve.tracing.symbols import Unfusable
from sdesolve.tracing.trace import snapshot_for_trial, trace
from sdesolve.tracing.translate import pack
from tests.support import BACKENDS, assert_close, assert_like_torch, device_of, needs_torchscript


def assigned(t, y, p):
    out = torch.zeros_like(y)
    out[:, 0], out[:, 1:] = y[:, -1] * t, y[:, :-1] * p.v[1:]
    other = torch.empty(y.shape, dtype=y.dtype, device=y.device)
    other[..., :2], other[..., 2:] = 3, y[:, 2:]
    out += other
    return out.mul_(2)


def through_views(t, y, p):
    out, table = y.clone(), torch.zeros(y.shape, dtype=y.dtype, device=y.device)
    first, rest = out[:, 0], out[:, 1:]
    first.mul_(3)
    out[:, :2] += p.v[:2]
    table[:, 1:] += rest
    return out + table + first[:, None]


def masked(t, y, p):
    out, negative = y.clone(), y < 0
    out[negative] = 0.25
    out[~negative] = p.v[0] * y[~negative].sqrt()
    out[y > 1] *= -0.5
    out[y[:, 0] > 0, 1] = t
    out[y[:, 1] > 0] += p.v
    return out


def looked_up(t, y, p):
    knots = p.v.detach().cumsum(0) - 2
    j = torch.searchsorted(knots, y.contiguous()).clamp(1, len(knots) - 1)
    i = (y[:, 0].tanh() * len(knots)).long()
    return (y - knots[j - 1]).tanh() * p.v[j] + p.w[i] + p.w[i[:, None], j] + p.w[:, i].T


def chosen(t, y, p):
    members, best = torch.arange(len(y), device=y.device), y.argmax(1, keepdim=True)
    k = torch.bucketize(y.contiguous(), p.v.detach().sort().values[1:], right=True)
    own = y.gather(1, best) + p.own.gather(1, k) + y[members, y.min(1).indices][:, None]
    return own + F.embedding(best[:, 0], p.w) + p.w.index_select(0, (best[:, 0] * 7 + 1) % len(p.w))


def energy(y, p):
    return (F.softplus(y @ p.w + p.v) * y.roll(1, -1).sin()).sum(-1)


def by_autograd(t, y, p):
    with torch.enable_grad():
        weights = y.detach().cos()
        x = y if y.requires_grad else y.detach().requires_grad_()
        (force,) = torch.autograd.grad(0.5 * energy(x, p).sum() - (x * weights).mean(), x, create_graph=True)
        z = y[:, :2].detach().requires_grad_(True)
        (fixed,) = torch.autograd.grad(z.sin() * p.v[:2], z, y[:, 1:3])
    with torch.no_grad():
        scale = y.cos().contiguous()
    return (force * scale + fixed[:, 1:]).tanh()


def by_func(t, y, p):
    each = torch.func.vmap(torch.func.grad(lambda x, own: energy(x * own, p) * t))(y, p.own)
    return (each + torch.func.grad(lambda x: (energy(x, p) * y[:, 0]).sum())(y)).tanh()


def cells(t, y, p):
    three, four = p.w.repeat(3, 1), p.w.repeat(4, 1)
    h = torch.gru_cell(p.own, y, three, three.cos() / 4, p.v.repeat(3), p.v.repeat(3))
    h, c = torch.lstm_cell(y, (h, p.own), four.sin(), four)
    return h + c + torch.rnn_tanh_cell(y, h, p.w, p.w.T)


def densities(t, y, p):
    normal = distributions.Normal(y.sin(), F.softplus(y) + 0.5)
    mixture = distributions.MixtureSameFamily(
        distributions.Categorical(logits=p.v),
        distributions.MultivariateNormal(p.w, scale_tril=p.w.tril(-1) + p.v.diag()),
    )
    return (normal.log_prob(p.own) / 4 + mixture.log_prob(y)[:, None] / len(p.v) / 4).atan()


def pairs(y):
    return y.unsqueeze(2) * y.unsqueeze(1).cos()


# Each maps (members, d) to the same, and keeps moderate values moderate. p.v is (d,), p.w is (d, d), p.own is like y.
OPERATIONS = {
    "arithmetic": lambda t, y, p: (2 - y) * p.v / (3 + y * y) + torch.add(y, p.own, alpha=0.5) - 1 / (2 + y.abs()),
    "powers": lambda t, y, p: (y**3 + (1 + y * y) ** -0.5 + (y.square() + 1) ** 0.7 + 1.5**y + y.cosh() ** p.v).tanh(),
    "logarithms": lambda t, y, p: (
        (-y * y).exp() + (1 + y.abs()).log() + y.square().log1p().add(1).sqrt() + y.sin().expm1()
    ),
    "trigonometry": lambda t, y, p: (
        y.sin() * t.cos() + y.tanh().tan() + y.atan() + (y.cos() / 2).asin() + torch.atan2(y, p.v)
    ),
    "hyperbolic": lambda t, y, p: y.sin().sinh() + y.asinh() + (y.tanh() / 2).atanh() + (2 + y * y).acosh() + y.erf(),
    "clamps": lambda t, y, p: (
        y.clamp(-0.5, 0.7) + y.clamp(min=p.v) + y.clamp_max(0) + torch.min(y, p.own) + y.maximum(-y)
    ),
    "where": lambda t, y, p: torch.where((y > 0) & ~(y >= p.v), y, -0.5) + y.where(y < t, p.own) * (y != 9).to(y.dtype),
    "masks": lambda t, y, p: (
        y.masked_fill(p.v > 0.8, 2) * y.sign() + (y > 0).any(1, keepdim=True) + y.detach() * y.sin()
    ),
    "activations": lambda t, y, p: (
        F.gelu(y) - F.silu(y) + F.softplus(y, 2) - F.elu(y) + F.leaky_relu(y, 0.2) - F.mish(y)
    ),
    "more activations": lambda t, y, p: (
        F.relu(y) + F.selu(y) - F.gelu(y, approximate="tanh") + F.logsigmoid(y) + F.hardtanh(y)
    ),
    "indexing": lambda t, y, p: (
        y[:, [2, 0, 0, *range(3, y.shape[1])]] * y[..., -1:] - y[:, None, :][:, 0].flip(1).roll(2, 1)
    ),
    "split": lambda t, y, p: (
        torch.cat(y.split([1, y.shape[1] - 1], 1)[::-1], -1) * torch.stack(y.unbind(1)[::-1], dim=1)
    ),
    "reshape": lambda t, y, p: (
        pairs(y).mT.reshape(len(y), -1)[:, 1 : 1 + y.size(1)] + y.T.sin().t() + F.pad(y, (1, -1))
    ),
    "rows of members": lambda t, y, p: (
        (y.reshape(-1, 1) * p.own.view(-1, 1) + y.repeat_interleave(len(p.v), 0) @ p.w).sin().mean(1).view(y.shape)
    ),
    "expand": lambda t, y, p: (
        p.v.expand(len(y), -1) * y[:, :1].repeat(1, y.shape[1]) + y.view(-1, 1, y.shape[1]).squeeze(1)
    ),
    "diag_embed": lambda t, y, p: (torch.diag_embed(y) + pairs(y).tril()).mean(1) + pairs(y).diagonal(0, 1, 2).sin(),
    "assignment": assigned,
    "sums": lambda t, y, p: (
        y - y.mean(1, keepdim=True) + y.cumsum(1).sin() + y.sum(-1)[:, None].cos() + y.sin().prod(1, True)
    ),
    "norms": lambda t, y, p: (
        y / (1 + y.norm(dim=1, keepdim=True)) + F.normalize(y) + torch.linalg.vector_norm(y, 1, 1, True).cos()
    ),
    "extremes": lambda t, y, p: y.max(1, keepdim=True).values - y.amin(-1, True) + y.std(1, keepdim=True) - y,
    "softmax": lambda t, y, p: y.softmax(-1) + F.log_softmax(y, dim=1).tanh() + y.logsumexp(1, keepdim=True).sin(),
    "layer_norm": lambda t, y, p: F.layer_norm(y, y.shape[1:], p.v, p.v.exp()) + F.rms_norm(y, y.shape[1:]),
    "matmul": lambda t, y, p: F.linear(y, p.w, p.v) + y @ p.w.T.sin() + (p.w @ y.T).T + (y @ p.v).sin().unsqueeze(1),
    "layers on particles": lambda t, y, p: (
        F.linear(pairs(y), p.w, p.v).tanh() @ p.w[:, :2] @ p.w[:2, :1] * (pairs(y)[..., None] @ p.w[:1]).sin().mean(2)
    ).mean(1),
    "batched matmul": lambda t, y, p: (
        torch.bmm(pairs(y), y[..., None].sin())[..., 0].tanh() + (p.w @ y[..., None]).squeeze(-1)
    ),
    "einsum": lambda t, y, p: (
        torch.einsum("ij,bj->bi", p.w, y) + torch.einsum("...ij,...i->...j", pairs(y), p.own).sin()
    ),
    "views": through_views,
    "mask assignment": masked,
    "lookups": looked_up,
    "choices": chosen,
    "rounding": lambda t, y, p: (y * 3).round() / 3 + y % 0.7 - torch.fmod(y, p.v) + y.detach() // 2 + y.any(1, True),
    "autograd": by_autograd,
    "func": by_func,
    "cells": cells,
    "distributions": densities,
    "composites": lambda t, y, p: (
        F.cosine_similarity(y, p.own)[:, None] + F.softsign(y) + F.glu(torch.hstack([y, y.cos()])) + F.tanhshrink(y)
    ),
    "time": lambda t, y, p: torch.cat([t.expand(len(y), 1), y[:, 1:]], 1) + torch.full_like(y, t) * (t * p.v).sin(),
    "time column": lambda t, y, p: (
        torch.cat([t * y.new_ones(len(y), 1), t.repeat(len(y), 1), y], 1)[:, : y.shape[1]] * y
    ),
}


class Parameters(nn.Module):
    def __init__(self, members, d):
        super().__init__()
        self.v, self.w = nn.Parameter(torch.rand(d) + 0.3), nn.Parameter(torch.randn(d, d) / d)
        self.own = nn.Parameter(torch.randn(members, d))


def from_graph(function, t, y):
    """A function's value, computed from its traced graph."""
    recording = trace(lambda t, y: (function(t, y),), (t, y), snapshot_for_trial([function], y.device), t.clone)
    graphs, tensors, numbers = graphs_of({"f": recording}, backends.DTYPES[y.dtype], False)
    shared, own = pack(graphs.context, tensors, y)
    inputs = {
        "argument0": t[None],
        "argument1": y,
        "numbers": y.new_tensor(numbers),
        "shared": shared,
        "own": own,
    }
    return evaluator(graphs.outputs["f"])(lambda x: inputs[x.attr[0]][..., x.attr[1] : x.attr[1] + x.width])[0]


@pytest.mark.parametrize(("members", "d"), [(1, 3), (2, 4), (3, 3), (11, 11), (40, 3)])
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_traces_right_even_when_the_batch_is_as_long_as_the_state(name, members, d):
    p, t, y = Parameters(members, d).double(), torch.tensor(0.3).double(), torch.randn(members, d).double()
    assert_close(from_graph(lambda t, y: OPERATIONS[name](t, y, p), t, y), OPERATIONS[name](t, y, p))


def check_composition(backend, drift, diffusion, d, dtype=torch.float64):
    p = Parameters(6, d).to(device_of(backend), dtype)

    def composed(names):
        def function(t, y):
            for name in names:
                y = OPERATIONS[name](t, y, p).tanh() + y * 0.5
            return y

        return function

    sde, y0 = sdesolve.SDE(composed(drift), composed(diffusion)), torch.randn(6, d).to(p.v)
    assert_like_torch(sde, y0, [0.3, 0.4], list(p.parameters()), ulps=1000, backend=backend, tier="trajectory")


@pytest.mark.parametrize("group", range(7))
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_operation_has_the_right_kernel_and_gradient(backend, group):
    names = list(OPERATIONS)[group::7]
    check_composition(backend, names[:2], names[2:], 11 if group % 2 == (backend == "numba") else 3)


@settings(max_examples=8, phases=[Phase.generate])  # shrinking would compile hundreds of kernels
@given(
    *[st.lists(st.sampled_from(sorted(OPERATIONS)), min_size=1, max_size=2)] * 2,
    st.sampled_from([4, 9, 17]),
    st.sampled_from([torch.float32, torch.float64]),
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_random_sdes_match_torch_in_values_and_gradients(backend, drift, diffusion, d, dtype):
    torch.manual_seed(d)
    check_composition(backend, drift, diffusion, d, dtype)


def test_subgradients_at_kinks_and_ties_are_those_of_torch():
    def f(t, y):
        kinks = y.abs() + y.relu() + y.clamp(0, 1) + torch.maximum(y, y.flip(1)) + F.hardtanh(y) + F.elu(y)
        return kinks + y.norm(dim=1, keepdim=True) + y.amax(1, True) + y.min(1, True)[0]

    y0 = torch.tensor([[0.0, 0, 0], [1, 1, -1], [1, 0, 1]]).double()
    assert_like_torch(sdesolve.SDE(f, lambda t, y: 0.1), y0, [0, 0.05], tier="trajectory")


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, cotangent: -cotangent)


def half_the_batch(t, y):
    out = y.clone()
    out[5:] = 0
    return out


def through_a_view(t, y):
    out = y.clone()
    out.detach()[:, 0].mul_(2)
    return out


BUFFER, CALLS = torch.zeros(()), []
UNFUSABLE = [
    (lambda t, y: y - y.mean(0), "couples"),
    (lambda t, y: y / y.norm(), "couples"),
    (lambda t, y: y.roll(3, 0), "couples"),
    (lambda t, y: y.flip(0), "couples"),
    (lambda t, y: y[0] - y, "couples"),
    (lambda t, y: y.T * 1, "couples"),
    (lambda t, y: y @ y, "couples"),
    (lambda t, y: torch.eye(9) @ y, "couples"),
    (lambda t, y: y.tril(), "couples"),
    (lambda t, y: y.view(3, 27).roll(1, 1).view(9, 9), "couples"),
    (lambda t, y: y.view(-1, 1).roll(1, 0).view(9, 9), "couples"),
    (lambda t, y: y.view(27, 3)[:9].repeat(1, 3), "couples"),
    (lambda t, y: y * y.sum(), "couples"),
    (lambda t, y: torch.func.grad(lambda x: x.sum().sin())(y), "couples"),
    (lambda t, y: y if (y > 0).any() else -y, "branches"),
    (lambda t, y: y * len(y[y > 0]), "counts"),
    (lambda t, y: y * y[y > 0].mean(), "mask"),
    (lambda t, y: y * (y.long() & 1), "bitwise"),
    (half_the_batch, "couples"),
    (nn.Sequential(nn.BatchNorm1d(9)), "in place"),
    (lambda t, y: y * float(y[0, 0]), "Python value"),
    (lambda t, y: y.sort(1).values, "sort"),
    (nn.Sequential(nn.Dropout(0.5)), "random"),
    (lambda t, y: y + torch.randn(9), "random"),
    (lambda t, y: y * random.random(), "random"),
    (lambda t, y: y * torch.tensor(np.random.rand(9), dtype=y.dtype), "random"),
    (lambda t, y: y * torch.from_numpy(np.random.rand(9).astype("f")), "random"),
    (lambda t, y: y * torch.from_numpy(np.ones(9, "f")), "out of the tracer's sight"),
    (lambda t, y: torch.from_numpy(np.sin(y.detach().numpy())), "NumPy"),
    (lambda t, y: y * BUFFER.add_(0), "in place"),
    (lambda t, y: CALLS.append(1) or y, "CALLS"),
    (through_a_view, "detach"),
    (lambda t, y: Reversed.apply(y), "autograd.Function"),
    (lambda t, y: y.double().sin(), "dtype"),
]


@pytest.mark.parametrize(("f", "reason"), UNFUSABLE)
def test_what_cannot_fuse_exactly_takes_the_next_tier_and_says_why(f, reason):
    sde = sdesolve.SDE((lambda t, y: f(y)) if isinstance(f, nn.Module) else f, lambda t, y: 0.1)
    y0, results = torch.randn(9, 9), []
    how = sdesolve.explain(sde, y0, [0, 0.1], method="euler")
    assert how.tier == "step" and reason in how.reason
    for backend in ("auto", "torch"):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        results.append(sdesolve.sdeint(sde, y0, [0, 0.1], method="euler", backend=backend))
    assert_close(*results)


@needs_torchscript
@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_not_mistaken_for_a_constant():
    net = torch.jit.trace(nn.Linear(3, 3), torch.ones(4, 3))
    assert_like_torch(sdesolve.SDE(lambda t, y: net(y), lambda t, y: 0.1), torch.rand(4, 3), [0, 0.1], dt=1e-3)


def test_a_compiled_network_gives_the_right_result():
    net = torch.compile(nn.Linear(3, 3), backend="eager")
    sde = sdesolve.SDE(lambda t, y: net(y), lambda t, y: 0.1)
    assert_like_torch(sde, torch.rand(4, 3), [0, 0.1], list(net.parameters()), dt=1e-3)


def test_an_expanded_leaf_gets_a_gradient_for_each_member():
    rate = torch.tensor([0.5]).expand(4, 1).requires_grad_()
    sde = sdesolve.SDE(lambda t, y: rate[:, :1] * y, lambda t, y: 0.1)
    assert_like_torch(sde, torch.rand(4, 3), [0, 0.1], [rate], tier="trajectory")


def test_a_refused_recording_leaves_nothing_changed():
    norm, y = nn.BatchNorm1d(2), torch.randn(5, 2)
    with pytest.raises(Unfusable):
        from_graph(lambda t, y: norm(y), torch.zeros(()), y)
    assert norm.num_batches_tracked == 0 and not norm.running_mean.any()


GAIN = 1.0


def test_changes_take_effect_on_the_next_call_and_numbers_do_not_recompile():
    global GAIN
    offset = 0.0

    class Changing(sdesolve.SDEIto):
        def __init__(self):
            super().__init__("diagonal")
            self.weight, self.count, self.array, self.flip = nn.Parameter(torch.ones(2)), 1, np.ones(2, "f"), False

        def f(self, t, y):
            y = y.flip(1) if self.flip else y
            return GAIN * self.count * self.weight * y * torch.from_numpy(self.array) + offset

        def g(self, t, y):
            return 0.1

    sde, y0, seen = Changing(), torch.rand(20, 2), []

    def check(y0=y0, dt=0.05):
        assert_like_torch(sde, y0, [0, 0.1], [sde.weight], tier="trajectory", dt=dt)
        seen.append(len(backends._by_digest))

    check()
    GAIN = -2.5
    check()
    offset = 3.0
    check()
    sde.count = 7
    check()
    sde.array[0] = 4
    sde.weight.data.mul_(0.5)
    check()
    sde.weight = nn.Parameter(torch.rand(2))
    check(torch.rand(33, 2), 0.02)
    assert len(set(seen)) == 1
    sde.flip = True
    check()
