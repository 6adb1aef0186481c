"""Programs in the shape of torchsde's examples. Steps are dyadic, so that torchsde adds no sliver of a last one."""

from unittest import mock

import torch
from torch import nn
from torch.distributions import Laplace, Normal

from .program import LipSwish, mlp, with_gradients


class OneComponent(nn.Module):
    """A posterior drift beside an Ornstein-Uhlenbeck prior. The second component sums their divergence."""

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self):
        super().__init__()
        self.net = mlp(3, 200, 200, 1)
        self.start = nn.Parameter(torch.zeros(1, 1))
        self.register_buffer("sigma", torch.full((1, 1), 0.5))

    def drift(self, t, state):
        y = state[:, 0:1]
        t = torch.full_like(y, fill_value=t)
        posterior = self.net(torch.cat((torch.sin(t), torch.cos(t), y), dim=-1))
        sigma = self.sigma.repeat(y.size(0), 1)
        sigma = torch.where(sigma.abs().detach() > 1e-7, sigma, torch.full_like(sigma, 1e-7) * sigma.sign())
        control = (posterior + y) / sigma
        return torch.cat([posterior, 0.5 * (control**2).sum(dim=1, keepdim=True)], dim=1)

    def diffusion(self, t, state):
        y = state[:, 0:1]
        return torch.cat([self.sigma.repeat(y.size(0), 1), torch.zeros_like(y)], dim=1)


def latent_sde():
    """512 paths of 200 steps, observed at 20 times off the grid."""
    model, eps = OneComponent(), torch.randn(512, 1)
    ts = torch.cat([torch.zeros(1), torch.linspace(0.2, 1.3, 20), torch.full((1,), 200 / 128)])
    data = torch.cos(6 * ts[1:-1, None])
    names = {"drift": "drift", "diffusion": "diffusion"}

    def run(library):
        y0 = torch.cat([model.start + 0.35 * eps, torch.zeros_like(eps)], dim=1)
        ys = library.sdeint(model, y0, ts, dt=2**-7, method="euler", names=names)
        likelihood = Laplace(ys[1:-1, :, 0], 0.05).log_prob(data).sum(0).mean()
        return with_gradients(ys[-1, :, 1].mean() - likelihood, model)

    return run


class Contextual(nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, observed=3, latent=4, context=64, hidden=128):
        super().__init__()
        self.encoder = nn.GRU(observed, hidden)
        self.to_context = nn.Linear(hidden, context)
        self.to_start = nn.Linear(context, latent)
        self.decoder = nn.Linear(latent, observed)
        self.posterior = mlp(latent + context, hidden, hidden, latent, activation=nn.Softplus)
        self.prior = mlp(latent, hidden, hidden, latent, activation=nn.Softplus)
        self.scales = nn.ModuleList(mlp(1, hidden, 1, activation=nn.Softplus, last=nn.Sigmoid) for _ in range(latent))
        self.context = None

    def f(self, t, y):
        ts, context = self.context
        i = min(torch.searchsorted(ts, t, right=True), len(ts) - 1)
        return self.posterior(torch.cat((y, context[i]), dim=1))

    def h(self, t, y):
        return self.prior(y)

    def g(self, t, y):
        columns = torch.split(y, 1, dim=1)
        return torch.cat([scale(column) for scale, column in zip(self.scales, columns, strict=True)], dim=1)


def latent_lorenz():
    """256 series of 100 observations off the grid, in 200 steps. The time includes the encoder's."""
    model, data = Contextual(), torch.randn(100, 256, 3)
    ts = torch.linspace(0, 200 / 128, 100)

    def run(library):
        context = model.to_context(model.encoder(data.flip(0))[0]).flip(0)
        model.context = ts, context
        zs, divergence = library.sdeint(model, model.to_start(context[0]), ts, dt=2**-7, logqp=True, method="euler")
        likelihood = Normal(model.decoder(zs), 0.5).log_prob(data).sum((0, 2)).mean()
        return with_gradients(divergence.sum(0).mean() - likelihood, model)

    return run


class TimedField(nn.Module):
    """A (members, 16, columns) matrix from t and the state."""

    def __init__(self, columns):
        super().__init__()
        self.columns = columns
        self.net = mlp(17, 16, 16 * columns, activation=LipSwish, last=nn.Tanh)

    def forward(self, t, x):
        inputs = torch.cat([t.expand(x.size(0), 1), x], dim=1)
        return self.net(inputs).view(x.size(0), 16, self.columns)


class Generator(nn.Module):
    noise_type, sde_type = "general", "stratonovich"

    def __init__(self):
        super().__init__()
        self.drift, self.diffusion = TimedField(1), TimedField(3)

    def f_and_g(self, t, x):
        return self.drift(t, x).squeeze(2), self.diffusion(t, x)


def sde_gan():
    """1,024 generated series of 64 points, scored by a neural CDE, with reversible Heun and the adjoint."""
    import torchcde

    generator, critic = Generator(), TimedField(2)
    ends = nn.ModuleList([mlp(5, 16, 16), nn.Linear(16, 1), mlp(2, 16, 16), nn.Linear(16, 1)])
    generator_start, generator_readout, critic_start, critic_readout = ends
    with torch.no_grad():  # the steps are long, so the fields start small
        for parameter in (*generator.parameters(), *critic.parameters()):
            parameter *= 0.25
    ts, seeds = torch.linspace(0, 63, 64), torch.randn(1024, 5)
    options = {"method": "reversible_heun", "dt": 1.0, "adjoint_method": "adjoint_reversible_heun"}

    def run(library):
        xs = library.sdeint_adjoint(generator, generator_start(seeds), ts, **options).transpose(0, 1)
        series = torch.cat([ts.expand(len(xs), -1).unsqueeze(-1), generator_readout(xs)], dim=2)
        coefficients = torchcde.linear_interpolation_coeffs(series)
        path = torchcde.LinearInterpolation(coefficients)
        h0, inputs = critic_start(path.evaluate(path.interval[0])), (coefficients, *critic.parameters())
        with mock.patch("torchcde.solver.torchsde", library):
            hs = torchcde.cdeint(path, critic, h0, path.interval, backend="torchsde", adjoint_params=inputs, **options)
        return with_gradients(critic_readout(hs[:, -1]).mean(), generator, critic, ends)

    return run
