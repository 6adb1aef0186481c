"""Ensemble weather forecasts in continuous time, from a Neural SDE trained by SDE Matching.

model = sdecast.fit(data, minutes=5)
ensemble = model.forecast(initial, leads=["90min", "6h"], members=24, seed=0)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .config.settings import Config, Network
    from .data.preparation import prepare_data
    from .data.sources import open_data
    from .model.folder import load, save
    from .model.model import Model
    from .model.writing import write_forecast
    from .report.tables import score_table
    from .report.writing import write_report
    from .sqg.simulation import simulate_sqg
    from .training.fit import fit
    from .verification.score import score
    from .verification.spectra import power_spectrum

__all__ = [
    "Config",
    "Model",
    "Network",
    "fit",
    "load",
    "open_data",
    "power_spectrum",
    "prepare_data",
    "save",
    "score",
    "score_table",
    "simulate_sqg",
    "write_forecast",
    "write_report",
]

# Names are imported on first use, so that a command's --help does not wait for torch.
_MODULES = {
    "Config": "config.settings",
    "Network": "config.settings",
    "simulate_sqg": "sqg.simulation",
    "open_data": "data.sources",
    "prepare_data": "data.preparation",
    "load": "model.folder",
    "save": "model.folder",
    "Model": "model.model",
    "write_forecast": "model.writing",
    "fit": "training.fit",
    "score": "verification.score",
    "score_table": "report.tables",
    "write_report": "report.writing",
    "power_spectrum": "verification.spectra",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'sdecast' has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
