"""The constants that define a run of SQG turbulence."""

from dataclasses import dataclass

DAY = 86_400.0


@dataclass(frozen=True)
class Physics:
    """The surface quasi-geostrophic system in SI units. The defaults are those of the SQG benchmark.

    `advection` multiplies the Jacobian. The equations have 1, but sqgturb, which made the benchmark, leaves
    in the factor (3/2)^2 of its padded transforms. Only 2.25 reproduces its runs.
    """

    size: int = 64
    length: float = 20e6
    depth: float = 10e3
    coriolis: float = 1e-4
    buoyancy_frequency: float = 1e-2
    jet_speed: float = 30.0
    relaxation_time: float = 10 * DAY
    hyperdiffusion_time: float = DAY
    reference_temperature: float = 300.0
    gravity: float = 9.8
    advection: float = 2.25
    dt: float = 1200.0
