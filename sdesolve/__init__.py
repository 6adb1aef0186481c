"""Neural SDEs in PyTorch, on fused Triton and Numba kernels."""

from . import fields, matching, settings, types
from .equations.calculus import to_ito, to_stratonovich
from .equations.sde import SDE, BaseSDE, Jumps, SDEIto, SDEStratonovich
from .noise.derived import BrownianPath, BrownianTree, ReverseBrownian, brownian_interval_like
from .noise.interval import BaseBrownian, BrownianInterval
from .noise.paths import wiener_paths
from .solve import compile, explain, sdeint, sdeint_adjoint, trajectory

__version__ = "0.2.0.dev0"

__all__ = [
    "SDE",
    "BaseBrownian",
    "BaseSDE",
    "BrownianInterval",
    "BrownianPath",
    "BrownianTree",
    "Jumps",
    "ReverseBrownian",
    "SDEIto",
    "SDEStratonovich",
    "brownian_interval_like",
    "compile",
    "explain",
    "fields",
    "matching",
    "sdeint",
    "sdeint_adjoint",
    "settings",
    "to_ito",
    "to_stratonovich",
    "trajectory",
    "types",
    "wiener_paths",
]
