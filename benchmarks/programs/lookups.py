"""Programs that look a value up by time or by the state: samplers, controlled SDEs and a volatility table."""

import numpy as np
import torch
from torch import nn

from .program import mlp, with_gradients


class ReverseDiffusion(nn.Module):
    """A variance-preserving diffusion, run from noise at t = 0 to data at t = 1."""

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self):
        super().__init__()
        self.score = mlp(3, 64, 64, 2, activation=nn.SiLU)

    def beta(self, t):
        return 0.1 + 9.9 * (1 - t)

    def f(self, t, y):
        score = self.score(torch.cat([y, (1 - t).expand(len(y), 1)], dim=1)) - y
        return self.beta(t) * (0.5 * y + score)

    def g(self, t, y):
        return self.beta(t).sqrt() * torch.ones_like(y)


class TabledDiffusion(ReverseDiffusion):
    def __init__(self):
        super().__init__()
        self.register_buffer("betas", torch.linspace(0.1, 10, 1000))

    def beta(self, t):
        return self.betas[((1 - t) * 999).long()]


def _sampler(model):
    y0, ts = torch.randn(256, 2), torch.tensor([0.0, 1.0])
    return torch.no_grad()(lambda library: [library.sdeint(model, y0, ts, dt=1 / 32, method="euler")[-1]])


def score_sampler():
    """256 samples in 32 steps."""
    return _sampler(ReverseDiffusion())


def score_sampler_with_table():
    return _sampler(TabledDiffusion())


class Controlled(nn.Module):
    """dz = F(z) dX + g(z) dW, for a spline X through each member's data."""

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self):
        super().__init__()
        self.start = nn.Linear(3, 16)
        self.field = mlp(16, 64, 16 * 3, activation=nn.ReLU, last=nn.Tanh)
        self.noise = mlp(16, 16, last=nn.Sigmoid)

    def f(self, t, z):
        return (self.field(z).view(-1, 16, 3) @ self.X.derivative(t).unsqueeze(-1)).squeeze(-1)

    def g(self, t, z):
        return 0.1 * self.noise(z)


def controlled():
    """128 series of 33 observations, in 128 steps."""
    import torchcde

    model, times = Controlled(), torch.linspace(0, 1, 33)
    coefficients = torchcde.hermite_cubic_coefficients_with_backward_differences(
        0.2 * torch.randn(128, 33, 3).cumsum(1), times
    )

    def run(library):
        model.X = torchcde.CubicSpline(coefficients, times)
        zs = library.sdeint(model, model.start(model.X.evaluate(times[0])), model.X.interval, dt=2**-7, method="euler")
        return with_gradients(zs[-1].square().mean(), model)

    return run


PATHS, STEPS = 10_000, 256
MATURITIES = np.linspace(0, 1, 13, dtype=np.float32)
STRIKES = np.linspace(40, 200, 33, dtype=np.float32)
VOLATILITIES = 0.15 + 0.3 * np.log(STRIKES / 105) ** 2 + 0.05 * MATURITIES[:, None]


class LocalVolatility(nn.Module):
    """The volatility is linear between strikes, and constant between maturities."""

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self):
        super().__init__()
        self.maturities, self.strikes, self.table = map(torch.tensor, (MATURITIES, STRIKES, VOLATILITIES))

    def f(self, t, s):
        return 0.03 * s

    def g(self, t, s):
        i = torch.searchsorted(self.maturities, t, right=True) - 1
        j = torch.searchsorted(self.strikes, s).clamp(1, len(self.strikes) - 1)
        weight = ((s - self.strikes[j - 1]) / (self.strikes[j] - self.strikes[j - 1])).clamp(0, 1)
        return ((1 - weight) * self.table[i, j - 1] + weight * self.table[i, j]) * s


def local_volatility():
    """10,000 paths of 256 steps."""
    model, s0, ts = LocalVolatility(), torch.full((PATHS, 1), 100.0), torch.tensor([0.0, 1.0])
    return lambda library: [library.sdeint(model, s0, ts, dt=1 / STEPS, method="euler")[-1]]


def local_volatility_in_diffrax():
    import jax.numpy as jnp

    from .with_diffrax import euler_task

    maturities, strikes, table = map(jnp.asarray, (MATURITIES, STRIKES, VOLATILITIES))

    def g(t, s):
        i = jnp.searchsorted(maturities, t, side="right") - 1
        j = jnp.clip(jnp.searchsorted(strikes, s), 1, len(strikes) - 1)
        weight = jnp.clip((s - strikes[j - 1]) / (strikes[j] - strikes[j - 1]), 0, 1)
        return ((1 - weight) * table[i, j - 1] + weight * table[i, j]) * s

    return euler_task(lambda t, s: 0.03 * s, g, jnp.full((PATHS, 1), 100.0), STEPS)
