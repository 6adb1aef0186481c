"""The derivatives that the solver and matching share."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sdesolve
from sdesolve.equations.derivatives import along, jacobian_diagonal

T = torch.tensor(0.3, dtype=torch.float64)


def mixing_g(w):
    return lambda t, y: torch.sin(t + nn.functional.layer_norm(y @ w, (3,)) * w[0])


def dense(derivative, w, y):
    """The same derivative from each member's full Jacobian, with LayerNorm written out."""

    def g(y):
        hidden = y @ w
        return torch.sin(T + (hidden - hidden.mean()) / (hidden.var(correction=0) + 1e-5).sqrt() * w[0])

    jacobians = torch.vmap(torch.func.jacfwd(g))(y)
    if derivative == "diagonal":
        return jacobians.diagonal(dim1=1, dim2=2)
    return (jacobians @ torch.vmap(g)(y)[..., None])[..., 0]


def ours(derivative, w, y):
    g = mixing_g(w)
    return jacobian_diagonal(g, T, y) if derivative == "diagonal" else along(g, T, y, g(T, y))


def backward(function, w):
    w = w.clone().requires_grad_()
    return torch.autograd.grad(function(w).sum(), w)


TRANSFORMS = {
    "plain": lambda function, w: function(w),
    "backward": backward,
    "grad": lambda function, w: torch.func.grad(lambda w: function(w).sum())(w),
    "jvp": lambda function, w: torch.func.jvp(function, (w,), (w.cos(),)),
    "jacrev": lambda function, w: torch.func.jacrev(function)(w),
    "vmap": lambda function, w: torch.vmap(function)(torch.stack([w, w.cos()])),
    "backward of vmap": lambda function, w: backward(torch.vmap(function), w[None]),
}


@pytest.mark.parametrize("derivative", ["along", "diagonal"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_derivative_is_right_under_every_transform(transform, derivative):
    w, y = torch.randn(3, 3), torch.randn(4, 3)
    found = TRANSFORMS[transform](lambda w: ours(derivative, w, y), w)
    assert_close(found, TRANSFORMS[transform](lambda w: dense(derivative, w, y), w))


@pytest.mark.parametrize("derivative", ["along", "diagonal"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_derivative_is_right_in_every_mode_and_asks_for_no_gradient_in_vain(mode, derivative):
    w, y = torch.randn(3, 3), torch.randn(4, 3)
    with mode():
        found = ours(derivative, w + 0, y + 0)  # in inference mode, tensors that autograd cannot save
    assert_close(found, dense(derivative, w, y))
    assert not found.requires_grad


def test_a_surrounding_checkpoint_runs_once_forward_and_once_backward():
    w, y, calls = torch.randn(3, 3), torch.randn(4, 3), []

    def counted(w):
        calls.append(None)
        return ours("along", w, y)

    found = backward(lambda w: checkpoint(counted, w, use_reentrant=False), w)
    assert_close(found, backward(lambda w: dense("along", w, y), w))
    assert len(calls) == 2


@pytest.mark.parametrize("method", ["milstein", "heun"])
@pytest.mark.parametrize("norm", ["layer", "instance"])
def test_a_solve_through_a_normalised_g_has_the_gradient_of_finite_differences(norm, method):
    layer = nn.LayerNorm(8) if norm == "layer" else nn.InstanceNorm1d(1, affine=True)
    net = nn.Sequential(nn.Linear(2, 8), nn.Unflatten(1, (1, 8)), layer, nn.Flatten(), nn.Linear(8, 2))
    sde = sdesolve.SDE(lambda t, y: -y, lambda t, y: net(y)[..., None], "scalar")
    sde = sdesolve.to_stratonovich(sde) if method == "heun" else sde
    y0, weight, direction = torch.randn(4, 2), net[0].weight, torch.randn(8, 2)

    def solved():
        return sdesolve.sdeint(sde, y0, [0.0, 0.5], dt=0.125, method=method, seed=0, backend="torch")[-1].sum()

    slope = (torch.autograd.grad(solved(), weight)[0] * direction).sum()
    with torch.no_grad():
        weight += 1e-6 * direction
        above = solved()
        weight -= 2e-6 * direction
        assert_close(slope, (above - solved()) / 2e-6, rtol=1e-6, atol=1e-7)
