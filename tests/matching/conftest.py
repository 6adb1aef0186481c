from types import SimpleNamespace

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_float64():
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    yield
    torch.set_default_dtype(previous)


@pytest.fixture
def make_sde():
    """Builds a plain torchsde-style object."""

    def make(f=lambda t, y: -y, g=lambda t, y: torch.ones_like(y), noise_type="diagonal", sde_type="ito", **extra):
        return SimpleNamespace(f=f, g=g, noise_type=noise_type, sde_type=sde_type, **extra)

    return make


class Mixing:
    """A noise operator on (B, 3) that is not symmetric, so that a missing transpose shows."""

    def __init__(self):
        self.matrix = torch.tensor([[1.0, 0.5, 0.0], [-0.2, 0.8, 0.3], [0.4, 0.0, 1.1]])

    def __call__(self, x):
        return x @ self.matrix.T

    def inverse(self, x):
        return torch.linalg.solve(self.matrix, x.T).T


@pytest.fixture
def mixing():
    return Mixing()
