"""Neural SDEs in PyTorch, on fused Triton and Numba kernels."""

from . import matching
from .noise.paths import wiener_paths
from .sde import SDE, BaseSDE, SDEIto, SDEStratonovich
from .solve import explain, sdeint, sdeint_adjoint, trajectory

__all__ = [
    "SDE",
    "BaseSDE",
    "SDEIto",
    "SDEStratonovich",
    "explain",
    "matching",
    "sdeint",
    "sdeint_adjoint",
    "trajectory",
    "wiener_paths",
]
