"""Layers for drifts on two-dimensional grids. Each is defined in torch, and has a float32 kernel on the CPU."""

from .activations import bound, gate, group_norm_silu
from .attention import attend
from .convolution import convolve
from .filters import apply_filters
from .spectral import advection, dealiased_dot, wavenumbers

__all__ = [
    "advection",
    "apply_filters",
    "attend",
    "bound",
    "convolve",
    "dealiased_dot",
    "gate",
    "group_norm_silu",
    "wavenumbers",
]
