"""Gradients of the loss against central differences, through the layers that PyTorch gets wrong at this depth."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.testing import assert_close

from sdesolve import matching
from sdesolve.equations.derivatives import with_rates
from tests.support import needs_torchscript

LAYERS = {
    "LayerNorm": lambda: nn.LayerNorm([2, 8]),
    "InstanceNorm": lambda: nn.InstanceNorm1d(2, affine=True),
    "InstanceNorm with running statistics": lambda: nn.InstanceNorm1d(2, track_running_stats=True),
    "GroupNorm": lambda: nn.GroupNorm(1, 2),
    "RMSNorm": lambda: nn.RMSNorm(8),
    "frozen BatchNorm": lambda: nn.BatchNorm1d(2).eval(),
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, activation="gelu", batch_first=True),
    "attention in eval mode": lambda: LAYERS["attention"]().eval(),
}


class Net(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.layer, self.last = nn.Linear(3, 16), layer, nn.Linear(16, 2)
        for parameter in layer.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)

    def forward(self, x, t):
        hidden = self.first(torch.cat([x, t.reshape(-1, 1)], 1)).reshape(-1, 2, 8)
        return torch.tanh(self.last(self.layer(hidden).flatten(1)))


def loss_with(net, place, make_sde):
    """A deterministic loss in which `net` plays the given part."""
    x, eps, t = torch.randn(3, 2), torch.randn(3, 2), torch.rand(3)
    sde, posterior = make_sde(), matching.Affine(lambda t: (x, 1.0))
    if place == "bridge":
        posterior = matching.Bridge(lambda x0, x1, a: (net(x0, a), net(x1, a).exp()), x, -x, 0.0, 2.0)
    elif place == "affine":
        posterior = matching.Affine(lambda t: (net(x, t), net(-x, t).exp()))
    elif place == "flow":
        posterior = matching.Flow(lambda eps, t: eps + 0.2 * net(eps, t))
    else:
        sde = make_sde(g=lambda t, y: 2 + net(y, t))
    return lambda: matching.loss(sde, posterior, t=t, eps=eps).sum()


def assert_gradient_matches_differences(loss, parameters, h=1e-6):
    directions = [torch.randn_like(p) for p in parameters]
    slope = sum((g * d).sum() for g, d in zip(torch.autograd.grad(loss(), parameters), directions, strict=True))
    values = []
    with torch.no_grad():
        for step in (h, -2 * h):
            for p, d in zip(parameters, directions, strict=True):
                p += step * d
            values.append(loss())
    assert_close(slope, (values[0] - values[1]) / (2 * h), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("place", ["bridge", "affine", "flow", "g"])
@pytest.mark.parametrize("layer", LAYERS)
def test_gradient_through_a_layer_matches_finite_differences(layer, place, make_sde):
    net = Net(LAYERS[layer]())
    assert_gradient_matches_differences(loss_with(net, place, make_sde), list(net.parameters()))


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_computes_and_remembers_what_it_does_outside_matching(layer):
    net, x, t = Net(LAYERS[layer]()), torch.randn(3, 2), torch.rand(3)
    twin = copy.deepcopy(net)
    (z,), _ = with_rates("net", lambda t: (net(x, t),), t)
    assert_close(z, twin(x, t))
    assert_close(net.state_dict(), twin.state_dict())


def test_gradient_reaches_coefficients_observations_and_the_noise_operator(make_sde, mixing):
    x0, x1, mean, log_scale, eps = torch.randn(5, 4, 3)
    parameters = [p.clone().requires_grad_() for p in (x0, x1, mean, log_scale)]
    sde = make_sde(g=lambda t, y: 2 + torch.sin(y), noise_operator=mixing)

    def loss():
        terms = matching.Polynomial(*(p[:, :, None] for p in parameters[2:]))
        bridge = matching.Bridge(terms, *parameters[:2], noise_operator=mixing)
        return matching.loss(sde, bridge, t=0.3, eps=eps).sum()

    assert_gradient_matches_differences(loss, [*parameters, mixing.matrix.requires_grad_()])


@pytest.mark.parametrize("columns", [2, 4])
def test_gradient_through_a_matrix_g_matches_finite_differences(columns, make_sde):
    w, eps = torch.randn(2, 2 * columns, requires_grad=True), torch.randn(3, 2)
    sde = make_sde(g=lambda t, y: torch.eye(2, columns) + 0.2 * (y @ w).sin().reshape(3, 2, -1), noise_type="general")
    posterior = matching.Affine(lambda t: (0.0, 1.0))
    assert_gradient_matches_differences(lambda: matching.loss(sde, posterior, t=0.5, eps=eps).sum(), [w])


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return 2 * grad


class Skip(nn.Module):
    def forward(self, x):
        return x + Once.apply(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("place", ["bridge", "flow", "g"])
@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: nn.BatchNorm1d(2), "batch statistics"),
        (Skip, "once-differentiable"),
        pytest.param(lambda: torch.jit.script(nn.LayerNorm(8)), "TorchScript", marks=needs_torchscript),
    ],
)
def test_a_layer_that_would_be_silently_wrong_is_refused(layer, message, place, make_sde):
    with pytest.raises(ValueError, match=message):
        loss_with(Net(layer()), place, make_sde)()


def test_a_compiled_loss_has_the_eager_gradient(make_sde):
    net, x, zeros = Net(nn.LayerNorm([2, 8])), torch.randn(3, 2), torch.zeros(1, 1, 2)
    sde = make_sde(lambda t, y: y * y.flip(1).sin(), lambda t, y: 2 + net(y, t))

    def loss():
        return matching.loss(sde, matching.Bridge(matching.Polynomial(zeros, zeros), x, -x), t=0.3, eps=x).sum()

    compiled = torch.compile(loss, backend="eager")
    assert_close(*(torch.autograd.grad(each(), net.first.weight) for each in (loss, compiled)))
