"""A user's program, which runs on torchsde or on sdesolve, and the check that both compute the same thing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch import nn

import sdesolve


@dataclass(frozen=True)
class Program:
    """`build()` makes the model and returns `run(library)`, which returns its results as a list of tensors.

    `diffrax()`, if given, returns a task that solves the same SDE there and returns the final states.
    """

    build: Callable
    target: float
    diffrax: Callable | None = None

    def load(self, device="cpu"):
        torch.manual_seed(0)
        with torch.device(device):
            return self.build()


def mlp(*widths, activation=nn.Tanh, last=None):
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1], *([last()] if last else []))


class LipSwish(nn.Module):
    def forward(self, x):
        return 0.909 * nn.functional.silu(x)


def with_gradients(loss, *modules):
    """A training step's results: the loss, and all of its gradients in one vector."""
    parameters = [parameter for module in modules for parameter in module.parameters()]
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return [loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])]


def with_options(**options):
    """sdesolve, with more arguments to every solve."""
    return SimpleNamespace(
        sdeint=partial(sdesolve.sdeint, **options), sdeint_adjoint=partial(sdesolve.sdeint_adjoint, **options)
    )


class _SeededPath:
    """The noise of sdesolve's seed 0, as a Brownian object for torchsde."""

    levy_area_approximation = "none"

    def __init__(self, ts, dt, shape):
        self.t0, self.dt, self.shape, self.dtype, self.device = float(ts[0]), dt, shape, ts.dtype, ts.device
        grid = self.t0 + dt * torch.arange(self._step(ts[-1]) + 1).to(ts)
        self.W = sdesolve.wiener_paths(grid, shape, seed=0)

    def _step(self, t):
        return round((float(t) - self.t0) / self.dt)

    def __call__(self, ta, tb, return_U=False, return_A=False):
        return self.W[self._step(tb)] - self.W[self._step(ta)]


def _noise_shape(sde, t0, y0, logqp):
    if sde.noise_type == "diagonal":
        return len(y0), y0.shape[1] + logqp
    g = sde.f_and_g(t0, y0)[1] if hasattr(sde, "f_and_g") else sde.g(t0, y0)
    return len(y0), g.shape[-1]


def _on_one_path(library, seeded):
    """A library whose solves all see the noise of seed 0. Outputs move to the grid, so none is interpolated."""

    def solve(name, sde, y0, ts, dt, **options):
        ts = ts[0] + ((ts - ts[0]) / dt).round() * dt
        if seeded:
            options["seed"] = 0
        else:
            options["bm"] = _SeededPath(ts, dt, _noise_shape(sde, ts[0], y0, options.get("logqp", False)))
        return getattr(library, name)(sde, y0, ts, dt=dt, **options)

    return SimpleNamespace(sdeint=partial(solve, "sdeint"), sdeint_adjoint=partial(solve, "sdeint_adjoint"))


def assert_as_torchsde(run, ours=sdesolve):
    """On one path, a program's results agree to the rounding of a few hundred float32 steps."""
    import torchsde

    found, expected = run(_on_one_path(ours, seeded=True)), run(_on_one_path(torchsde, seeded=False))
    for mine, theirs in zip(found, expected, strict=True):
        error = float((mine - theirs).norm() / theirs.norm())
        assert error < 1e-3, f"the results differ from torchsde's by {error:.2g} of their size"
