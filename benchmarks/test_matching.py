"""SDE Matching beside training through torchsde, and its costs on large states."""

import runpy
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

import sdesolve
from sdesolve import matching

from .peers import torch_task
from .workloads import DT, MLP

torchsde = pytest.importorskip("torchsde")

LORENZ = runpy.run_path(str(Path(__file__).parents[1] / "examples/latent_lorenz.py"))
LATENT, SPACING, OBSERVATIONS = LORENZ["LATENT"], LORENZ["SPACING"], LORENZ["OBSERVATIONS"]
CONTEXT = 32
SOLVER_STEPS, MATCHING_STEPS = 1000, 200


class Steered(nn.Module):
    """The posterior SDE of Li, Wong, Chen and Duvenaud (2020). Time counts observations, so that dt is dyadic."""

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, model, context):
        super().__init__()
        self.model, self.context = model, context

    def f_and_g(self, t, y):
        """The last component of the state has no noise, and gathers the path KL. So the prior's drift runs once."""
        z, g = y[:, :-1], self.model.log_diffusion.exp()
        control = LORENZ["RATE"] * self.model.control(torch.cat([z, self.context[int(2 * t)]], 1))
        drift = torch.cat([self.model.f(t, z) + g * control, control.square().sum(1, keepdim=True) / 2], 1)
        return SPACING * drift, nn.functional.pad(SPACING**0.5 * g, (0, 1)).expand_as(y)


class BySolver(LORENZ["LatentSDE"]):
    """The example's model, with a posterior that is steered by an encoder and solved in two Euler steps a gap."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv1d(3, CONTEXT, 7, padding=3),
            nn.SiLU(),
            nn.Conv1d(CONTEXT, CONTEXT, 5, padding=2),
            nn.SiLU(),
            nn.Conv1d(CONTEXT, CONTEXT, 1),
            nn.Upsample(2 * OBSERVATIONS - 1, mode="linear", align_corners=True),
        )
        self.first, self.control = nn.Linear(CONTEXT, 2 * LATENT), LORENZ["mlp"](LATENT + CONTEXT, LATENT)

    def forward(self, x):
        context = self.encoder(x.mT).permute(2, 0, 1).unbind()
        mean, log_scale = self.first(context[0]).chunk(2, 1)
        first = Normal(mean, (log_scale - 2).exp())
        y0, ts = nn.functional.pad(first.rsample(), (0, 1)), torch.arange(float(OBSERVATIONS))
        bm = torchsde.BrownianInterval(0.0, ts[-1], y0.shape, dt=0.5, entropy=int(torch.randint(2**31, ())))
        ys = torchsde.sdeint(Steered(self, context), y0, ts, bm, method="euler", dt=0.5)
        reconstruction = self.likelihood(ys[..., :-1].transpose(0, 1)).log_prob(x).sum((1, 2))
        return (ys[-1, :, -1] + kl_divergence(first, self.initial()).sum(1) - reconstruction).mean() / OBSERVATIONS


def learning_curve(kind, data, held_out, steps, every, **settings):
    """Seconds of training on this process's clock, and the held-out negative bound, which is taken off the clock."""
    torch.manual_seed(0)
    model, seconds, start = kind(), 0.0, time.process_time()
    for step in LORENZ["train"](model, data, steps, **settings):
        if step % every == 0:
            seconds += time.process_time() - start
            with torch.no_grad():
                bound = model(held_out).item()
            yield seconds, bound
            start = time.process_time()


def test_latent_lorenz(benchmark, report):
    """The time to the best held-out bound that the same model reaches through torchsde."""
    torch.manual_seed(0)
    data, held_out = LORENZ["lorenz_data"](2048 + 256, seed=0).split([2048, 256])
    theirs = list(learning_curve(BySolver, data, held_out, SOLVER_STEPS, 50, batch=64, lr=0.01))
    their_seconds, goal = min(theirs, key=lambda point: point[1])
    ours = benchmark.pedantic(lambda: list(learning_curve(LORENZ["LatentSDE"], data, held_out, MATCHING_STEPS, 10)))
    seconds = next((seconds for seconds, bound in ours if bound <= goal), float("inf"))
    benchmark.extra_info.update(ours=ours, torchsde=theirs)
    text = f"{their_seconds / seconds:7.2f}x    10x {seconds:7.1f} s to {goal:.2f} | torchsde {their_seconds:.1f} s"
    report(f"{text}; ours ends at {ours[-1][1]:.2f} after {ours[-1][0]:.1f} s", their_seconds >= 10 * seconds)


@pytest.mark.parametrize("paths", [64, 4096])
def test_matching_loss(race, device, paths):
    """A gradient of a bridge's loss. No peer has matching: they get a path KL by solving, here in 32 steps."""
    sde, x0 = MLP.sde(device), torch.tensor(MLP.y0(paths), device=device)
    sde.h, ts = lambda t, y: -y, torch.tensor([0, 32 * DT], device=device)
    net = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 96)).to(device)

    def ours():
        coefficients = net(torch.cat([x0, -x0], 1)).view(paths, 2, 3, 16).unbind(1)
        matching.loss(sde, matching.Bridge(matching.Polynomial(*coefficients), x0, -x0)).sum().backward()

    solved = torch_task(lambda: torchsde.sdeint(sde, x0, ts, method="euler", dt=DT, logqp=True)[-1], sde, True)
    race(ours, {"torchsde": solved}, 2)


def standard_posterior(members, size):
    return matching.Affine(lambda t: (t[:, None], 1.0), like=torch.empty(members, size))


def test_exact_divergence_of_an_elementwise_g(race):
    """At 4,096 components, beside the estimate, which is exact for such a g. The target is a third of its speed."""
    weight, posterior, eps = torch.rand(4096, requires_grad=True), standard_posterior(32, 4096), torch.randn(32, 4096)
    sde = sdesolve.SDE(lambda t, y: -y, lambda t, y: 2 + torch.sin(weight * y))

    def gradient(divergence):
        return torch.autograd.grad(matching.loss(sde, posterior, t=0.5, eps=eps, divergence=divergence).sum(), weight)

    race(lambda: gradient("exact"), {"estimate": lambda: gradient("estimate")}, 1 / 3, agree=assert_close)


class Operator:
    """A matrix as a noise_operator whose inverse takes one factorisation for all members."""

    def __init__(self, matrix):
        self.matrix = matrix

    def __call__(self, x):
        return x @ self.matrix.T

    def inverse(self, x):
        return torch.linalg.solve(self.matrix, x.T).T


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("kind", ["affine", "bridge"])
def test_a_shared_matrix_g(race, kind, learned):
    """At 1,024 components, beside the same noise as an operator. The target is a third of its speed."""
    matrix = (torch.eye(1024) + 0.01 * torch.randn(1024, 1024)).requires_grad_(learned)
    rate, posterior, eps = torch.ones((), requires_grad=True), standard_posterior(64, 1024), torch.randn(64, 1024)
    if kind == "bridge":
        posterior = matching.Bridge(matching.Polynomial(*torch.zeros(2, 1, 1, 1)), eps, -eps)
    dense = sdesolve.SDE(lambda t, y: -rate * y, lambda t, y: matrix.expand(len(y), -1, -1), "additive")
    operator = sdesolve.SDE(dense.f, lambda t, y: 1.0, additive=True, noise_operator=Operator(matrix))

    def gradient(sde):
        loss = matching.loss(sde, posterior, t=0.5, eps=eps).mean()
        return torch.autograd.grad(loss, [rate, matrix] if learned else [rate])[0]  # the matrix's may be an estimate

    def agree(ours, theirs):
        assert_close(ours, theirs, rtol=1e-3, atol=1e-3)

    race(lambda: gradient(dense), {"operator": lambda: gradient(operator)}, 1 / 3, agree=agree)
