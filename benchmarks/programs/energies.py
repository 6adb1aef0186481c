"""Programs whose drift is the gradient of an energy, taken by autograd."""

import torch
from torch import nn

from .program import mlp, with_gradients

PATHS, STEPS = 4096, 512


def energy(x):
    """A double well, with a spring to a second coordinate. It takes torch's tensors and JAX's arrays."""
    return (x[..., 0] ** 2 - 1) ** 2 + 2 * (x[..., 1] - 0.5 * x[..., 0]) ** 2


def force(energy, y, create_graph=False):
    with torch.enable_grad():
        y = y if y.requires_grad else y.detach().requires_grad_(True)
        return -torch.autograd.grad(energy(y).sum(), y, create_graph=create_graph)[0]


class Langevin(nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def f(self, t, y):
        return force(energy, y)

    def g(self, t, y):
        return torch.full_like(y, 0.8)


class FunctionalLangevin(Langevin):
    def f(self, t, y):
        return -torch.func.vmap(torch.func.grad(energy))(y)


class LearnedLangevin(Langevin):
    def __init__(self):
        super().__init__()
        self.energy = mlp(8, 64, 64, 1, activation=nn.Softplus)

    def f(self, t, y):
        return force(self.energy, y, create_graph=True)


def _sampler(model):
    y0, ts = torch.full((PATHS, 2), 0.25), torch.tensor([0.0, 1.0])
    return torch.no_grad()(lambda library: [library.sdeint(model, y0, ts, dt=1 / STEPS, method="euler")[-1]])


def langevin_by_autograd():
    """4,096 paths of 512 steps."""
    return _sampler(Langevin())


def langevin_by_func():
    return _sampler(FunctionalLangevin())


def langevin_in_diffrax():
    import jax
    import jax.numpy as jnp

    from .with_diffrax import euler_task

    gradient = jax.vmap(jax.grad(energy))
    return euler_task(lambda t, y: -gradient(y), lambda t, y: jnp.full_like(y, 0.8), jnp.full((PATHS, 2), 0.25), STEPS)


def energy_network():
    """256 paths of 128 steps, with the gradient for the energy's weights."""
    model, y0, ts = LearnedLangevin(), torch.randn(256, 8), torch.tensor([0.0, 1.0])

    def run(library):
        return with_gradients(library.sdeint(model, y0, ts, dt=2**-7, method="euler")[-1].square().mean(), model)

    return run
