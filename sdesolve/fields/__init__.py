"""Layers for drifts on two-dimensional grids. Each is defined in torch, and has a float32 kernel on the CPU."""

from .filters import apply_filters
from .spectral import advection, dealiased_dot, wavenumbers

__all__ = ["advection", "apply_filters", "dealiased_dot", "wavenumbers"]
