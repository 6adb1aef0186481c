"""The weather baselines: the same networks as plain NCHW torch, and SQG one trajectory at a time in NumPy."""

import contextlib
import importlib.util
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

from sdecast.sqg.solver import SQG
from sdesolve import fields


def _convolve(x, weight, bias, periodic, residual=None):
    y_halo, x_halo = (weight.shape[-1] // 2 * wraps for wraps in periodic)
    x = x.contiguous()
    if y_halo or x_halo:
        x = functional.pad(x, (x_halo, x_halo, y_halo, y_halo), mode="circular")
    result = functional.conv2d(x, weight, bias, padding=[weight.shape[-1] // 2 * (not wraps) for wraps in periodic])
    return result if residual is None else result + residual


def _attend(projected):
    """torch's fused attention is the faster, but has no double backward pass."""
    q, k, v = projected.flatten(2).chunk(3, 1)
    if not torch.is_grad_enabled():
        attended = functional.scaled_dot_product_attention(*(x.mT.contiguous()[:, None] for x in (q, k, v)))
        return attended[:, 0].mT.unflatten(2, projected.shape[2:])
    return (v @ (k.mT @ q / q.shape[1] ** 0.5).softmax(1)).unflatten(2, projected.shape[2:])


@contextlib.contextmanager
def plainly(dynamics):
    """Inside, a model's networks run eagerly in float32, with a padded copy before each convolution."""
    layers = {
        "convolve": _convolve,
        "attend": _attend,
        "bound": lambda x: x * (1 + x.square().mean(1, keepdim=True)).rsqrt(),
        "gate": lambda x: torch.mul(*x.chunk(2, 1)),
        "group_norm_silu": lambda *arguments: functional.silu(functional.group_norm(*arguments)),
    }
    with mock.patch.multiple(fields, **layers), mock.patch.object(dynamics, "precision", "float32"):
        yield


@torch.no_grad()
def euler(dynamics, z, context, steps, dt):
    with plainly(dynamics):
        sde = dynamics.sde(context)
        correlate = sde.noise_operator or (lambda noise: noise)
        for t in dt * torch.arange(steps, device=z.device):
            z = z + sde.f(t, z) * dt + sde.g(t, z) * correlate(torch.randn_like(z)) * dt**0.5
    return z


def fft_libraries():
    """SciPy's transforms, and FFTW's where pyFFTW is installed."""
    import scipy.fft

    libraries = {"SciPy": scipy.fft}
    if importlib.util.find_spec("pyfftw"):
        import pyfftw

        pyfftw.interfaces.cache.enable()
        pyfftw.config.PLANNER_EFFORT, pyfftw.config.NUM_THREADS = "FFTW_MEASURE", 1
        libraries["pyFFTW"] = pyfftw.interfaces.scipy_fft
    return libraries


def sqg_stepper(physics, fft):
    """`advance(theta, steps)` for one trajectory, (2, y, x), by the usual padded two-dimensional transforms."""
    solver, n, half, dt = SQG(physics), physics.size, physics.size // 2, physics.dt
    velocity, forcing, damping = (x.numpy() for x in (solver._velocity, solver._forcing, solver._damping))
    gradient = (1j * fields.wavenumbers((n, n))).cfloat().numpy()[:, None]
    padded = np.zeros((4, 2, 3 * half, 3 * half // 2 + 1), np.complex64)

    def tendency(q):
        wind = (velocity[:, 0] * q[0] + velocity[:, 1] * q[1]).reshape(2, *q.shape)
        spectra = np.concatenate([wind, gradient * q])
        padded[..., :half, :half], padded[..., -half:, :half] = spectra[..., :half, :half], spectra[..., half:, :half]
        u, v, q_x, q_y = fft.irfft2(padded, norm="forward")
        product, result = fft.rfft2(u * q_x + v * q_y, norm="forward"), forcing - q / physics.relaxation_time
        result[:, :half, :half] -= product[:, :half, :half]
        result[:, half:, :half] -= product[:, -half:, :half]
        return result

    def advance(theta, steps):
        q = fft.rfft2(theta, norm="forward")
        for _ in range(steps):
            k1 = tendency(q)
            k2 = tendency(q + dt / 2 * k1)
            k3 = tendency(q + dt / 2 * k2)
            q = (q + dt / 6 * (k1 + 2 * (k2 + k3) + tendency(q + dt * k3))) * damping
        return fft.irfft2(q, norm="forward")

    return advance
