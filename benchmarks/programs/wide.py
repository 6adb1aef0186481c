"""Programs with wide states, wide layers or recurrent cells."""

import torch
from torch import nn

from .program import mlp, with_gradients


class Ito(nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def g(self, t, y):
        return torch.full_like(y, 0.3)


def _simulation(model, y0, steps):
    ts = torch.tensor([0.0, 1.0])
    return torch.no_grad()(lambda library: [library.sdeint(model, y0, ts, dt=1 / steps, method="euler")[-1]])


def _training(model, y0, steps):
    ts = torch.tensor([0.0, 1.0])

    def run(library):
        return with_gradients(library.sdeint(model, y0, ts, dt=1 / steps, method="euler")[-1].square().mean(), model)

    return run


class Recurrent(Ito):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(1, 32)

    def f(self, t, y):
        return self.cell(t.expand(len(y), 1), y) - y


def gru_cell():
    return _training(Recurrent(), torch.randn(128, 32), 128)


class Particles(Ito):
    """On a line, in a well, with a short-range repulsion between each pair."""

    def f(self, t, x):
        gaps = x[:, :, None] - x[:, None, :]
        return (gaps * torch.exp(-(gaps**2))).mean(2) - x


def particles():
    return _simulation(Particles(), torch.randn(64, 100), 128)


class Basket(nn.Module):
    """Correlated geometric Brownian motions."""

    noise_type, sde_type = "general", "ito"

    def __init__(self, assets=100):
        super().__init__()
        correlation = 0.3 + 0.7 * torch.eye(assets)
        self.factor = torch.linspace(0.1, 0.4, assets)[:, None] * torch.linalg.cholesky(correlation)

    def f(self, t, s):
        return 0.03 * s

    def g(self, t, s):
        return s[:, :, None] * self.factor


def basket():
    return _simulation(Basket(), torch.full((256, 100), 100.0), 128)


class GeneralNoise(nn.Module):
    noise_type, sde_type = "general", "ito"

    def __init__(self):
        super().__init__()
        self.drift, self.diffusion = mlp(32, 64, 32), mlp(32, 64, 32 * 16, last=nn.Tanh)

    def f(self, t, y):
        return self.drift(y)

    def g(self, t, y):
        return self.diffusion(y).view(-1, 32, 16)


def general_noise():
    return _training(GeneralNoise(), torch.randn(128, 32), 128)


class WideState(Ito):
    def __init__(self, size):
        super().__init__()
        self.net = mlp(size, 64, size)

    def f(self, t, y):
        return self.net(y)


def state_of_200():
    return _training(WideState(200), torch.randn(64, 200), 128)


def state_of_1000():
    return _training(WideState(1000), torch.randn(64, 1000), 128)


class Residual(Ito):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(16, 512), nn.Linear(512, 16)
        self.blocks = nn.ModuleList(nn.Linear(512, 512) for _ in range(2))

    def f(self, t, y):
        x = self.first(y)
        for block in self.blocks:
            x = x + block(nn.functional.silu(x))
        return self.last(x)


def residual_512():
    return _training(Residual(), torch.randn(64, 16), 64)
