"""Programs whose shapes come from public Neural SDE repositories."""

import torch
from torch import nn

from .program import LipSwish, mlp, with_gradients


class PathIntegralSampler(nn.Module):
    """Zhang and Chen's sampler (github.com/qsh-zh/pis): a clipped control, with its cost as a last component."""

    noise_type, sde_type = "diagonal", "stratonovich"

    def __init__(self, width=64):
        super().__init__()
        self.register_buffer("frequencies", torch.linspace(0.1, 100, width)[None])
        self.phases = nn.Parameter(torch.randn(1, width))
        self.embed_time = mlp(2 * width, width, width, activation=nn.GELU)
        self.embed_state = nn.Linear(2, width)
        self.control = nn.Sequential(nn.GELU(), mlp(width, width, width, 2, activation=nn.GELU))
        self.sigma = 0.2**0.5

    def f(self, t, state):
        x = torch.nan_to_num(state[:, :-1])
        angles = self.frequencies * t.view(-1, 1).expand(len(x), 1).float() + self.phases
        time = self.embed_time(torch.cat([angles.sin(), angles.cos()], dim=1))
        u = torch.clip(self.control(self.embed_state(x) + time), -100, 100)
        return torch.cat([u * self.sigma, 0.5 * u.pow(2).sum(dim=1, keepdim=True)], dim=1)

    def g(self, t, state):
        noise = torch.ones_like(state[:, :-1]) * self.sigma
        return torch.cat([noise, torch.zeros((state.shape[0], 1)).to(noise)], dim=1)


def path_integral_sampler():
    """256 paths of 128 steps, by the default method."""
    model, y0, ts = PathIntegralSampler(), torch.zeros(256, 3), torch.tensor([0.0, 1.0])

    def run(library):
        end = library.sdeint(model, y0, ts, dt=2**-7)[-1]
        return with_gradients((end[:, -1] + (end[:, :-1] - 1).square().sum(1)).mean(), model)

    return run


class LangevinType(nn.Module):
    """The Neural LSDE of Stable Neural SDEs: a spline of the data in the drift, and a network of time as g."""

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, channels=2, width=32):
        super().__init__()
        self.start, self.readout = nn.Linear(channels, width), nn.Linear(width, 1)
        self.embed_data, self.mix = nn.Linear(channels, width), nn.Linear(2 * width, width)
        self.drift = nn.Sequential(mlp(width, width, width, activation=LipSwish), nn.Linear(width, width))
        self.diffusion = nn.Sequential(nn.Linear(1, width), mlp(width, width, width, activation=LipSwish))

    def f(self, t, y):
        return self.drift(self.mix(torch.cat([y, self.embed_data(self.X.evaluate(t))], dim=-1)))

    def g(self, t, y):
        return self.diffusion(torch.full_like(y[:, 0], fill_value=t).unsqueeze(-1))


def stable_neural_sde():
    """16 series of 20 observations, most of them off the grid, in 32 steps."""
    import torchcde

    model, times, data = LangevinType(), torch.linspace(0, 1, 20), 0.3 * torch.randn(16, 20, 2).cumsum(1)
    coefficients = torchcde.hermite_cubic_coefficients_with_backward_differences(data, times)

    def run(library):
        model.X = torchcde.CubicSpline(coefficients, times)
        zs = library.sdeint(model, model.start(model.X.evaluate(times[0])), times, dt=1 / 32, method="euler")
        return with_gradients((model.readout(zs).permute(1, 0, 2) - data[..., 1:]).square().mean(), model)

    return run


class MarketFactors(nn.Module):
    """Factors of an option market (github.com/yungarjun/deribit_market_model): two ReLU networks, 256 wide."""

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, factors=3):
        super().__init__()
        self.drift = mlp(factors, 256, factors, activation=nn.ReLU)
        self.volatility = mlp(factors, 256, factors, activation=nn.ReLU, last=nn.Softplus)
        self.register_buffer("floor", torch.tensor(1e-6))

    def f(self, t, y):
        return self.drift(y)

    def g(self, t, y):
        return self.volatility(y).clamp_min(self.floor)


def market_model():
    """1,000 scenarios, with the state at each of 256 steps."""
    model, y0, ts = MarketFactors(), torch.randn(1000, 3), torch.linspace(0, 1, 257)
    return torch.no_grad()(lambda library: [library.sdeint(model, y0, ts, dt=2**-8, method="euler")])
