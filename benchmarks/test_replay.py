"""Networks too large to fuse, on a GPU, where their steps replay as CUDA graphs."""

from types import SimpleNamespace

import pytest
import torch
from torch.distributions import Normal

import sdesolve

from .programs.examples import Contextual
from .programs.program import assert_as_torchsde, mlp, with_gradients

torchsde = pytest.importorskip("torchsde")


def wide_latent_sde(solver, members=1024, steps=200):
    """A training step, with layers of 256. The context is given, so that the time is the solver's."""
    model, data = Contextual(hidden=256), torch.randn(steps // 2 + 1, members, 3)
    ts, features = torch.linspace(0, steps / 128, len(data)), torch.randn(len(data), members, 256)

    def run(library):
        context = model.to_context(features)
        model.context = ts, context
        y0 = model.to_start(context[0])
        options = {"adjoint_params": (context, *model.parameters())} if solver == "sdeint_adjoint" else {}
        zs, divergence = getattr(library, solver)(model, y0, ts, dt=2**-7, logqp=True, method="euler", **options)
        likelihood = Normal(model.decoder(zs), 0.5).log_prob(data).sum((0, 2)).mean()
        return with_gradients(divergence.sum(0).mean() - likelihood, model)

    return run


def wide_sampler(members=1024, steps=32):
    """A short solve with no gradient, by a score network with layers of 512."""
    score, y0, ts = mlp(17, 512, 512, 512, 16), torch.randn(members, 16), torch.tensor([0.0, 1.0])

    def f(t, y):
        return 0.5 * y + score(torch.cat([t.expand(len(y), 1), y], 1))

    sde = sdesolve.SDE(f, lambda t, y: torch.ones_like(y))

    @torch.no_grad()
    def run(library):
        return [library.sdeint(sde, y0, ts, dt=1 / steps, method="euler")[-1]]

    return run


def loaded(build, device, *arguments):
    torch.manual_seed(0)
    with torch.device(device):
        return build(*arguments)


@pytest.mark.parametrize("solver", ["sdeint", "sdeint_adjoint"])
def test_wide_latent_sde(race, cuda, solver):
    """torchsde's adjoint only approximates the gradient, so both of ours are checked against its backpropagation."""
    run = loaded(wide_latent_sde, cuda, solver)
    ours = SimpleNamespace(sdeint=getattr(sdesolve, solver), sdeint_adjoint=None)
    assert_as_torchsde(loaded(wide_latent_sde, cuda, "sdeint"), ours)
    race(lambda: run(sdesolve), {"torchsde": lambda: run(torchsde)}, 5)


def test_repeated_short_solve(race, cuda):
    run = loaded(wide_sampler, cuda)
    for _ in range(5):  # until it has a graph
        run(sdesolve)
    assert_as_torchsde(run)
    race(lambda: run(sdesolve), {"torchsde": lambda: run(torchsde)}, 3)
