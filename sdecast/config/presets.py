"""Named sets of settings, and the order in which settings override each other."""

from dataclasses import replace
from typing import Any

from .checks import check_choice
from .settings import Config

_PAPER_METHOD = {
    "transport": False,
    "mirror": False,
    "correlated": False,
    "matching_share": 1.0,
    "horizon": 1,
    "calibrate": False,
    "scheme": "euler",
    "memory": 0,
    "envelope": False,
    "spectral_weight": 0.0,
}
_PAPER_UNET = {"kind": "paper", "widths": (64, 64, 64), "blocks": 4}
_SMALL_UNET = {"kind": "gated", "widths": (32, 32, 32, 32), "blocks": 1}
_PAPER = _PAPER_METHOD | {
    "drift": _PAPER_UNET,
    "posterior": _PAPER_UNET,
    "terms": 6,
    "batch_size": 32,
    "optimiser": "adamw",
    "learning_rate": 1e-3,
    "warm_up": 500,
}

PRESETS: dict[str, dict[str, Any]] = {
    "paper-sqg": _PAPER | {"noise": "scalar"},
    "paper-era5": _PAPER
    | {
        "noise": "cell",
        "terms": 3,
        "variables": "z500,t850,t2m,u10,v10",
        "valid_from": "2016-01-01",
        "test_from": "2018-01-01",
    },
    "paper-small": _PAPER_METHOD
    | {
        "drift": _SMALL_UNET,
        "posterior": _SMALL_UNET,
        "terms": 6,
        "observation_noise": 0.05,
        "noise": "scalar",
        "hold_noise": 0.85,
        "batch_size": 2,
    },
}


def configure(config: Config | None = None, preset: str | None = None, **settings: Any) -> Config:
    """`config`, or the defaults, overridden by a preset and then by `settings`. A dict changes part of a network."""
    check_choice("preset", preset, (None, *PRESETS))
    config = config or Config()
    changes: dict[str, Any] = {}
    for layer in PRESETS.get(preset or "", {}), settings:
        if {"minutes", "steps"} & layer.keys():
            changes |= {"minutes": None, "steps": None}
        for name, value in layer.items():
            partial = name in ("drift", "posterior") and isinstance(value, dict)
            changes[name] = replace(changes.get(name, getattr(config, name)), **value) if partial else value
    return replace(config, **changes)
