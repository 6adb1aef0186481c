"""A few published scores, quoted to three figures, and the channels that they can be compared with."""

import numpy as np

from ..data.layout import Layout, Variable
from ..data.names import identify
from ..data.units import same_units
from .channels import pooled_variables

# variable -> model -> lead in hours -> (RMSE, CRPS)
TABLES: dict[str, dict[str, dict[int, tuple[float, float | None]]]] = {
    "z500": {
        "SDECast": {1: (24.8, 13.4), 6: (66.7, None), 24: (172, 86.1)},
        "ARCI-24-1h": {1: (29, 16.8), 6: (61.7, 33.1), 24: (143, 70.6), 72: (369, 176), 120: (564, 264)},
        "AR-1h": {1: (20, 12.7), 6: (68.5, 40.6), 24: (207, 122), 72: (535, 326), 120: (786, 482)},
    },
    "t850": {
        "SDECast": {1: (0.32, 0.16), 6: (0.94, None)},
        "ARCI-24-1h": {1: (0.338, 0.178), 6: (0.892, 0.47), 24: (1.26, 0.659), 72: (2, 1.02), 120: (2.66, 1.35)},
        "AR-1h": {1: (0.261, 0.134), 6: (0.934, 0.518), 24: (1.69, 0.985), 72: (2.96, 1.92), 120: (3.89, 2.62)},
    },
    "t2m": {
        "SDECast": {1: (0.4, 0.16), 6: (0.91, None)},
        "ARCI-24-1h": {1: (0.421, 0.184), 6: (0.883, 0.42), 24: (1.14, 0.543), 72: (1.65, 0.767), 120: (2.07, 0.95)},
        "AR-1h": {1: (0.368, 0.152), 6: (0.921, 0.471), 24: (1.57, 0.872), 72: (2.61, 1.6), 120: (3.33, 2.13)},
    },
    "u10": {
        "SDECast": {1: (0.44, 0.22), 6: (1.26, None)},
        "ARCI-24-1h": {1: (0.518, 0.262), 6: (1.22, 0.644), 24: (1.72, 0.884), 72: (2.77, 1.4), 120: (3.44, 1.74)},
        "AR-1h": {1: (0.391, 0.191), 6: (1.29, 0.676), 24: (2.14, 1.12), 72: (3.37, 1.8), 120: (4.04, 2.17)},
    },
    "v10": {
        "SDECast": {1: (0.46, 0.22), 6: (1.34, None)},
        "ARCI-24-1h": {1: (0.553, 0.276), 6: (1.28, 0.679), 24: (1.75, 0.914), 72: (2.82, 1.43), 120: (3.54, 1.8)},
        "AR-1h": {1: (0.4, 0.195), 6: (1.38, 0.726), 24: (2.18, 1.16), 72: (3.38, 1.81), 120: (4.08, 2.19)},
    },
    "sqg": {"SDECast": {6: (1.28, 0.717)}, "flow matching": {6: (0.832, 0.441)}},
}
_PAPER = "Marchenko, Andrae, Lindsten and Naesseth (SDECast)"
# The convention in which our scores are drawn beside each set of figures
CONVENTION_BESIDE = {"era5": "andrae", "sqg": "fair"}
NOTES = {
    "era5": (
        "The periods differ, and perhaps the analyses, so this is a guide and not a ranking: the published models were "
        f"trained on decades of ERA5 and tested on 2018. SDECast's figures are from {_PAPER}; ARCI-24-1h's and AR-1h's "
        "are from Andrae et al. (Continuous Ensemble Weather Forecasting with Diffusion Models). "
        "Our curve here follows their convention: the CRPS that favours large ensembles, and a root for each start."
    ),
    "sqg": (
        f"The figures are from {_PAPER}, in kelvin by our inference. They come from other simulated runs, and from "
        "U-Nets that have no advection built in, so this is a guide and not a ranking. Our curve is the same as above, "
        "with the fair CRPS."
    ),
}
_UNITS = {"z500": "m2 s-2", "t850": "K", "t2m": "K", "u10": "m s-1", "v10": "m s-1"}


def published_tables(layout: Layout) -> list[str]:
    """For each channel of a result, its key in TABLES if the grid, variable and unit match, and else ""."""
    grid = layout.grid
    weatherbench = grid.spherical and grid.shape == (32, 64) and grid.periodic[1]
    weatherbench = weatherbench and np.allclose(grid.y, (np.arange(32) - 15.5) * 5.625, atol=0.1)
    benchmark = grid.shape == (64, 64) and np.isclose(grid.x[1] - grid.x[0], 2e7 / 64)
    levels = [(variable, level) for variable in layout.variables for level in variable.levels or [None]]
    keys = [_era5_key(variable, level) if weatherbench else "" for variable, level in levels]
    for variable in pooled_variables(layout):
        keys.append("sqg" if benchmark and variable.name == "theta" and same_units(variable.units, "K") else "")
    return keys


def _era5_key(variable: Variable, level: float | None) -> str:
    quantity, named = identify(variable.name)
    if variable.level_kind not in ("", "pressure"):
        return ""
    keys = (key for key in _UNITS if identify(key) == (quantity, named or level))
    return next((key for key in keys if same_units(variable.units, _UNITS[key])), "")
