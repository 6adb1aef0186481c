"""Whether a run starts from the packaged model globe."""

import functools
import math
from dataclasses import replace

from ..config.settings import Config
from ..data.layout import Layout
from ..model.folder import PACKAGED, load
from ..model.model import Model
from ..nets.blueprint import is_globe
from ..nets.forecaster import Forecaster
from .adapting import NETWORKS
from .period import Period
from .step import training_stepping
from .validation import Validation, overall

ROWS = range(24, 41)  # Its networks work in cells, and it has 32 rows.
TRIAL_STARTS = 4
LEAST_GAIN = 0.1  # in log CRPS over an untrained model, before either has learned from the data


@functools.cache
def globe() -> Model:
    return load(PACKAGED / "globe", "cpu")


def is_packaged(model: Model) -> bool:
    return bool(model.config.subsets) and model.seen == globe().seen


def may_suit(config: Config, layout: Layout) -> bool:
    """Whether the user has left the start, the networks and the stages open, on a grid like globe's."""
    open_settings = (*NETWORKS, "pairs", "subsets", "forcing", "boundary", "pretrained")
    left_open = all(getattr(config, name) == getattr(Config(), name) for name in open_settings)
    return left_open and not isinstance(config.steps, list) and is_globe(layout.grid) and layout.grid.shape[0] in ROWS


def settings_for(config: Config) -> Config:
    """`config` with globe's networks and stages, where it has the default ones."""
    left_open = [name for name in NETWORKS if getattr(config, name) == getattr(Config(), name)]
    networks = {name: getattr(globe().config, name) for name in left_open}
    return without_matching(replace(config, pretrained=True, **networks))


def without_matching(config: Config) -> Config:
    """globe has been through SDE Matching, and more of it undoes what the CRPS taught. A user's stages are kept."""
    left_open = config.matching_share is None and not isinstance(config.steps, list)
    return replace(config, matching_share=0.0) if left_open else config


def trial(taught: Forecaster, fresh: Forecaster, validation: Period) -> tuple[bool, str]:
    """Whether what globe knows holds for these data, and that in words. A fresh model is persistence with noise."""
    ours, theirs = (
        overall(Validation(model, validation, TRIAL_STARTS, 1)(training_stepping(model))) for model in (taught, fresh)
    )
    if ours < theirs - LEAST_GAIN:
        return True, (
            f"Starting from the packaged model globe, whose validation CRPS is {1 - math.exp(ours - theirs):.0%} below "
            "an untrained model's. It has seen only simulated weather. To start from scratch, give --pretrained false."
        )
    return False, "Starting from scratch, since the packaged model globe does not forecast the validation period well."
