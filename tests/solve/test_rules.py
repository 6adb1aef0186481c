"""Each rule at the edges: ties, infinities, NaN, other dtypes and spellings, and indices out of range."""

import itertools
import math
import operator

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import distributions
from torch.nn import functional as F

import sdesolve
from sdekernels import CheckFailed
from sdesolve.tracing.record import record
from sdesolve.tracing.symbols import Context, Unfusable
from sdesolve.tracing.trace import snapshot_for_trial
from sdesolve.tracing.translate import translate
from tests.solve.test_tracing import from_graph
from tests.support import BACKENDS, assert_close, assert_like_torch, device_of

FINITE = [-3, -1, -0.5, -0.0, 0, 0.5, 1, 2.5, 3, 6, 25]
ZERO = torch.zeros((), dtype=torch.float64)
KNOTS = torch.tensor([-1, 0, 0, 1, 2.5, 3], dtype=torch.float64)
UNSORTED = torch.arange(200, dtype=torch.float64).sin().mul(8).round() / 2

# Each takes three columns.
FUNCTIONS = {
    **{name: lambda a, b, c, name=name: getattr(torch, name)(a) for name in ["sign", "abs", "ceil", "round", "trunc"]},
    **{
        name: lambda a, b, c, name=name: getattr(F, name)(a)
        for name in ["relu", "relu6", "hardtanh", "leaky_relu", "elu", "selu", "softplus", "hardsigmoid", "logsigmoid"]
    },
    **{
        name: lambda a, b, c, name=name: getattr(torch, name)(a, b)
        for name in ["maximum", "minimum", "logaddexp", "clamp_min", "clamp_max", "logical_xor"]
    },
    "celu": lambda a, b, c: F.celu(a, -2) + F.celu(b, 0.5),
    "hardswish": lambda a, b, c: F.hardswish(a.clamp(min=-9)),
    "cumprod": lambda a, b, c: torch.stack([a, b, c]).cumprod(0).sum(0),
    "cdist": lambda a, b, c: torch.cdist(torch.stack([a, b], 1)[..., None], c.tanh()[:, None, None]).sum((1, 2)),
    "threshold": lambda a, b, c: F.threshold(a, 0.5, -2),
    "nan_to_num": lambda a, b, c: a.nan_to_num(2, neginf=-7).clamp(max=99),
    "clamp by tensors": lambda a, b, c: a.clamp(b, c),
    "clamp by one tensor": lambda a, b, c: a.clamp(min=b) + 2 * a.clamp(max=c),
    "clamp by numbers": lambda a, b, c: a.clamp(0, 1) + 2 * b.clamp(1, 1) + 4 * c.clamp(3, -1),
    "root of a clamp": lambda a, b, c: (a - 0.1).clamp(min=0).sqrt(),
    "remainder": lambda a, b, c: a % 1.5 + 2 * (b % -0.5) + 4 * torch.fmod(c, 2),
    "rounded division": lambda a, b, c: a.div(0.5, rounding_mode="floor") + 9 * b.div(2, rounding_mode="trunc"),
    "integers": lambda a, b, c: (a.long() // 2 + 10 * (b.int() % -3) + 100 * c.long().abs() ** 2).to(a),
    "booleans": lambda a, b, c: (a.bool() + b.bool()).float() + a * (c > 0),
    "max": lambda a, b, c: torch.stack([a, b, c]).max(0).values + 2 * torch.stack([a, b, c]).amin(0),
    "argmax": lambda a, b, c: torch.stack([a, b, c]).argmax(0) + 3 * torch.stack([a, b, c]).min(0).indices,
    "any": lambda a, b, c: torch.stack([a, b]).any(0) + 2 * torch.stack([b, c]).all(0),
    "products of truths": lambda a, b, c: (
        torch.stack([a > 0, b > 0]).prod(0) + torch.stack([a > 0, c > 0]).cumsum(0)[1]
    ),
    "logsumexp": lambda a, b, c: torch.stack([a, b, c]).logsumexp(0),
    "norms": lambda a, b, c: torch.stack([a, b]).norm(dim=0) + torch.stack([b, c]).norm(math.inf, 0),
    "searchsorted": lambda a, b, c: torch.searchsorted(KNOTS, a + 0) + 9 * torch.bucketize(b + 0, KNOTS, right=True),
    "bisection": lambda a, b, c: torch.searchsorted(UNSORTED, a + 0) - torch.bucketize(b + 0, UNSORTED, right=True),
    "own boundaries": lambda a, b, c: torch.searchsorted(KNOTS + c.nan_to_num(0, 0, 0)[:, None], a[:, None] + 0)[:, 0],
    "cross": lambda a, b, c: torch.linalg.cross(torch.stack([a, b, c], 1), KNOTS[None, 3:])[:, 1],
    "batch_norm": lambda a, b, c: F.batch_norm(torch.stack([a, b], 1), KNOTS[:2], KNOTS[3:5], KNOTS[4:])[:, 1],
    "solve": lambda a, b, c: torch.linalg.solve_triangular(
        KNOTS[3:] + KNOTS[3:, None], torch.stack([a, b, c]), upper=True
    ).sum(0),
}


def both(name, values):
    y = torch.tensor(list(itertools.product(values, repeat=3)), dtype=torch.float64, requires_grad=True)

    def function(t, y):
        return FUNCTIONS[name](*y.unbind(1))[:, None].double().expand(-1, 3)

    return y, from_graph(function, ZERO, y), function(ZERO, y)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_at_ties_and_kinks_are_those_of_torch(name):
    y, found, expected = both(name, FINITE)
    assert_close(found, expected)
    if expected.requires_grad:
        gradients = (torch.autograd.grad(x.sum() + 0 * y.sum(), y)[0] for x in (found, expected))
        torch.testing.assert_close(*gradients, equal_nan=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_infinities_and_nan_come_out_as_in_torch_or_fail_a_check(name):
    if name in ("remainder", "rounded division", "integers"):
        with pytest.raises(CheckFailed):
            both(name, [1, math.inf])
    else:
        torch.testing.assert_close(*both(name, [-math.inf, -1, 0, 2, math.inf, math.nan])[1:], equal_nan=True)


def test_clamp_follows_a_torch_that_shares_the_gradient_of_a_tie_as_2_14_does(monkeypatch):
    monkeypatch.setattr(torch, "clamp", lambda x, min, max: x.maximum(min).minimum(max))
    y = torch.tensor(list(itertools.product([0.0, 1, 2], repeat=3)), dtype=torch.float64, requires_grad=True)
    found = from_graph(lambda t, y: y[:, :1].clamp(y[:, 1:2], y[:, 2:]) * 1, ZERO, y)[:, 0]
    assert_close(*(torch.autograd.grad(x.sum(), y)[0] for x in (found, torch.clamp(*y.unbind(1)))))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "f",
    [
        lambda y: torch.addcdiv(y, 2, y, y + 9),
        lambda y: torch.addmm(y, y, KNOTS[:3].diag(), alpha=2),
        lambda y: torch.linalg.diagonal(y[:, :, None] * y[:, None] ** 2),
        lambda y: torch.linalg.norm(y[:, :, None] - y[:, None] ** 2, 2, (1, 2))[:, None] * y,
        lambda y: 2 ** y.long().abs() * y,
        lambda y: y.half().double(),
        lambda y: operator.ilshift(y.long(), 2) * y,
        lambda y: distributions.Normal(torch.ones(y.shape).double(), y.exp()).log_prob(y),
        lambda y: F.hardswish(y * 1, inplace=True),
        lambda y: F.bilinear(y, y, KNOTS[:3].diag().expand(3, 3, 3)),
        lambda y: torch.func.vmap(torch.func.grad(lambda x: x.sin().prod()), 1, 1)(y.T * 1).T,
        lambda y: torch.func.vmap(lambda x: x * y.sum(0))(y),
        lambda y: torch.func.vmap(lambda x: (x * y).sum(0))(y),
        lambda y: torch.func.vmap(lambda x: x.cumsum(0), 1, 1)(y),
        lambda y: torch.func.vmap(torch.func.jacrev(lambda x: x.sin() * x.sum()))(y).sum(1),
        lambda y: torch.func.vjp(lambda x: x.sin().cumsum(1), y)[1](y)[0],
        lambda y: torch.func.grad(lambda x: torch.func.grad(lambda z: z.sin().prod(1).sum())(x).square().sum())(y),
        lambda y: torch.autograd.functional.vjp(lambda x: x.sin().cumsum(1), y, y)[1],
        lambda y: y.to(torch.uint8) * y,
        lambda y: F.embedding((y > 0).long(), KNOTS[:, None], padding_idx=0)[..., 0],
        lambda y: y.var(1, correction=0.5, keepdim=True) * y,
        lambda y: torch.ops.aten.elu(y, 1, 2, 3),
        lambda y: y.clone().index_put_((torch.arange(len(y)), y.argmax(1)), ZERO, accumulate=True),
    ],
)
@pytest.mark.parametrize("members", [1, 3, 5])
def test_other_spellings_are_right_or_refused(f, members):
    y = 3 * torch.randn(members, 3, dtype=torch.float64)
    try:
        found = from_graph(lambda t, y: f(y), ZERO, y)
    except Unfusable as refusal:
        assert "recording it raised" not in str(refusal)
    else:
        assert_close(found, f(y))


def rising(f, backend):
    """y passes 1, 2, 3 and so on, while a second component sums f(y)."""
    sde = sdesolve.SDE(lambda t, y: torch.stack([torch.ones_like(y[:, 0]), f(y[:, 0])], 1), lambda t, y: 0)
    y0 = torch.tensor([[0.6, 0]] * 36 + [[0.9, 0]], device=device_of(backend))
    return sde, y0, {"method": "euler", "dt": 0.25, "backend": backend, "tier": "trajectory"}


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_index_out_of_range_raises_as_in_torch_however_far_it_is(backend):
    table = torch.rand(4, device=device_of(backend), requires_grad=True)
    for scale in (1, 1e6):
        sde, y0, options = rising(
            lambda x, scale=scale: table[-x.long() * torch.where(x > 4, scale, 1).long()], backend
        )
        assert_like_torch(sde, y0, [0, 3], [table], **options)
        if not y0.is_cuda:  # where torch's own error ends the process
            with pytest.raises(IndexError, match="out of bounds"):
                sdesolve.sdeint(sde, y0, [0, 4.5], **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_distribution_raises_its_own_error_on_the_step_where_its_argument_turns_bad(backend):
    sde, y0, options = rising(lambda x: distributions.Normal(x, 3 - x, validate_args=True).log_prob(x * 0), backend)
    assert_like_torch(sde, y0, [0, 2], **options)
    with pytest.raises(ValueError, match="Expected parameter scale"):
        sdesolve.sdeint(sde, y0, [0, 2.5], **options)


def test_a_branch_or_an_integer_that_the_kernel_cannot_follow_is_left_to_torch():
    for f in (lambda x: x if (x < 2).all() else -x, lambda x: ((x.long() * 5_000_001 + 1) % 2).to(x)):
        sde, y0, options = rising(f, "numba")
        assert_like_torch(sde, y0, [0, 6], **options)


def test_boundaries_out_of_order_are_left_to_torch():
    with pytest.raises(CheckFailed):
        from_graph(lambda t, y: torch.bucketize(y, UNSORTED[:9]) * y, ZERO, torch.randn(5, 3).double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tables_of_every_length_are_read_right_and_get_their_gradients(dtype):
    tables = [torch.rand(length, dtype=dtype, requires_grad=True) for length in (1, 2, 16, 17, 127, 1000)]
    sde = sdesolve.SDE(lambda t, y: sum(x[y.long() % len(x)] for x in tables) / 9, lambda t, y: 0)
    y0 = torch.arange(-1000, 1000, dtype=dtype).view(-1, 1) + 0.5
    assert_like_torch(sde, y0, [0, 0.1], tables, tier="trajectory")


def test_large_steps_fuse_in_loops_unless_the_batch_is_too_small_for_them(monkeypatch):
    net = torch.nn.Sequential(torch.nn.Linear(2, 40), torch.nn.Tanh(), torch.nn.Linear(40, 2)).double()

    def f(t, x):
        gaps = x[:, :, None] - x[:, None]
        return net((gaps * torch.exp(-gaps.square().sum(-1, keepdim=True))).mean(2))

    sde = sdesolve.SDE(f, lambda t, x: 0.1)
    assert_like_torch(sde, torch.randn(3, 50, 2).double(), [0, 0.1], list(net.parameters()), tier="trajectory")
    monkeypatch.setattr("sdekernels.cpu.kernel.register_bits", lambda: 512)  # One member leaves 15 lanes idle.
    weights = torch.randn(1000, 1000)
    wide = sdesolve.SDE(lambda t, y: y @ weights, lambda t, y: 0.1)
    assert "larger batch" in sdesolve.explain(wide, torch.ones(1, 1000), [0, 1], method="euler").reason


def test_every_obstacle_is_found_at_once():
    with pytest.raises(Unfusable, match="sort") as refusal:
        obstacles(lambda t, y: y.sort(1).values.sin() - y.mean(0) + y.lgamma())
    assert [reason.split()[0] for _, reason in refusal.value.obstacles] == ["sort", "it", "lgamma"]


def obstacles(f):
    y = torch.rand(5, 3)
    tape = record(lambda t, y: (f(t, y),), (ZERO.float(), y), snapshot_for_trial([f], y.device)).tape
    translate(Context(5, "f32", True), tape, y.shape, [True])


_ITEMS = ["int", "slice", "whole", "new", "scalar", "each", "column", "fixed"]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(_ITEMS), min_size=1, max_size=4), st.sampled_from([1, 3, 5]), st.booleans())
def test_any_mixture_of_indices_reads_what_torch_reads(kinds, members, own):
    table = torch.randn(*[members] * own, 3, 4, 3, 5, dtype=torch.float64, requires_grad=True)

    def f(t, y):
        each = y[:, 0].tanh().mul(3).long()
        items = {"int": -2, "slice": slice(1, None, 2), "whole": slice(None), "new": None, "scalar": (t - 1).long()}
        items |= {"each": each[:, None], "column": y[:, 1:].sign().long(), "fixed": torch.tensor([2, -3])}
        rows = [torch.arange(members)[:, None]] * own
        found = table[(*rows, *(items[kind] for kind in kinds), each[:, None])]
        found = found.movedim(0 if own else member_axis, 0).reshape(members, -1)
        return (found * torch.arange(found.shape[1]).cos()).sum(1, keepdim=True) * y

    assume(sum(kind != "new" for kind in kinds) < 4)
    probe = {"int": 0, "scalar": 0, "new": None, "slice": slice(None), "whole": slice(None)}
    wide = torch.zeros(7, 1, dtype=torch.long)
    index = [probe.get(kind, wide) for kind in kinds]
    member_axis = 0 if own else table[(*index, wide)].shape.index(7)
    y = torch.randn(members, 3, dtype=torch.float64)
    found, expected = from_graph(f, ZERO, y), f(ZERO, y)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(x.sum(), table)[0] for x in (found, expected)))
