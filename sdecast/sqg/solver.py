"""Two-surface Eady turbulence (Tulloch and Smith 2009), simulated for many trajectories at once."""

import math

import torch
from torch import Tensor

from sdesolve import fields

from ..data.sqg import Physics


class SQG:
    """A pseudo-spectral solver. States are potential temperature in kelvin, shaped (trajectory, 2, y, x)."""

    def __init__(self, physics: Physics, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32):
        p, n = physics, physics.size
        if n < 8 or n % 4:
            raise ValueError(f"size is {n}, but the 3/2-padded grid needs a multiple of 4 that is at least 8.")
        self.physics = p
        fundamental = 2 * math.pi / p.length
        ky = fundamental * n * torch.fft.fftfreq(n, dtype=torch.float64)[:, None]
        kx = fundamental * n * torch.fft.rfftfreq(n, dtype=torch.float64)
        k = torch.hypot(kx, ky)
        deformation_radius = p.buoyancy_frequency * p.depth / p.coriolis
        per_kelvin = p.gravity / (p.coriolis * p.reference_temperature)

        # psi[surface] = sum over the two surfaces of inversion[surface, other] * theta[other]
        mu = k * deformation_radius
        near, far = 1 / mu.tanh(), 1 / mu.sinh()
        inversion = per_kelvin * p.depth / mu * torch.stack([torch.stack([-near, far]), torch.stack([-far, near])])
        inversion[..., 0, 0] = 0

        mu1 = fundamental * deformation_radius
        amplitude = -mu1 * p.jet_speed / (2 * fundamental * p.depth * math.tanh(mu1 / 2)) / per_kelvin
        jet = amplitude * torch.cos(2 * math.pi * torch.arange(n, dtype=torch.float64) / n)
        self.equilibrium = jet[:, None].expand(2, n, n).to(device, dtype)

        def constant(value: Tensor) -> Tensor:
            return value.to(device, dtype.to_complex())

        # (u, v) = (-psi_y, psi_x), in cells per second
        curl = 1j * torch.stack(torch.broadcast_tensors(-ky, kx)) * (p.advection * n / p.length)
        self._velocity = constant((curl[:, None, None] * inversion).flatten(0, 1))
        self._forcing = self._spectrum(self.equilibrium) / p.relaxation_time
        self._damping = constant(torch.exp(-p.dt / p.hyperdiffusion_time * (k / kx[-1]) ** 8))

    def advance(self, theta: Tensor, steps: int) -> Tensor:
        """The state after `steps` Runge-Kutta steps of `physics.dt`, each followed by hyperdiffusion."""
        return torch.fft.irfft2(self.advance_spectrum(self._spectrum(theta), steps), norm="forward")

    def advance_spectrum(self, q: Tensor, steps: int) -> Tensor:
        """The same for the spectrum, which a long run must keep.

        As in sqgturb, the y-Nyquist mode at kx = 0 gains an imaginary part that no real field holds. A restart from
        a saved state loses it, and is some 0.03 K off after a few hours: no forecast can do better than that.
        """
        dt = self.physics.dt
        for _ in range(steps):
            k1 = self._tendency(q)
            k2 = self._tendency(q.add(k1, alpha=dt / 2))
            k3 = self._tendency(q.add(k2, alpha=dt / 2))
            k4 = self._tendency(q.add(k3, alpha=dt))
            q = q.add(k1.add_(k4).add_(k2.add_(k3), alpha=2), alpha=dt / 6).mul_(self._damping)
        return q

    def tendency(self, theta: Tensor) -> Tensor:
        """d theta / dt in kelvin per hour, hyperdiffusion included."""
        q = self._spectrum(theta)
        return 3600 * torch.fft.irfft2(self._tendency(q) + q * self._damping.log() / self.physics.dt, norm="forward")

    @staticmethod
    def _spectrum(theta: Tensor) -> Tensor:
        return torch.fft.rfft2(theta, norm="forward")

    def _tendency(self, q: Tensor) -> Tensor:
        velocity = fields.apply_filters(self._velocity, q).unflatten(1, (2, 2)).transpose(0, 1)
        shape = self.physics.size, self.physics.size
        return (self._forcing - fields.advection(velocity, q, shape)).sub_(q, alpha=1 / self.physics.relaxation_time)
